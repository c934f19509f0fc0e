"""Several ranks against one process on the joined batch."""

import functools

import pytest
import torch

from tests.distributed.support import (
    ALL_PRESETS,
    STRATEGIES,
    Network,
    adamw,
    assert_identical,
    change_error,
    sgd,
    train,
)

# Uneven, with empty ranks and a batch that is empty everywhere. Seven calls leave a short group at the end.
UNEVEN = {
    2: [(1, 9), (7, 2), (0, 5), (4, 0), (0, 0), (3, 30), (6, 1)],
    3: [(1, 9, 2), (7, 2, 40), (0, 5, 0), (4, 0, 1), (0, 0, 0), (3, 30, 3), (6, 1, 0)],
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("size", UNEVEN)
@pytest.mark.parametrize(
    "options", [{"stepper": sgd, "accumulate": 3, "clip_norm": 0.5}, {"stepper": adamw}], ids=["sgd", "adamw"]
)
def test_fp32_makes_the_steps_of_one_process(on_ranks, strategy, size, options):
    alone, runs = train("single", UNEVEN[size], **options), on_ranks(size, train, strategy, UNEVEN[size], **options)
    assert_identical(alone[0], *(before for before, _, _ in runs))
    assert_identical(*(after for _, after, _ in runs))
    assert change_error(runs[0], alone) < 1e-4
    assert_identical(runs[0][1]["unused.weight"], alone[0]["unused.weight"])  # Not even decayed.
    assert all(steps == runs[0][2] for _, _, steps in runs)
    for step, reference in zip(runs[0][2], alone[2], strict=True):
        assert step.stepped == reference.stepped
        assert (step.grad_norm or -1) == pytest.approx(reference.grad_norm or -1, rel=1e-4)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ALL_PRESETS)
@pytest.mark.parametrize(
    ("keep", "accumulate"), [((), 1), (("head", "*.norm", "blocks.1.up"), 2)], ids=["plain", "kept"]
)
def test_every_preset_follows_one_process_and_replicas_stay_identical(on_ranks, strategy, precision, keep, accumulate):
    batches = [(8, 24, 16), (32, 0, 16)] * 2
    options = {"precision": precision, "keep": keep, "stepper": sgd, "accumulate": accumulate}
    alone, runs = train("single", batches, **options), on_ranks(3, train, strategy, batches, **options)
    assert_identical(*(after for _, after, _ in runs))
    assert {key: value.dtype for key, value in runs[0][1].items()} == {k: v.dtype for k, v in alone[1].items()}
    # Rounding falls otherwise on a part of the batch or of a weight, so the yardstick is the preset's own error.
    exact = train("single", batches, **options | {"precision": "fp32"})
    assert change_error(runs[0], exact) < 1.5 * change_error(alone, exact) + 1e-5 < 0.7


def checkpointed(reentrant):
    model = Network()
    model.blocks.append(model.blocks[0])  # Under reentrant checkpointing, its gradient comes in two parts.
    model.reentrant = reentrant
    return model


def with_sparse_table():
    model = Network()
    model.tokens = torch.nn.Embedding(23, 16, sparse=True)
    return model


def tied_between_blocks():
    model = Network()
    model.blocks[1].up.weight = model.blocks[0].up.weight
    return model


def plain_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "build",
    [
        functools.partial(checkpointed, True),
        functools.partial(checkpointed, False),
        with_sparse_table,
        tied_between_blocks,
    ],
    ids=["reentrant", "checkpointed", "sparse", "tied between blocks"],
)
def test_awkward_models(on_ranks, strategy, build):
    options = {"build": build, "stepper": plain_sgd, "accumulate": 2}
    run, _ = on_ranks(2, train, strategy, UNEVEN[2], **options)
    assert change_error(run, train("single", UNEVEN[2], **options)) < 1e-4
