import math
import random

import numpy as np
import pytest
import torch
from torch import nn

from mezzo import MezzoError
from tests.support import TRAINING_PRESETS, cpu_runtime, flat, relative_error


class Run:
    def __init__(self, precision, seed, accumulate=3, scheduled=True):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        self.rt = cpu_runtime(precision)
        model = nn.Sequential(nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Dropout(0.2), nn.Conv2d(4, 1, 2))
        model.to(memory_format=torch.channels_last)
        self.model, optimizer = self.rt.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 3]) if scheduled else None
        self.update = self.rt.updater(optimizer, accumulate=accumulate, clip_norm=1, scheduler=scheduler)
        self.state = {"model": model, "optimizer": optimizer, "update": self.update}

    def train(self, calls):
        for call in calls:
            x = torch.randn(random.randint(2, 9), 2, 4, 4) * (math.nan if call == 6 else np.random.rand())
            self.update(self.model(x).square().mean(), weight=torch.tensor(len(x)) if call % 2 else len(x))
        return flat(self.rt.full_state_dict(self.model).values())


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
@pytest.mark.parametrize("stop", [0, 3, 5, 7])
def test_resuming_is_bit_exact_wherever_the_group_stood(tmp_path, precision, stop):
    first = Run(precision, seed=0)
    first.train(range(stop))
    first.rt.save(tmp_path, **first.state)
    expected = first.train(range(stop, 18))
    second = Run(precision, seed=1)
    second.rt.load(tmp_path, **second.state)
    assert torch.equal(second.train(range(stop, 18)), expected)


@pytest.mark.parametrize(("saved", "loaded"), [("fp16", "fp32"), ("fp32", "fp16")])
def test_a_half_finished_group_survives_a_change_of_loss_scale(tmp_path, saved, loaded):
    first = Run(saved, seed=0)
    start = first.train(range(2))
    first.rt.save(tmp_path, **first.state)
    expected = first.train([2])
    second = Run(loaded, seed=1)
    second.rt.load(tmp_path, **second.state)
    assert relative_error(second.train([2]) - start, expected - start) < 1e-3


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"accumulate": 2}, "2 calls into a group"), ({"scheduled": False}, "MultiStepLR")],
)
def test_another_kind_of_updater_is_refused_and_nothing_changes(tmp_path, settings, message):
    first = Run("fp32", seed=0)
    first.train(range(2))
    first.rt.save(tmp_path, **first.state)
    expected = Run("fp32", seed=1, **settings).train(range(4))
    second = Run("fp32", seed=1, **settings)
    with pytest.raises(MezzoError, match=message):
        second.rt.load(tmp_path, **second.state)
    assert torch.equal(second.train(range(4)), expected)


def test_a_half_finished_group_follows_names_when_parameters_change_order(tmp_path):
    def run(order):
        torch.manual_seed(0)
        rt, model = cpu_runtime("fp32"), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = torch.optim.SGD(order(list(model.parameters())), lr=1)
        return rt, model, rt.updater(rt.prepare(model, optimizer)[1], accumulate=2)

    (rt, model, update), (other_rt, other_model, other_update) = run(list), run(reversed)
    update(model(torch.ones(2)).sum())
    rt.save(tmp_path, update=update)
    other_rt.load(tmp_path, update=other_update)
    assert [update.flush().stepped, other_update.flush().stepped] == [True, True]
    assert torch.equal(flat(model.parameters()), flat(other_model.parameters()))
