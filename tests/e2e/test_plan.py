"""The plan is the run."""

import random

import pytest

from harness import ROOT

SHIPPED = {
    "gpt2-124m": 124_439_808,
    "gpt2-774m": 774_030_080,
    "gpt2-1.5b": 1_557_611_200,
    "llama3-1b": 1_235_814_400,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
}


def random_recipe(seed):
    choose = random.Random(seed).choice
    tensor = choose([1, 1, 2])
    return tensor * choose([1, 1, 2]), {
        "model.family": choose(["gpt2", "llama"]),
        "model.num_layers": choose([1, 2, 3]),
        "model.hidden_size": choose([24, 64]),
        "model.num_kv_heads": choose([1, 2, 4]),
        "model.tie_embeddings": choose([False, True]),
        "model.dropout": choose([0, 0.1]),
        "model.attention_dropout": choose([0, 0.1]),
        "data.seq_length": choose([7, 16, 50]),
        "data.val_fraction": choose([0, 0.02]),
        "train.steps": 2,
        "train.global_batch_size": 6,
        "train.micro_batch_size": choose([1, 3, "auto"]),
        "train.precision": choose(["fp32", "bf16"]),
        "parallel.tensor": tensor,
        "parallel.distributed_optimizer": choose([False, True]),
        "run.threads": choose([1, 2]),
    }


def assert_plan_holds(workspace, seed):
    ranks, settings = random_recipe(seed)
    plan = workspace.plan(settings, "--ranks", ranks)
    assert workspace.train("run", settings, ranks).column("arena_bytes") == [plan["arena_bytes"]] * 2
    assert sum(plan["parts"].values()) == plan["arena_bytes"]


@pytest.mark.parametrize("seed", range(24))
def test_the_high_water_mark_equals_the_plan_on_the_cpu(keel, seed):
    assert_plan_holds(keel, seed)


@pytest.mark.parametrize("seed", range(24, 32))
def test_the_high_water_mark_equals_the_plan_on_cuda(simulated, seed):
    assert_plan_holds(simulated, seed)


def test_auto_takes_the_largest_micro_batch_that_fits(keel):
    plan = keel.plan({"train.micro_batch_size": 4})
    needed = plan["arena_bytes"] + plan["host_bytes"]
    assert keel.plan()["micro_batch_size"] == 12
    assert keel.plan({"train.memory_limit": needed})["micro_batch_size"] == 4
    assert keel.plan({"train.memory_limit": needed - 1})["micro_batch_size"] == 3

    too_large = {"train.memory_limit": needed, "train.micro_batch_size": 12}
    assert not keel.plan(too_large, code=3)["fits"]
    (keel.folder / "tokens.bin").unlink()  # the refusal comes before any data is read
    assert "it fits with train.micro_batch_size=4" in keel.train("run", too_large, code=3).stderr


def test_masters_and_moments_take_12_bytes_over_the_data_ranks(keel):
    settings = {"run.device": "auto", "model.hidden_size": 2048, "model.num_heads": 16, "train.global_batch_size": 64}
    for ranks in (1, 8, 64):
        plan = keel.plan(settings, "--ranks", ranks, "--gpu", "h100-80gb")
        assert plan["parts"]["optimizer"] / plan["parameters"] == pytest.approx(12 / ranks, rel=2e-3)
        # An fp32 reduce-scatter and a bf16 all-gather.
        assert plan["bytes_sent_per_step"] / plan["parameters"] == pytest.approx(6 * (ranks - 1) / ranks, rel=2e-3)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_recipes_have_their_models_size_and_fit_a_cluster(keel, name):
    assert {path.stem for path in (ROOT / "configs").glob("*.yaml")} == {"tiny", *SHIPPED}
    table = keel.call("plan", name, "--gpu", "h100-80gb", "--ranks", 1024 if "70b" in name else 8).stdout
    assert f"{SHIPPED[name]:,} parameters" in table
    assert "it fits" in table
