"""Released gradients with `clip_norm` give what the updater gives when it keeps them."""

import functools
import math

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from mezzo.training import stepping
from tests.support import LEAN_PRESETS, cpu_runtime, flat


class Network(nn.Module):
    def __init__(self, reentrant=None, repeats=1, **options):
        super().__init__()
        self.embed = nn.Embedding(6, 8)
        self.shift = nn.Parameter(torch.randn(6, 8))
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 8))
        self.head = nn.Linear(8, 6)
        self.head.weight = self.embed.weight
        self.repeats = repeats
        self.options = None if reentrant is None else {"use_reentrant": reentrant, **options}

    def forward(self):
        hidden = (self.embed(torch.arange(6))[None] + self.shift[None])[0]
        for _ in range(self.repeats):
            hidden = self.block(hidden) if self.options is None else checkpoint(self.block, hidden, **self.options)
        return self.head(hidden).square().mean()


class Run:
    def __init__(self, precision, release, kind=optim.AdamW, build=Network, stepped=nn.Module.parameters, scale=256.0):
        torch.manual_seed(0)
        self.rt = cpu_runtime(precision)
        if self.rt.policy.scale_loss:  # Kept gradients repeat a pass that overflows, recomputation and all.
            self.rt._engine.loss_scale.value = scale
        self.model = self.rt.prepare(build())
        made = kind(stepped(self.model))
        self.optimizers = made if isinstance(made, list) else [made]
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.average = self.rt.ema(self.model, 0.5)
        self.update = self.rt.updater(
            self.optimizers, clip_norm=0.05, scheduler=self.scheduler, ema=self.average, release_gradients=release
        )

    def state(self):
        states = [state for each in self.optimizers for _, state in sorted(each.state_dict()["state"].items())]
        saved = [value.to_dense() for state in states for value in state.values() if torch.is_tensor(value)]
        with self.average.applied():
            averaged = flat(self.model.parameters())
        weights = self.rt.full_state_dict(self.model).values()
        return [*flat([*weights, averaged, *saved]).tolist(), self.scheduler.last_epoch]


@pytest.fixture(autouse=True)
def same_norm(monkeypatch):
    """The two add their squares in different orders, so the last bits of the norm are left out of the factor."""
    exact = stepping.clip_factor
    monkeypatch.setattr(stepping, "clip_factor", lambda norm, limit: exact(float(f"{norm:.2g}"), limit))


def assert_same(make, step=lambda run: run.update(run.model())):
    results = []
    for release in (False, True):
        run = make(release=release)
        steps = [step(run) for _ in range(3)]
        assert all(each.stepped and each.grad_norm > 0.05 for each in steps)
        results.append((run.state(), torch.rand(1).item(), [each.grad_norm for each in steps]))
    assert results[1] == (*results[0][:2], pytest.approx(results[0][2], rel=1e-6))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", *LEAN_PRESETS])
def test_it_takes_the_same_steps(precision, reentrant):
    assert_same(functools.partial(Run, precision, build=lambda: Network(reentrant)))


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
@pytest.mark.parametrize("options", [{"repeats": 3}, {"preserve_rng_state": False}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_may_share_weights_and_draw_anew(precision, reentrant, options):
    assert_same(functools.partial(Run, precision, build=lambda: Network(reentrant, **options)))


def two_optimizers(parameters):
    parameters = list(parameters)
    return [optim.SGD(parameters[:4], 0.1, momentum=0.9), optim.RMSprop(parameters[3:])]


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_several_optimisers_share_one_norm(precision):
    assert_same(functools.partial(Run, precision, kind=two_optimizers))


class Sparse(nn.Embedding):
    def forward(self):
        return super().forward(torch.tensor([0, 1, 1, 3])).square().sum()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16-true"])
def test_sparse_gradients_are_clipped(precision):
    kind = functools.partial(optim.SGD, lr=0.1)
    assert_same(functools.partial(Run, precision, kind=kind, build=lambda: Sparse(4, 8, sparse=True)))


def test_the_first_step_in_fp16_finds_its_loss_scale():
    assert_same(functools.partial(Run, "fp16", scale=2.0**16), lambda run: run.update(run.model() * 100))


def test_what_a_plain_backward_has_left_counts_once():
    def step(run):
        run.model.shift.square().sum().backward()
        return run.update(run.model())

    assert_same(functools.partial(Run, "fp32"), step)


@pytest.mark.parametrize("precision", ["fp32", "fp16", *LEAN_PRESETS])
def test_a_skipped_step_changes_nothing(precision):
    disturbed, undisturbed = (Run(precision, release=True) for _ in range(2))
    for run in (disturbed, undisturbed):
        run.model.eval()
        for _ in range(2):
            if run is disturbed:
                step = run.update(run.model() + run.model.shift.sum() * math.nan)
                assert (step.stepped, step.skipped) == (False, True)
                assert not run.update(run.model(), weight=torch.tensor(0)).stepped
            run.update(run.model())
    assert disturbed.state() == undisturbed.state()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_other_tensors_get_their_gradient_once(precision, reentrant):
    found = []
    for release in (False, True):
        run = Run(precision, release, build=lambda: Network(reentrant), stepped=lambda model: model.head.parameters())
        scale = torch.ones((), requires_grad=True)
        for _ in range(2):
            loss = run.model()
            loss.retain_grad()
            run.update(loss * scale)
        found.append(flat([scale.grad, loss.grad, run.model.block[0].weight.grad]))
    assert torch.equal(*found)
