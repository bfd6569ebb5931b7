"""scripts/bench compares like with like, and reports what it found."""

import dataclasses
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmark import report
from benchmark.contest import Keel, compare_speed
from benchmark.job import OUT_OF_MEMORY, plan_job
from benchmark.timing import Launch, Limits
from benchmark.torch_model import Gpt
from benchmark.torch_train import Trainer
from harness import require_collectives

ROOT = Path(__file__).resolve().parents[2]
KEEL = ROOT / os.environ.get("KEEL_BUILD_DIR", "build") / "bin/keel"
SMALL = [
    "bench/gpt2-tiny",
    "model.num_layers=2",
    "model.hidden_size=32",
    "data.seq_length=16",
    "train.global_batch_size=6",
    "run.device=cpu",
    "run.threads=1",
]


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def bench(*arguments):
    return run(sys.executable, ROOT / "scripts/bench", *SMALL, "--seconds=0", *arguments)


def gpt2_weights(stored):
    names = {
        "transformer.": "",
        "wte.weight": "tokens.weight",
        "wpe.weight": "positions",
        "ln_f": "norm",
        "ln_1": "attention_norm",
        "ln_2": "mlp_norm",
        "attn.c_attn": "qkv",
        "attn.c_proj": "output",
        "mlp.c_fc": "up",
        "mlp.c_proj": "down",
    }
    weights = {}
    for name, value in stored.items():
        in_block = ".h." in name
        name = name.replace(".h.", ".blocks.")
        for old, new in names.items():
            name = name.replace(old, new)
        weights[name] = value.t() if in_block else value
    return weights | {"head.weight": weights["tokens.weight"]}


def llama_weights(stored):
    parts = {
        "attention_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "output": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    return {
        f"blocks.{layer}.{name}.weight": torch.cat([stored[f"model.layers.{layer}.{each}.weight"] for each in sources])
        for layer in range(2)
        for name, sources in parts.items()
    } | {
        "tokens.weight": stored["model.embed_tokens.weight"],
        "norm.weight": stored["model.norm.weight"],
        "head.weight": stored["lm_head.weight"],
    }


@pytest.mark.parametrize(
    ("family", "rename"),
    [(["model.family=gpt2"], gpt2_weights), (["model.family=llama", "model.num_kv_heads=2"], llama_weights)],
    ids=["gpt2", "llama"],
)
def test_pytorch_trains_to_keels_losses_from_the_same_weights_and_batches(family, rename, tmp_path):
    steps, batch, length = 5, 6, 16
    tokens = np.random.default_rng(0).integers(128, size=steps * batch * length + 1, dtype=np.uint16)
    np.save(tmp_path / "tokens.npy", tokens)
    overrides = [
        *SMALL[1:],
        *family,
        "model.vocab_size=128",  # needs no padding, which the PyTorch model does not mask
        "model.init_std=0.2",  # large enough for attention and clipping to matter
        f"data.train={tmp_path / 'tokens.npy'}",
        "data.shuffle=false",
        "train.micro_batch_size=2",
        "optimizer.lr=1e-2",
        "optimizer.schedule=constant",
    ]
    train = [KEEL, "train", SMALL[0], *overrides]
    run(*train, f"run.dir={tmp_path / 'start'}", "train.steps=1", "optimizer.lr=0", "checkpoint.every=1")
    run(KEEL, "export", tmp_path / "start", tmp_path / "export")
    run(*train, f"run.dir={tmp_path / 'run'}", f"train.steps={steps}")
    expected = [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    job = plan_job(KEEL, SMALL[0], overrides, cores=1)
    model = Gpt(job)
    model.load_state_dict(rename(load_file(tmp_path / "export/model.safetensors")))
    trainer = Trainer(job, model)
    samples = torch.from_numpy(tokens.astype(np.int64)).unfold(0, length + 1, length)
    assert [trainer.step(each) for each in samples.split(batch)] == pytest.approx(expected, rel=1e-5)


def test_a_model_of_another_size_than_the_plans_is_refused():
    job = plan_job(KEEL, SMALL[0], SMALL[1:], cores=1)
    with pytest.raises(SystemExit, match="parameters"):
        Trainer(dataclasses.replace(job, parameters=job.parameters + 1), Gpt(job))


def test_the_table_has_both_contestants_and_their_ratio():
    title, header, keel, pytorch, ratios = bench("--eager").strip().splitlines()
    assert title.startswith("bench/gpt2-tiny: 34,208 parameters, 6 x 16 tokens")
    assert header.split()[:3] == ["tokens/s", "peak", "RSS"]
    assert keel.startswith("Keel ")
    assert pytorch.startswith("PyTorch eager ")
    assert ratios.startswith("Keel against PyTorch eager: ")


def test_ranks_are_set_against_independent_runs():
    require_collectives()
    results = json.loads(bench("--ranks=2", "--json"))["results"]
    assert [result["name"] for result in results] == ["Keel", "PyTorch DDP"]
    for result in results:
        assert result["share"] == result["timing"]["tokens_per_s"] / result["independent"]["tokens_per_s"]


class FitsOnlyOneSample(Keel):
    def launch(self, job, folder, ranks):
        if job.micro_batch_size > 1:
            return Launch(["sh", "-c", f"exit {OUT_OF_MEMORY}"], {}, folder)
        return super().launch(job, folder, ranks)


def test_a_failure_and_a_smaller_micro_batch_are_both_reported():
    job = plan_job(KEEL, SMALL[0], SMALL[1:], cores=1)
    contestants = [Keel(Path("/bin/false"), "broken"), FitsOnlyOneSample(KEEL, "cramped")]
    results = compare_speed(contestants, job, Limits(seconds=0, deadline=time.monotonic() + 300))
    assert [result.micro_batch_size for result in results] == [6, 1]
    table = report.as_table(job, results, ranks=1)
    assert "broken failed: exit code 1" in table
    assert "cramped: a smaller micro-batch, since memory ran out at 6" in table
