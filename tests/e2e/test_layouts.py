"""The same recipe gives the same run on any number of ranks."""

import itertools

import pytest

from harness import GPT2, GRADIENT, LLAMA, assert_same_gradient, assert_same_run

VALIDATED = {"data.val_fraction": 0.03}  # 24 samples, which do not fill every rank's last micro-batch
LAYOUTS = [
    pytest.param(
        tensor * data,
        {"parallel.tensor": tensor, "parallel.sequence": sequence, "parallel.distributed_optimizer": distributed},
        id=f"tp{tensor}{'-sp' * sequence}-dp{data}{'-distributed' * distributed}",
    )
    for (tensor, data), sequence, distributed in itertools.product(
        [(1, 2), (1, 3), (2, 1), (4, 1), (2, 2)], [False, True], [False, True]
    )
    if tensor > 1 or not sequence
]


@pytest.mark.parametrize("family", [GPT2, LLAMA], ids=["gpt2", "llama"])
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_layout_gives_one_ranks_run(keel, family, ranks, layout):
    assert_same_gradient(keel.train("g", family | GRADIENT | layout, ranks), keel.train("g1", family | GRADIENT))
    assert_same_run(keel.train("run", family | VALIDATED | layout, ranks), keel.train("run1", family | VALIDATED))


@pytest.mark.parametrize(("ranks", "tensor"), [(3, 1), (4, 4), (4, 2)])
def test_bf16_agrees_to_its_rounding(keel, ranks, tensor):
    settings = GPT2 | {"train.precision": "bf16"}
    spread = settings | {"parallel.tensor": tensor}
    assert_same_gradient(keel.train("g", spread | GRADIENT, ranks), keel.train("g1", settings | GRADIENT), 0.03)
    assert_same_run(keel.train("run", spread, ranks), keel.train("run1", settings), 0.03)


def test_ranks_with_no_validation_samples_take_part(keel):
    settings = VALIDATED | {"eval.tokens": 24, "train.steps": 2}
    assert_same_run(keel.train("run", settings, ranks=3), keel.train("run1", settings))
