import math

import pytest
import torch
from torch import nn

from mezzo import MezzoError
from mezzo.engine import loss_scale
from mezzo.engine.guard import SKIP_LIMIT
from tests.support import cpu_runtime, small_network


class Probe:
    """One fp16 matmul whose gradient the test chooses."""

    def __init__(self):
        rt, layer = cpu_runtime("fp16"), nn.Linear(1, 1, bias=False)
        self.layer, optimizer = rt.prepare(layer, torch.optim.SGD(layer.parameters(), lr=0))
        self.update = rt.updater(optimizer)
        self.step(0)  # Until a step is taken, a pass that overflows is repeated.

    def step(self, gradient, finite_loss=True):
        output = self.layer(torch.ones(1)).clone()  # Its hook then comes before the cast to fp16.
        output.register_hook(lambda scale: scale * gradient)
        return self.update(output.sum() + (0 if finite_loss else math.nan))

    @property
    def scale(self):
        return self.update.state_dict()["loss_scale"]["value"]


def test_a_gradient_below_the_range_of_fp16_arrives():
    assert torch.tensor(1e-8).half() == 0
    assert Probe().step(1e-8).grad_norm == pytest.approx(1e-8, rel=2**-10)


def test_a_gradient_above_the_range_arrives_once_the_scale_has_fallen():
    probe = Probe()
    steps = [probe.step(1e6) for _ in range(30)]
    assert steps[0].skipped
    assert [step.grad_norm for step in steps[-5:]] == [pytest.approx(1e6, rel=2**-10)] * 5


def test_the_scale_has_a_floor_and_recovers_quickly_from_a_burst():
    probe = Probe()
    assert all(probe.step(math.nan).skipped for _ in range(SKIP_LIMIT - 1))
    assert probe.scale == loss_scale.FLOOR
    assert all(probe.step(1e-3).stepped for _ in range(30))
    assert probe.scale == loss_scale.INITIAL


def test_bad_data_does_not_wear_the_scale_down():
    probe = Probe()
    assert all(probe.step(math.nan, finite_loss=False).skipped for _ in range(10))
    assert probe.scale == loss_scale.INITIAL


def test_the_scale_follows_grad_scaler_through_ordinary_overflows():
    mine, theirs = loss_scale.LossScale(), torch.tensor(loss_scale.INITIAL)
    good_steps = torch.zeros(1, dtype=torch.int32)
    for step in range(7000):
        overflow = step in (0, 1, 2, 2500, 2501, 2600)
        mine.overflowed() if overflow else mine.succeeded()
        torch._amp_update_scale_(theirs, good_steps, torch.tensor(float(overflow)), 2.0, 0.5, 2000)
        assert mine.value == theirs.item()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_long_run_of_skips_names_the_first_bad_parameter_and_training_can_go_on(precision):
    rt, model = cpu_runtime(precision), small_network()
    update = rt.updater(rt.prepare(model, torch.optim.AdamW(model.parameters()))[1])

    def step(poison):
        return update(model(torch.ones(8)).mean() / 100 + model[2].bias.sum() * poison)

    assert all(step(math.nan).skipped for _ in range(SKIP_LIMIT - 1))
    with pytest.raises(MezzoError, match=r"100 steps in a row.* 2\.bias\."):
        step(math.nan)
    assert step(0).stepped
