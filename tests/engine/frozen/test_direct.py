"""The short way from a layer to its kernel gives what the long way does, and stands aside for whatever records."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.kernels import frozen
from tests.support import OpLog, cpu_runtime


class Transposed(nn.Module):
    """As GPT-2's layers are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf = outputs
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / 10)
        self.bias = nn.Parameter(torch.randn(outputs))

    def forward(self, inputs):
        return torch.addmm(self.bias, inputs, self.weight)


@pytest.fixture
def model():
    layers = nn.Sequential(nn.Linear(130, 160), Transposed(160, 128), nn.Linear(128, 40, bias=False))
    layers = cpu_runtime("int4").prepare(layers.requires_grad_(False))
    assert all(type(layer.weight) is PackedWeight for layer in layers)
    return layers


@pytest.fixture
def short_calls(monkeypatch):
    calls = []
    run = frozen.linear_at_once
    monkeypatch.setattr(frozen, "linear_at_once", lambda *args: calls.append(args) or run(*args))
    return calls


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_in_either_orientation_give_the_same_bits(model, short_calls, rows, dtype):
    inputs = torch.randn(130, rows).to(dtype).T
    found = model(inputs)
    assert len(short_calls) == 3
    with OpLog():
        assert torch.equal(found, model(inputs))
    assert len(short_calls) == 3


def test_gradients_reach_inputs_and_biases(model):
    inputs = torch.randn(2, 130, requires_grad=True)
    model(inputs).sum().backward()
    assert inputs.grad.any()
    model[1].bias.requires_grad_()
    model(inputs.detach()).sum().backward()
    assert model[1].bias.grad.any()


def test_a_function_mode_sees_the_layer(model):
    seen = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    with Watching():
        model(torch.randn(1, 130))
    assert seen.count(nn.functional.linear) == 2


def test_a_negated_view_is_read_as_it_shows(model):
    inputs = torch.randn(1, 130).bfloat16()
    assert torch.equal(model(torch._neg_view(inputs)), model(-inputs))


@pytest.mark.parametrize("width", [64, 129, 131])
def test_inputs_of_the_wrong_width_are_refused_even_within_the_last_block(model, width):
    with pytest.raises(RuntimeError):
        model(torch.randn(1, width))
