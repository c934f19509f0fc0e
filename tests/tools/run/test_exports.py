"""The bits of a script's casts are those that it would have had with no policy."""

import copy
import ctypes
import io
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests.support import flat, relative_error, small_network
from tests.tools.run.support import BF16, FP16, FP32, launched, train

each_policy = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true"])


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()))


EXPORTS = {
    "view": lambda x: x.half().view(torch.int16).cpu().numpy(),
    "view of bf16": lambda x: x.to(BF16).view(dtype=torch.uint8).cpu().numpy(),
    "numpy": lambda x: x.cpu().half().numpy(),
    "moved after": lambda x: x.type(FP16).detach().cpu().contiguous().numpy(),
    "moved at once": lambda x: np.asarray(x.to("cpu", FP16)),
    "like another": lambda x: x.type_as(torch.ones(1).cuda().half()).cpu().numpy(),
    "a factory": lambda x: torch.as_tensor(x, dtype=FP16).cpu().numpy(),
    "torch.save": lambda x: through_a_file({"x": x.bfloat16()})["x"].view(torch.int16).numpy(),
    "pickle": lambda x: pickle.loads(pickle.dumps(x.half())).view(torch.int16).cpu().numpy(),
    "safetensors": lambda x: np.frombuffer(safetensors.torch.save({"x": x.half()}), np.uint8),
    "its address": lambda x: np.frombuffer(ctypes.string_at((y := x.cpu().half()).data_ptr(), 2 * len(y)), np.uint8),
    "and back": lambda x: x.half().view(torch.int16).view(FP16).float().cpu().numpy(),
}


def values(count):
    """Some are beyond the range of fp16."""
    return torch.randn(count) * 10 ** torch.linspace(-9, 6, count)


@each_policy
@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_a_cast_is_exported_bit_for_bit(export, precision):
    x = values(2**20)
    with launched():
        expected = export(x.cuda())
    with launched(precision):
        found = export(x.cuda())
    assert found.dtype == expected.dtype
    assert found.tobytes() == expected.tobytes()


COMPUTED = {
    "joined": lambda x: torch.cat([part.half() for part in x.split(16)]),
    "transposed": lambda x: x.half().view(8, 8).T.contiguous(),
    "scaled": lambda x: x.half() * 2,
    "scaled in place": lambda x: x.half().mul_(2),
    "filled": lambda x: torch.empty(64, dtype=FP16).copy_(x),
    "copied": lambda x: copy.deepcopy(x.half()),
    "widened": lambda x: x.half().float(),
    "promoted": lambda x: x.half() + x,
    "recast": lambda x: x.half().bfloat16().float(),
}


@each_policy
@pytest.mark.parametrize("compute", COMPUTED.values(), ids=COMPUTED)
def test_what_is_computed_from_a_cast_has_the_format_that_it_would_have_had(compute, precision):
    x = torch.randn(64)
    with launched(precision):
        found = compute(x).numpy()
    assert found.dtype == compute(x).numpy().dtype
    assert relative_error(torch.from_numpy(found), compute(x)) < 0.01


@each_policy
def test_a_new_tensor_can_be_filled_through_its_bytes(precision):
    halves = np.array([1.5, -3], np.float16)
    with launched(precision):
        by_view, by_numpy = torch.empty(2, dtype=FP16), torch.zeros(2, dtype=FP16)
        by_view.view(torch.uint8).copy_(torch.from_numpy(halves.view(np.uint8)))
        by_numpy.numpy()[:] = halves
        assert by_view.cuda().tolist() == by_numpy.cuda().tolist() == [1.5, -3]


@each_policy
def test_a_model_that_is_cast_is_exported_so_until_it_is_cast_back(precision):
    model = small_network()
    expected = flat(model.parameters()).half()
    with launched(precision):
        saved = through_a_file(model.cuda().half().state_dict())
        arrays = [weight.detach().cpu().numpy() for weight in model.parameters()]
        assert model.float()[0].weight.detach().cpu().numpy().dtype == np.float32
    assert {array.dtype for array in arrays} == {np.dtype(np.float16)}
    assert flat(saved.values()).dtype is FP16
    assert relative_error(flat(saved.values()), expected) <= (0.004 if precision == "bf16-true" else 0)


def test_a_layer_that_is_made_in_a_format_is_exported_in_it():
    with launched("bf16"):
        assert nn.Linear(2, 2, dtype=FP16).weight.detach().numpy().dtype == np.float16


def cast_by_hand(model):
    for weight in model.parameters():
        weight.data = weight.data.half()
    return model


@pytest.mark.parametrize("cast", [nn.Module.half, cast_by_hand])
def test_a_checkpoint_of_a_model_that_trained_after_its_cast_keeps_every_bit(cast):
    with launched("bf16"):
        model = cast(small_network().cuda())
        train(model, optimizer := torch.optim.AdamW(model.parameters()), [0])
        weights, state = through_a_file([model.state_dict(), optimizer.state_dict()])
    assert torch.equal(flat(weights.values()), flat(model.parameters()))
    assert state["state"][0]["exp_avg_sq"].dtype is FP32


@each_policy
def test_a_cast_inside_a_model_has_the_named_bits(precision):
    class Packing(nn.Module):
        def forward(self, x):
            return x.half().view(torch.int16), x.half().float()

    x = torch.randn(64)
    with launched(precision):
        bits, widened = Packing()(x)
        assert widened.numpy().dtype == np.float32
    assert torch.equal(bits, x.half().view(torch.int16))
