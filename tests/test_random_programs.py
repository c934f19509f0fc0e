"""Training programs that are put together at random from ordinary idioms do in every preset what they do in fp32.

Each change to a weight is about an eighth of bf16's gap, so an idiom that rounded it away would show.
"""

import copy
import dataclasses
import io
import types
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import TRAINING_PRESETS, cpu_runtime, flat

WIDTH = 64
STEPS = 4
RATE = 2**-11
MOVE = 3e-5
MANY = 48
LOSS_FACTOR = 2**-16  # Without a loss scale, these gradients would underflow fp16.


def reused_activation(model, hidden):
    return torch.stack([torch.tanh(hidden + shift) for shift in torch.linspace(0, 1, MANY)]).mean(0)


def reused_view(model, hidden):
    return torch.stack([torch.tanh(hidden @ model.first.weight.t()) for _ in range(MANY)]).mean(0)


def positions(model, hidden):
    angles = torch.einsum("i,j->ij", 1000 + torch.arange(len(hidden)).float(), model.frequencies)
    return hidden * angles.cos()


def autocast_off(model, hidden):
    with torch.autocast("cuda", enabled=False):
        angles = (500 + torch.eye(len(hidden), WIDTH)) @ model.frequencies.diag()
    return hidden * angles.sin()


BLOCKS = {
    "plain": lambda model, hidden: hidden.tanh(),
    "reused activation": reused_activation,
    "reused view": reused_view,
    "positions": positions,
    "autocast off": autocast_off,
    "random mask": lambda model, hidden: hidden * (torch.rand_like(hidden) > 0.1),
    "checkpoint": lambda model, hidden: checkpoint(model.first, hidden.tanh(), use_reentrant=False),
    "reentrant checkpoint": lambda model, hidden: checkpoint(model.first, hidden.tanh(), use_reentrant=True),
}


class Model(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block
        self.first = nn.Linear(WIDTH, WIDTH)
        self.last = nn.Linear(WIDTH, WIDTH)
        self.register_buffer("frequencies", torch.rand(WIDTH))

    def forward(self, x):
        return types.SimpleNamespace(prediction=self.last(BLOCKS[self.block](self, self.first(x))))


def through_a_file(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def each_weight(change):
    return lambda model: [change(p) for p in model.parameters()]


AFTER_STEP = {
    "nothing": lambda model: None,
    "decay": each_weight(lambda p: p.mul_(1 - RATE)),
    "decay through data": each_weight(lambda p: p.data.add_(p.data, alpha=-RATE)),
    "decay by copy": each_weight(lambda p: p.copy_(p * (1 - RATE))),
    "decay by assignment": each_weight(lambda p: setattr(p, "data", p.data * (1 - RATE))),
    "clamp": each_weight(lambda p: p.clamp_(-1, 1)),
    "save and load": through_a_file,
}
AVERAGES = {
    "deep copy": lambda model, prepare: list(copy.deepcopy(model).parameters()),
    "clones": lambda model, prepare: [p.detach().clone() for p in model.parameters()],
    "zeros_like": lambda model, prepare: [torch.zeros_like(p).add_(p.data) for p in model.parameters()],
    "state dict": lambda model, prepare: [copy.deepcopy(model.state_dict())[n] for n, _ in model.named_parameters()],
    "prepared copy": lambda model, prepare: list(prepare(copy.deepcopy(model)).parameters()),
}


@dataclasses.dataclass
class Program:
    block: str
    optimizer: str
    is_adam: bool
    backward: str
    after_step: str
    average: str
    has_hooks: bool
    is_in_region: bool


programs = st.builds(
    Program,
    block=st.sampled_from(list(BLOCKS)),
    optimizer=st.sampled_from(["prepared", "late", "new each step", "by hand"]),
    is_adam=st.booleans(),
    backward=st.sampled_from(["once", "micro-batches", "scaler", "with a penalty", "autograd.grad"]),
    after_step=st.sampled_from(list(AFTER_STEP)),
    average=st.sampled_from(list(AVERAGES)),
    has_hooks=st.booleans(),
    is_in_region=st.booleans(),
)


def backward(program, model, x, scaler):
    def loss_of(batch):
        return (model(batch).prediction - 1).square().mean() * LOSS_FACTOR

    if program.backward == "autograd.grad" and program.block != "reentrant checkpoint":
        for p, grad in zip(model.parameters(), torch.autograd.grad(loss_of(x), [*model.parameters()]), strict=True):
            p.grad = grad
    elif program.backward == "micro-batches":
        for part in x.chunk(4):
            (loss_of(part) / 4).backward()
    else:
        if program.backward == "with a penalty":
            (model.last.weight.square().mean() * LOSS_FACTOR).backward()
        scaler.scale(loss_of(x)).backward()


def run(program, rt, sgd_rate):
    """Return what the program's author might look at."""
    prepare = rt.prepare if rt else lambda value: value
    torch.manual_seed(0)
    model = Model(program.block)
    for p in model.parameters():
        p.data = p.data.bfloat16().float()  # Every preset then starts from the same weights.
    x = torch.randn(16, WIDTH, requires_grad=True)
    prepare(model)

    def values(tensors):
        return flat(tensor.detach().double() for tensor in tensors)

    def make_optimizer():
        if program.is_adam:
            return torch.optim.Adam(model.parameters(), MOVE, eps=1e-16)
        return torch.optim.SGD(model.parameters(), sgd_rate)

    optimizer = prepare(make_optimizer()) if program.optimizer == "prepared" else make_optimizer()
    has_scaler = program.backward == "scaler" and program.optimizer != "by hand"
    scaler = torch.amp.GradScaler("cpu", init_scale=2**24, enabled=has_scaler)
    average = AVERAGES[program.average](model, prepare)
    start = values(model.parameters())
    hooked = []
    if program.has_hooks:
        model.last.weight.register_hook(lambda grad: hooked.append(grad.detach().double().flatten()))

    with rt.autocast() if rt and program.is_in_region else nullcontext():
        for _ in range(STEPS):
            model.zero_grad()
            backward(program, model, x, scaler)
            optimizer = make_optimizer() if program.optimizer == "new each step" else optimizer
            if program.optimizer != "by hand":
                scaler.step(optimizer)
                scaler.update()
            with torch.no_grad():
                for p in model.parameters() if program.optimizer == "by hand" else ():
                    p -= sgd_rate * p.grad
                AFTER_STEP[program.after_step](model)
                for a, p in zip(average, model.parameters(), strict=True):
                    a.lerp_(2 * p, RATE)

    seen = {"weights": values(model.parameters()) - start, "average": values(average) - start}
    seen |= {"input's gradient": x.grad.double().flatten()} if x.grad is not None else {}
    return seen | ({"hook": hooked[-1]} if hooked else {})


def rate_for_sgd(program):
    """The one that moves a weight by about `MOVE`."""
    plain = dataclasses.replace(program, is_adam=False, after_step="nothing")
    return MOVE * STEPS / run(plain, None, 1e3)["weights"].square().mean().sqrt().item() * 1e3


@pytest.mark.filterwarnings("ignore:CUDA is not available", "ignore:User provided device_type")
@settings(max_examples=50)
@given(programs)
def test_a_random_program_does_what_it_does_in_fp32(program):
    rate = rate_for_sgd(program)
    exact = run(program, None, rate)
    for precision in TRAINING_PRESETS:
        for name, found in run(program, cpu_runtime(precision), rate).items():
            share = found @ exact[name] / (exact[name] @ exact[name])
            assert share == pytest.approx(1, abs=0.08), f"{name} in {precision}"
            # Stochastic rounding leaves a weight's move right on average only.
            is_noisy = name == "weights" and precision in ("bf16-true", "bf16-compact", "bf16-minimal")
            assert is_noisy or (found - exact[name]).norm() < 0.2 * exact[name].norm(), f"{name} in {precision}"
