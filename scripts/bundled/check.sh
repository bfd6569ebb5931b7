#!/usr/bin/env bash
# Checks a bundle on this machine: doctor, a short run on real text, and a benchmark. It carries on past failures.
set -uo pipefail

if (($# > 1)) || [[ ${1:-} == -* ]]; then
  echo "usage: check.sh [MODEL], where MODEL is a recipe to time, such as gpt2-124m or llama-small" >&2
  exit 2
fi
bundle=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
keel=$bundle/keel
work=$(mktemp -d -t keel-check-XXXXXX) || exit
rows=()
status=0

# The limits add up to 450 s, and each may take 3 s more to kill.
plan_limit=15 doctor_limit=90 train_limit=45 probe_limit=30 bench_limit=270

# within SECONDS NAME COMMAND... shows the command's output and keeps it in NAME.log.
within() {
  printf '\n==> %s\n' "$2"
  timeout --foreground --kill-after 3 "$1" "${@:3}" < /dev/null 2>&1 | tee "$work/$2.log"
}

row() { rows+=("$(printf '%-10s  %-6s  %s' "$@")"); }

# fail NAME EXIT_CODE
fail() {
  status=1
  if (($2 == 124 || $2 == 137)); then
    row "$1" FAIL "ran out of time"
  else
    row "$1" FAIL "$(grep -m 1 -E '^(error|FAIL)| failed: ' "$work/$1.log" || tail -n 1 "$work/$1.log")"
  fi
}

# metric KEY RUN prints the key's value in each step.
metric() { sed -n "s/.*\"$1\":\([^,}]*\).*/\1/p" "$work/$2/metrics.jsonl" 2> /dev/null; }

check_doctor() {
  within "$doctor_limit" doctor "$keel" doctor --dir "$work/doctor" || {
    fail doctor $?
    return
  }
  row doctor ok "$(sed -n 's/^ok *kernels *\(.*\)/kernels: \1/p' "$work/doctor.log")"
}

check_training() {
  local losses
  within "$train_limit" training "$keel" train tiny "data.train=$bundle/share/keel/docs" "run.dir=$work/training" \
    train.steps=200 optimizer.warmup_steps=20 log.every=50 || {
    fail training $?
    return
  }
  # Knowing no more than how common each byte is gives about 3.3.
  if losses=$(metric loss training | awk 'NR == 1 { first = $1 }
    END { printf "loss %.2f to %.2f in %d steps", first, $1, NR; exit !($1 + 0 > 0 && $1 < 3.3) }'); then
    row training ok "$losses, on the docs"
  else
    status=1
    row training FAIL "$losses, which is not under 3.3"
  fi
}

time_beside_pytorch() {
  local line
  within "$bench_limit" benchmark python3 "$bundle/scripts/bench" "$model" --keel "$keel" --seconds 10 \
    --time-limit $((bench_limit - 20)) || fail benchmark $?
  while read -r line; do row benchmark ok "$line"; done < <(sed -nE '
    s|^(Keel\|PyTorch [a-z]+) +([0-9,]+) +([0-9,]+ MiB).*|\1: \2 tokens/s, \3|p
    /^Keel against|a smaller micro-batch/p' "$work/benchmark.log")
}

# A recipe may well be longer than the limit, so running out of time is no failure once there are steady steps.
time_alone() {
  local code speed
  within 90 benchmark "$keel" train "$model" "run.dir=$work/benchmark" checkpoint.every=never log.every=50
  code=$?
  if ((code == 0 || code == 124)) && speed=$(metric tokens_per_s benchmark |
    awk 'NR > 3 { time += 1 / $1 } END { if (NR < 6) exit 1; printf "%.0f", (NR - 3) / time }'); then
    row benchmark ok "Keel: $speed tokens/s; alone, since no python3 of 3.10 or later with PyTorch is on the PATH"
  else
    fail benchmark "$code"
  fi
}

# Only a plan for a GPU has a reserve. A GPU that is present but unusable fails the checks below, by name.
plan=$(timeout --kill-after 3 "$plan_limit" "$keel" plan bench/gpt2-tiny --json 2> /dev/null)
if [[ $plan == *'"reserve_bytes":0,'* ]]; then model=${1:-gpt2-tiny}; else model=${1:-gpt2-124m}; fi
if [[ ! -f $model && -f $bundle/share/keel/configs/bench/$model.yaml ]]; then model=bench/$model; fi

check_doctor
check_training
probe='import importlib.util, sys; sys.exit(sys.version_info < (3, 10) or not importlib.util.find_spec("torch"))'
if timeout --kill-after 3 "$probe_limit" python3 -c "$probe" 2> /dev/null; then
  time_beside_pytorch
else
  time_alone
fi

device=$(sed -n 's/.*"device":"\([^"]*\)".*/\1/p' <<< "$plan")
printf '\n%s\n\n' "Checked in $SECONDS s on ${device:-no usable device}, timing $model. The logs are in $work."
printf '%-10s  %-6s  %s\n' check result detail
printf '%s\n' "${rows[@]}"
exit "$status"
