"""Weights that another library has quantised are moved whole, and otherwise left as they are."""

import pytest
import torch
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

from mezzo import Runtime
from mezzo._torch.tensors import inner_tensors
from mezzo.engine.records import peek
from tests.support import relative_error


def quantised():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)).bfloat16()
    quantize_(model, Int8WeightOnlyConfig())
    model[1].weight = model[0].weight
    return model


def devices_of(weight):
    return {tensor.device for tensor in (weight, *inner_tensors(weight))}


@pytest.mark.parametrize("precision", ["bf16", "bf16-true", "fp8"])
def test_prepare_moves_the_data_with_the_weight(cuda, precision):
    model, x = quantised(), torch.randn(4, 32).bfloat16()
    weight, expected = model[0].weight, model(x)
    Runtime(precision, cuda).prepare(model)
    assert model[0].weight is model[1].weight is weight
    assert devices_of(weight) == {cuda}
    assert relative_error(model(x.to(cuda)).cpu(), expected) < 2**-6


def test_an_offloaded_model_takes_the_data_there_and_back(cuda):
    rt = Runtime("bf16", cuda)
    model = rt.prepare(quantised(), offload=True)
    with rt.on_device(model):
        assert devices_of(model[0].weight) == {cuda}
    assert devices_of(model[0].weight) == {torch.device("cpu")}
    assert peek(model[0].weight).engine is not None


class Scaled(nn.Parameter):
    """Codes whose scale lies beside them, and follows them in `to`, as bitsandbytes has it."""

    def to(self, *args, **kwargs):
        moved = super().to(*args, **kwargs)
        if moved.device != self.device:
            self.scale = self.scale.to(moved.device)
        return moved


def test_a_weight_that_moves_its_own_scales_is_asked_to(cuda):
    layer = nn.Linear(4, 4)
    layer.weight = Scaled(torch.ones(4, 4, dtype=torch.uint8), requires_grad=False)
    layer.weight.scale = torch.ones(4)
    Runtime("bf16", cuda).prepare(layer)
    assert layer.weight.device == layer.weight.scale.device == cuda
