#!/usr/bin/env bash
# Usage, on every node: [NODES=2 HEAD_NODE=node1] [RANKS_PER_NODE=8] [KEEL=path/to/keel] torchrun.sh RECIPE [key=value ...]
set -euo pipefail

exec torchrun --no-python --nnodes "${NODES:-1}" --nproc-per-node "${RANKS_PER_NODE:-8}" \
  --rdzv-backend c10d --rdzv-endpoint "${HEAD_NODE:-localhost}" "${KEEL:-keel}" train "$@"
