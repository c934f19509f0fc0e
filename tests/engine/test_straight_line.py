"""A layer may run without the rules only where they could change nothing."""

import pytest
import torch
from torch import nn

from mezzo import Runtime
from mezzo.engine.layers import record_in
from tests.support import Call

BF16, FP32 = torch.bfloat16, torch.float32


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.is_wide = True

    def convert(self, x):
        return x.float() if self.is_wide else x


class Straight(Layer):
    def forward(self, x):
        return torch.rsqrt(x * self.weight)


class Branching(Layer):
    def forward(self, x):
        return torch.rsqrt(x.float() if x[0] > 0 else -x)


class Calling(Layer):
    def forward(self, x):
        return torch.rsqrt(self.convert(x))


def dtype_inside(precision, device, layer):
    model = Runtime(precision, device).prepare(Call(lambda self, x: self.layer(x).dtype, layer=layer))
    return lambda dtype, value=1: model(torch.full((4,), value, dtype=dtype, device=device))


def test_the_rules_return_with_other_dtypes(device):
    layer = Straight()
    run = dtype_inside("bf16", device, layer)
    assert [run(BF16), run(BF16)] == [FP32] * 2
    assert list(record_in(layer).needs_no_rule.values()) == [True]
    layer.bfloat16()
    assert [run(FP32), run(FP32), run(BF16), run(BF16)] == [FP32] * 4


@pytest.mark.parametrize("kind", [Branching, Calling])
def test_a_layer_that_may_take_another_path_keeps_the_rules(device, kind):
    layer = kind()
    run = dtype_inside("bf16", device, layer)
    assert [run(BF16), run(BF16)] == [FP32] * 2
    layer.is_wide = False
    assert run(BF16, value=-1) is FP32
