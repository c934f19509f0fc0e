"""Optimisers with no fused pass on two ranks."""

import pytest
import torch

from mezzo import MezzoError
from tests.distributed.support import Job, assert_identical, change_error, train
from tests.support import LEAN_PRESETS

BATCHES = [(9, 7)] * 3


def muon(parameters):
    return torch.optim.Muon([parameter for parameter in parameters if parameter.ndim == 2], lr=0.05)


def adafactor(parameters):
    return torch.optim.Adafactor(parameters, lr=0.05)


def hub_adafactor(parameters):
    from transformers.optimization import Adafactor

    return Adafactor(parameters, lr=0.02, scale_parameter=False, relative_step=False)


def nadam(parameters):
    return torch.optim.NAdam(parameters, lr=0.02)


def trained(strategy, precision, stepper):
    return train(strategy, BATCHES, precision=precision, stepper=stepper)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
@pytest.mark.parametrize(
    ("strategy", "stepper"), [("ddp", muon), ("ddp", adafactor), ("ddp", hub_adafactor), ("fsdp", nadam)]
)
def test_ranks_stay_equal_and_follow_one_process(on_ranks, strategy, stepper, precision):
    runs = on_ranks(2, trained, strategy, precision, stepper)
    assert_identical(*(after for _, after, _ in runs))
    assert change_error(runs[0], trained("single", "bf16-split", stepper)) < 0.25


def refused(stepper):
    with pytest.raises(MezzoError, match=r"(Muon|Adafactor)'s step mixes the rows.*strategy='ddp'"):
        Job("fsdp", "bf16-compact", stepper=stepper)


@pytest.mark.parametrize("stepper", [muon, adafactor, hub_adafactor])
def test_a_step_that_mixes_rows_is_refused_for_shards_at_the_start(on_ranks, stepper):
    on_ranks(2, refused, stepper)
