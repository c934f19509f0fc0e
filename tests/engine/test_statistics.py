"""NaN and infinities that are marks stay in buffers, and those that a bad batch brings do not."""

import math

import pytest
import torch
from torch import nn
from torch.optim import SGD

from tests.support import cpu_runtime


class Tracked(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.register_buffer("table", torch.ones(size))
        self.register_buffer("running_mean", torch.full((4,), math.nan))  # NaN until it is first used.
        self.register_buffer("centre", torch.zeros(4))
        self.register_buffer("by_hand", torch.zeros(4))
        self.table[0] = math.nan

    def forward(self, x):
        self.centre.lerp_(x.mean(0), 0.1)
        return self.norm(self.layer(x - self.by_hand)).square().mean() * self.table[-1]


def in_place(rt, model, marked, path):
    model.table.copy_(marked)


def by_assignment(rt, model, marked, path):
    model.table = marked.clone()


def by_state_dict(rt, model, marked, path):
    model.load_state_dict(model.state_dict() | {"table": marked})


def by_checkpoint(rt, model, marked, path):
    twin = Tracked(len(marked))
    twin.table = marked.clone()
    rt.save(path, model=twin)
    rt.load(path, model=model)


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("mark", [in_place, by_assignment, by_state_dict, by_checkpoint])
@pytest.mark.parametrize(("precision", "loop", "size"), [("bf16", "updater", 8), ("bf16-true", "plain", 2**20)])
def test_marks_outlast_a_bad_batch_that_spoils_no_statistic(tmp_path, precision, loop, size, mark, steps_before):
    rt, model = cpu_runtime(precision), Tracked(size)
    model, optimizer = rt.prepare(model, SGD(model.parameters()))
    update = rt.updater(optimizer) if loop == "updater" else None

    def step(x):
        if update:
            update(model(x))
        else:
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()

    for _ in range(steps_before):
        step(torch.randn(8, 4))
    marked = model.table.clone()
    marked[1:4] = torch.tensor([math.nan, math.inf, -math.inf])
    mark(rt, model, marked, tmp_path)
    for poison in (math.nan, math.inf, 1):
        step(torch.randn(8, 4) * poison)
        torch.testing.assert_close(model.table, marked, equal_nan=True)
        assert model.running_mean.isnan().all()
        assert torch.cat([model.centre, model.norm.running_mean, model.norm.running_var]).isfinite().all()
    assert model.layer.weight.dtype is rt.policy.weights


def test_a_statistic_that_is_kept_by_hand_ahead_of_forward_is_mended():
    rt, model = cpu_runtime("bf16"), Tracked(8)
    update = rt.updater(rt.prepare(model, SGD(model.parameters()))[1])
    steps = []
    for poison in (1, math.nan, math.nan, 1):
        x = torch.randn(8, 4) * poison
        model.by_hand.lerp_(x.mean(0), 0.1)
        steps.append(update(model(x)).stepped)
    assert steps == [True, False, False, True]


def test_a_mark_that_forward_sets_outlasts_an_overflow_of_the_gradient():
    rt, model = cpu_runtime("fp16"), Tracked(8)
    update = rt.updater(rt.prepare(model, SGD(model.parameters()))[1])
    assert update(model(torch.randn(8, 4))).stepped
    model.layer.register_forward_hook(lambda *_: model.table.__setitem__(1, math.nan))
    assert update(model(torch.randn(8, 4)) * 1e9).skipped
    assert model.table[:2].isnan().all()


@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_statistics_that_arrive_in_16_bits_reach_their_target(precision, affine):
    norm = cpu_runtime(precision).prepare(nn.BatchNorm1d(1, momentum=0.01, affine=affine).bfloat16())
    for _ in range(600):  # In bf16 the mean would stop at about 2.3.
        norm(torch.tensor([[2.0], [4.0]], dtype=torch.bfloat16))
    assert norm.running_mean.item() == pytest.approx(3, rel=0.01)
