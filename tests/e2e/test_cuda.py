"""`run.device=cuda`, with the real kernels and host code on the simulator. It says nothing about a real card."""

import json

import pytest
from harness import GPT2, GRADIENT, LLAMA, assert_same_gradient, assert_same_run, assert_same_state

ON_CPU = {"run.device": "cpu"}
SMALL = {"train.global_batch_size": 4, "data.val_fraction": 0.01, "model.init_std": 0.05}
# Head sizes of 64 and 128 take the tensor-core kernels in bf16, and any other the general one.
MODELS = {
    "gpt2-64": GPT2 | SMALL | {"model.head_size": 64, "model.num_heads": 2, "data.seq_length": 70},
    "llama-128": LLAMA | SMALL | {"model.head_size": 128, "model.num_heads": 2, "model.num_kv_heads": 1},
    "llama-8": LLAMA | SMALL,
}
TOLERANCES = {"fp32": (1e-5, 1e-4), "bf16": (0.03, 0.03)}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("model", ["gpt2-64", "llama-128", pytest.param("llama-8", marks=pytest.mark.sanitize)])
def test_cuda_trains_to_the_cpus_losses(simulated, model, precision, record_property):
    settings = MODELS[model] | {"train.precision": precision}
    of_gradient, of_run = TOLERANCES[precision]
    gradient = settings | GRADIENT
    assert_same_gradient(simulated.train("g", gradient), simulated.train("g-cpu", gradient | ON_CPU), of_gradient)
    cuda, cpu = simulated.train("run", settings), simulated.train("run-cpu", settings | ON_CPU)
    assert "H100" in cuda.events[0]["device_and_layout"]
    assert_same_run(cuda, cpu, of_run)
    error = max(abs(a / b - 1) for a, b in zip(cuda.column("loss"), cpu.column("loss"), strict=True))
    record_property("error of the loss", error)
    assert error < {"fp32": 1e-6, "bf16": 1e-3}[precision]


def test_a_deterministic_run_resumes_bit_for_bit(simulated):
    settings = MODELS["gpt2-64"] | {"run.deterministic": True, "train.steps": 4, "data.seq_length": 140}
    simulated.train("broken", settings | {"run.stop_at_step": 2})
    broken = simulated.train("broken", settings)
    assert broken.events[0]["precision"] == "bf16"
    assert_same_state(broken, simulated.train("unbroken", settings))


def test_doctor_passes(simulated):
    report = json.loads(simulated.call("doctor", "--device", "cuda", "--json").stdout)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert sum(check["group"] == "kernels" for check in report["checks"]) > 100


def test_without_a_gpu_cuda_is_an_error(keel):
    result = keel.train("run", {"run.device": "cuda"}, code=1, environment={"CUDA_VISIBLE_DEVICES": ""})
    assert "run.device is cuda, but" in result.stderr
