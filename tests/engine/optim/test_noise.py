"""The noise of stochastic rounding never repeats, and a resumed run has that of an undisturbed one."""

import collections
import copy
import io

import pytest
import torch
from torch import nn, optim

from tests.support import cpu_runtime, flat

GAP = 2**-7  # Between bf16 numbers from 1 to 2.
KINDS = {
    "SGD": lambda p, lr: optim.SGD(p, lr),
    "Adam": lambda p, lr: optim.Adam(p, lr),
    "Adamax": lambda p, lr: optim.Adamax(p, lr),
}


class Run:
    """Every gradient is -1, so each of these optimisers adds its rate to each weight, from any state."""

    def __init__(self, shape, kind="Adam", precision="bf16-true", lr=GAP / 16):
        self.shape = shape
        self.precision = precision
        self.make = lambda: KINDS[kind](self.model.parameters(), lr)
        self.build()

    def build(self, weights=None, state=None):
        """As a new process would."""
        self.rt = cpu_runtime(self.precision)
        self.model = nn.Linear(*self.shape)
        self.model.load_state_dict(weights or {k: torch.ones_like(v) for k, v in self.model.state_dict().items()})
        self.optimizer = self.make()
        if state:
            self.optimizer.load_state_dict(state)
        self.rt.prepare(self.model, self.optimizer)

    def train(self, steps=1, between=lambda run: None):
        for _ in range(steps):
            for parameter in self.model.parameters():
                parameter.grad = torch.full_like(parameter, -1)
            self.optimizer.step()
            if not hasattr(self, "early"):
                self.early = copy.deepcopy(self.optimizer.state_dict())
                self.other = self.make()
            between(self)
        return flat(self.model.parameters())


def renew(run):
    run.optimizer = run.make()


def renew_and_prepare(run):
    run.rt = cpu_runtime(run.precision)
    _, run.optimizer = run.rt.prepare(run.model, run.make())


def zero_the_state(run):
    for state in run.optimizer.state.values():
        for name, value in state.items():
            state[name] = value * 0


def reload_into_a_new_one(run):
    renew(run)
    run.optimizer.load_state_dict(copy.deepcopy(run.early))


def alternate(run):
    run.optimizer, run.other = run.other, run.optimizer
    run.optimizer.state.clear()


IN_PLACE = {
    "new optimiser": renew,
    "new runtime": renew_and_prepare,
    "cleared": lambda run: run.optimizer.state.clear(),
    "replaced": lambda run: setattr(run.optimizer, "state", collections.defaultdict(dict)),
    "one cleared": lambda run: run.optimizer.state.pop(run.model.weight),
    "zeroed": zero_the_state,
    "reloaded": lambda run: run.optimizer.load_state_dict(copy.deepcopy(run.early)),
    "reloaded into a new one": reload_into_a_new_one,
    "two optimisers": alternate,
}
FROM_SAVED_WEIGHTS = {
    "new process": lambda run: run.build(run.model.state_dict()),
    "new process, old state": lambda run: run.build(run.model.state_dict(), copy.deepcopy(run.early)),
}
RESTARTS = IN_PLACE | FROM_SAVED_WEIGHTS


def assert_moves_are_independent(run, steps, restart):
    """Each weight then rises by a binomial number of gaps. With one noise, 1 in 16 would rise at every step."""
    run.train(steps, RESTARTS[restart])
    assert run.model.weight.dtype is torch.bfloat16
    gaps = (run.model.weight.detach().double() - 1) / GAP
    assert gaps.mean().item() == pytest.approx(steps / 16, rel=0.1)
    assert gaps.var().item() == pytest.approx(steps / 16 * 15 / 16, rel=0.2)
    assert run.model.bias.max().item() < 1 + GAP * (steps / 16 + 10)


@pytest.mark.parametrize("restart", RESTARTS)
@pytest.mark.parametrize(
    ("precision", "kind"), [("bf16-true", "SGD"), ("bf16-true", "Adamax"), ("bf16-compact", "Adam")]
)
def test_the_noise_never_repeats(precision, kind, restart):
    assert_moves_are_independent(Run((64, 32), kind, precision), 32, restart)


@pytest.mark.parametrize("restart", ["new optimiser", "reloaded", "new process"])
def test_the_noise_of_a_million_weights_never_repeats(restart):
    assert_moves_are_independent(Run((1024, 1024), "SGD"), 8, restart)


@pytest.mark.parametrize("restart", IN_PLACE)
def test_a_step_that_moves_no_weight_is_not_taken_again(restart):
    moved = Run((1, 1), "SGD").train(160, IN_PLACE[restart]).double() - 1
    assert ((moved > 1 * GAP) & (moved < 22 * GAP)).all()  # Ten gaps, give or take three.


def test_a_small_weight_moves_across_processes_even_when_one_leaves_it_alone():
    run = Run((256, 1), "SGD")
    run.train(160, FROM_SAVED_WEIGHTS["new process"])
    assert 1 * GAP < run.model.bias.item() - 1 < 22 * GAP


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("restart", ["never", "new optimiser", "cleared", "one cleared", "zeroed"])
@pytest.mark.parametrize("way", ["rt.load", "before prepare", "model first", "optimiser first"])
@pytest.mark.parametrize(("precision", "kind"), [("bf16-true", "Adamax"), ("bf16-compact", "Adam")])
def test_a_resume_is_exact(tmp_path, precision, kind, way, restart):
    between = IN_PLACE.get(restart, lambda run: None)
    run = Run((16, 32), kind, precision, lr=GAP / 3)
    run.train(3, between)
    run.rt.save(tmp_path, model=run.model, optimizer=run.optimizer)
    weights, state = through_a_file([run.model.state_dict(), run.optimizer.state_dict()])
    expected = run.train(4, between)
    for resumed in (Run((16, 32), kind, precision, lr=GAP / 3), run):
        if way == "rt.load":
            resumed.rt.load(tmp_path, model=resumed.model, optimizer=resumed.optimizer)
        elif way == "before prepare":
            resumed.build(weights, copy.deepcopy(state))
        else:
            parts = [(resumed.model, weights), (resumed.optimizer, copy.deepcopy(state))]
            for part, saved in parts if way == "model first" else reversed(parts):
                part.load_state_dict(saved)
        assert torch.equal(resumed.train(4, between), expected)


@pytest.mark.parametrize(
    "between",
    [
        lambda run: run.optimizer.load_state_dict(run.optimizer.state_dict()),
        lambda run: run.rt.prepare(run.model, run.optimizer),
    ],
    ids=["reloaded", "prepared again"],
)
def test_state_that_is_carried_on_keeps_its_noise(between):
    assert torch.equal(Run((16, 32)).train(4, between), Run((16, 32)).train(4))
