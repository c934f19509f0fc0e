"""The gradients of a 16-bit tensor that a graph uses many times add up as in fp32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime
from mezzo.engine import backward
from tests.support import Call, cpu_runtime, relative_error

STEPS = 600


class Unread(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, context):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


def reads_activation(self, frames, first=lambda context: 0):
    context = self.layer(frames[0])
    return first(context) + torch.stack([(context + frame).tanh() for frame in frames])


def in_checkpoint(self, frames):
    return checkpoint(reads_activation, self, frames.requires_grad_(), use_reentrant=True)


def per_frame(step):
    return lambda self, frames: torch.stack([step(self.layer, frame) for frame in frames])


def reads_rows(read):
    return lambda self, frames: read(self.layer(frames[0]), frames.new_zeros(STEPS).long()) + frames[:, 0]


def adds_rows(add):
    def forward(self, frames):
        messages = self.layer(frames[:, 0]).abs()
        return add(messages.new_zeros(2, 8), frames.new_zeros(STEPS).long(), messages)

    return forward


USES = {
    "by indexing": reads_rows(lambda rows, index: rows[index]),
    "by index_select": reads_rows(lambda rows, index: rows.index_select(0, index)),
    "by gather": reads_rows(lambda rows, index: rows.gather(0, index[:, None].expand(-1, 8))),
    "by embedding": reads_rows(lambda rows, index: F.embedding(index, rows)),
    "index_add_": adds_rows(lambda total, index, terms: total.index_add_(0, index, terms)),
    "scatter_add": adds_rows(lambda total, index, terms: total.scatter_add(0, index[:, None].expand(-1, 8), terms)),
    "an activation": reads_activation,
    "an activation in a checkpoint": in_checkpoint,
    "last by a node that sends nothing": lambda self, frames: reads_activation(
        self, frames, lambda context: Unread.apply(frames[0], context)
    ),
    "a layer": per_frame(lambda layer, frame: layer(frame)),
    "views of a weight": per_frame(lambda layer, frame: frame @ layer.weight.t()),
    "rows of a weight": per_frame(lambda layer, frame: F.linear(frame, layer.weight[:4])),
    "a weight outside a matmul": per_frame(lambda layer, frame: frame[0] * layer.weight),
}


def gradient(model, frames):
    (model(frames) - 30).square().mean().backward()
    return model.layer.weight.grad


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
def test_many_uses_add_up(device, precision, use):
    model = Call(USES[use], layer=nn.Linear(8, 8)).to(device)
    frames = 0.5 + 0.1 * torch.rand(STEPS, 2, 8, device=device)
    exact = gradient(copy.deepcopy(model).double(), frames.double())
    found = gradient(Runtime(precision, device).prepare(model), frames)
    assert relative_error(found, exact) < (2**-9 if precision == "fp16" else 2**-6)


def test_a_million_weights_stay_in_16_bits_and_so_does_their_gradient():
    model = Call(
        lambda self: sum(self.layer.weight.t().mean().float() for _ in range(300)), layer=nn.Linear(1024, 1024)
    )
    cpu_runtime("bf16-true").prepare(model)().backward()
    weight = model.layer.weight
    assert (weight.element_size(), weight.grad.element_size()) == (2, 2)
    assert (weight.grad * 2**20).unique().tolist() == [300]


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_sum_reaches_an_inputs_gradient_and_its_derivative(is_frozen):
    def slopes(model, x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return [first] if is_frozen else [first, *torch.autograd.grad(first.sum(), x)]

    def forward(self, x):
        context = self.layer(x)
        return torch.stack([context * context for _ in range(STEPS)])

    model = Call(forward, layer=nn.Linear(8, 8)).requires_grad_(not is_frozen)
    x = torch.randn(2, 8)
    exact = slopes(model, x)
    assert max(map(relative_error, slopes(cpu_runtime("bf16").prepare(model), x), exact)) < 2**-6


def test_a_loop_searches_its_graph_only_when_that_changes(monkeypatch):
    def forward(self, x, uses):
        for _ in range(200):
            x = x + 0
        context = self.layer(x)
        return torch.stack([context + 0 for _ in range(uses)])

    searches = []
    search = backward.long_sums
    monkeypatch.setattr(backward, "long_sums", lambda graph: searches.append(1) or search(graph))
    model = cpu_runtime("bf16").prepare(Call(forward, layer=nn.Linear(1, 1)))
    x = torch.ones(1, requires_grad=True)
    for uses in (2, 2, 2, 2, 2, 400, 400, 400):
        model.zero_grad()
        model(x, uses).sum().backward()
        assert model.layer.bias.grad.item() == uses
    assert len(searches) <= 5


def test_a_model_that_was_never_prepared_sums_as_pytorch_does():
    cpu_runtime("bf16")
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    torch.stack([x + 0 for _ in range(STEPS)]).sum().backward()
    assert x.grad.item() == 256
