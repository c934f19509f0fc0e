"""A region with autocast off runs in fp32 on every device, on weights that have kept their bits."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime
from tests.support import LEAN_PRESETS, Call, cpu_runtime, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:.*(autocast|CUDA is not available)")

REGIONS = {
    "enabled=False": lambda: torch.autocast("cuda", enabled=False),
    "by keyword": lambda: torch.amp.autocast(device_type="cuda", dtype=torch.bfloat16, enabled=False),
    "the older class": lambda: torch.cuda.amp.autocast(False),
    "in fp32": lambda: torch.autocast("cuda", torch.float32),
}


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_region_that_names_cuda_holds_on_any_device(device, precision, region):
    def forward(self, x):
        decorated = REGIONS[region]()(self.layer)(x)
        with REGIONS[region]():
            inside = checkpoint(self.layer, x, use_reentrant=False)
            with torch.autocast("cuda", torch.float16):
                on_again = self.layer(x)
        return decorated, inside, [on_again.element_size(), self.layer(x).element_size()]

    model = Call(forward, layer=nn.Linear(16, 16)).to(device)
    x = torch.randn(4, 16, device=device)
    exact = model.layer(x)
    decorated, inside, sizes = Runtime(precision, device).prepare(model)(x)
    inside.sum().backward()
    assert torch.equal(decorated, exact)
    assert torch.equal(inside, exact)
    assert sizes == [2, 2]


def test_a_compiled_region_that_names_cuda_holds_too():
    def forward(self, x):
        with torch.autocast("cuda", enabled=False):
            inside = self.layer(x)
        return inside, self.layer(x)

    model = cpu_runtime("bf16").prepare(Call(forward, layer=nn.Linear(16, 16)))
    x = torch.randn(4, 16)
    inside, outside = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    assert torch.equal(inside, F.linear(x, model.layer.weight, model.layer.bias))
    assert torch.equal(outside, model.layer(x))


def test_a_region_for_cuda_leaves_the_users_own_cpu_autocast_alone():
    cpu_runtime("bf16")
    with torch.autocast("cpu"), torch.autocast("cuda", enabled=False):
        assert nn.Linear(8, 8)(torch.ones(8)).dtype is torch.bfloat16


class Router(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.last = nn.Linear(width, width)
        self.is_careful = True

    def forward(self, x):
        hidden = self.first(x)
        return hidden, self.route(hidden), self.last(hidden)


class CallsLayer(Router):
    def route(self, x):
        other = self.last(x).tanh()
        with torch.autocast("cuda", enabled=False):
            return self.gate(x.float()) + 0 * other.to(self.last.weight.dtype)


class Decorated(Router):
    @torch.autocast("cuda", enabled=False)
    def route(self, x):
        return self.scores(x)

    def scores(self, x):
        return F.linear(x.float(), self.gate.weight, self.gate.bias)


class NamesWeightsFirst(Router):
    def route(self, x):
        weight = self.gate.weight.float()
        bias = self.gate.bias
        with torch.amp.autocast(x.device.type, enabled=not self.is_careful):
            return x.float() @ weight.T + bias


@contextlib.contextmanager
def full_precision():
    with torch.autocast("cuda", dtype=torch.float32):
        yield


class UsesHelper(Router):
    def route(self, x):
        with full_precision():
            return functools.reduce(lambda x, layer: layer(x), [self.gate], x)


@torch.autocast("cuda", enabled=False)
def project(x, weight, bias):
    return F.linear(x, weight, bias)


class PassesWeights(Router):
    def route(self, x):
        return project(x + 0 * self.last(x), self.gate.weight, bias=self.gate.bias)


@pytest.mark.parametrize(
    ("kind", "precision", "width"),
    [
        *((kind, "bf16-true", 16) for kind in (Decorated, NamesWeightsFirst, UsesHelper, PassesWeights)),
        *((CallsLayer, precision, 1024) for precision in LEAN_PRESETS),
    ],
)
def test_the_weights_of_a_region_keep_their_bits_and_no_others(device, kind, precision, width):
    model = nn.Sequential(kind(width))
    weight, bias = (parameter.to(device, torch.float64) for parameter in model[0].gate.parameters())
    hidden, scores, _ = Runtime(precision, device).prepare(model)(torch.randn(4, width, device=device))
    assert relative_error(scores, F.linear(hidden.double(), weight, bias)) < 1e-6
    assert [parameter.element_size() for parameter in model.parameters()] == [2, 2, 4, 4, 2, 2]


def test_a_region_in_a_loop_over_blocks_keeps_only_what_it_uses():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(Router(8) for _ in range(2))
            self.heads = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

        def forward(self, x):
            for depth, block in enumerate(self.blocks):
                x = block.first(x)
                with torch.autocast("cuda", enabled=False):
                    x = self.heads[-1](block.gate(x)) * depth / len(self.blocks)
            return x

    model = cpu_runtime("bf16-true").prepare(Stack())
    wide = [name for name, layer in model.named_modules() if type(layer) is nn.Linear and layer.weight.itemsize == 4]
    assert wide == ["blocks.0.gate", "blocks.1.gate", "heads.1"]


def test_a_layer_that_wraps_its_base_class_in_a_region_keeps_its_bits():
    class Careful(nn.Linear):
        def forward(self, x):
            with torch.autocast("cuda", enabled=False):
                return super().forward(x.float())

    layer = Careful(16, 16)
    x = torch.randn(4, 16)
    exact = layer(x)
    assert torch.equal(cpu_runtime("bf16-true").prepare(layer)(x), exact)
