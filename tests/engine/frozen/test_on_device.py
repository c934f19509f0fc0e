"""A small packed model on a CUDA device. On the pretend one, Triton's kernels run in its interpreter."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

from mezzo import Runtime
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.kernels import frozen_on_gpu, triton
from tests import pretend_cuda
from tests.pretend_cuda import counters

pytestmark = pytest.mark.parametrize("preset", ["int8", "int4"])


@pytest.fixture(params=["Triton", "plain"])
def route(request, monkeypatch, cuda):
    if request.param == "plain":
        monkeypatch.setattr(triton, "why_unusable", lambda device: "it is switched off")
    elif pretend_cuda.is_active():
        pytest.importorskip("triton")
        monkeypatch.setattr(triton, "why_unusable", lambda device: None)
    elif reason := triton.why_unusable(cuda):
        pytest.skip(reason)
    return request.param


def language_model():
    """Only the norm trains, so backward passes through each linear layer."""
    torch.manual_seed(0)
    layers = nn.Linear(32, 40, bias=False), nn.Tanh(), nn.Linear(40, 32), nn.Linear(32, 33, bias=False)
    model = nn.Sequential(nn.Embedding(33, 32), nn.LayerNorm(32), *layers).requires_grad_(False)
    model[1].requires_grad_()
    return model


@pytest.mark.parametrize("count", [1, frozen_on_gpu.FEW_ROWS + 1])
def test_the_output_and_the_gradient_are_those_of_the_packed_values(cuda, route, preset, count):
    exact = language_model()
    model = Runtime(preset, cuda).prepare(copy.deepcopy(exact))
    packed = {name: p for name, p in model.named_parameters() if isinstance(p, PackedWeight)}
    assert [weight.codes.device for weight in packed.values()] == [cuda] * 4
    exact.double().load_state_dict({name: p.cpu().dequantize() for name, p in packed.items()}, strict=False)

    tokens = torch.arange(count)
    results = []
    for each, inputs in ((model, tokens.to(cuda)), (exact, tokens)):
        logits = each(inputs)
        logits.square().sum().backward()
        results.append([logits.detach().cpu(), each[1].weight.grad.cpu()])
    for found, expected in zip(*results, strict=True):
        assert (found - expected).norm() < 3 * torch.finfo(torch.bfloat16).eps * expected.norm()


def test_a_token_and_a_backward_pass_never_wait(cuda, route, preset, monkeypatch):
    if pretend_cuda.is_active():  # The interpreter copies to the host.
        monkeypatch.setattr(frozen_on_gpu, "_kernel", lambda *variant: lambda results, *operands: results.zero_())
    model = Runtime(preset, cuda).prepare(language_model())
    tokens = torch.arange(8, device=cuda)

    def work():
        with torch.no_grad():
            model(tokens[:1])
        model(tokens).sum().backward()

    work()  # A kernel's first use checks it.
    with counters.waits() as waits:
        work()
    assert waits == []


def test_a_token_takes_one_launch_for_each_linear_layer(cuda, preset, monkeypatch):
    launches = Counter()
    monkeypatch.setattr(triton, "why_unusable", lambda device: None)
    monkeypatch.setattr(frozen_on_gpu, "_kernel", lambda name, *variant: lambda *operands: launches.update([name]))
    token = torch.zeros(1, dtype=torch.long, device=cuda)

    def others(precision):
        model = Runtime(precision, cuda).prepare(language_model().bfloat16())
        with counters.kernels() as launched, torch.no_grad():
            model(token)
        return launched

    packed = others(preset)
    unpacked = others("bf16")
    assert launches == {"linear": 3, "unpack": 1}
    # PyTorch's three matmuls go, and the table's scales are looked up beside its codes.
    assert (unpacked - packed).total() == 3
    assert (packed - unpacked).total() == 1
