"""What went wrong in the original: each fault in plain PyTorch, and then its absence here."""

from contextlib import nullcontext

import pytest
import torch

from mezzo import Runtime, hardware
from mezzo.errors import UsageError
from mezzo.recipes.gpt.model import GPT
from mezzo.recipes.gpt.objective import next_token_loss
from tests.support import output_dtypes, relative_error


@pytest.fixture
def model():
    return GPT(vocabulary=11, context=8, layers=1, heads=2, width=16)


@pytest.fixture
def windows():
    return torch.randint(11, (4, 9))


@pytest.mark.skipif(torch.cuda.is_available(), reason="The fault shows on a machine without CUDA.")
def test_neither_device_nor_dtype_is_hard_coded(model, windows):
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        model.to("cuda", torch.bfloat16)

    rt = Runtime()
    assert rt.device in hardware.devices()
    assert hardware.Format.of(rt.policy.compute, rt.policy.tf32) in hardware.native_formats(rt.device)
    assert next_token_loss(rt.prepare(model), windows.to(rt.device))[0].isfinite()
    with pytest.raises(UsageError, match="cuda"):
        Runtime(device="cuda")


def test_fp16_brings_the_loss_scale_that_it_needs(model, windows):
    def loss():  # These 32 tokens' share of a step of millions.
        return 2**-20 * next_token_loss(model, windows)[0]

    weight, gradients = model.norm.weight, []
    (expected,) = torch.autograd.grad(loss(), weight)
    with torch.autocast("cpu", torch.float16):
        unscaled = loss()
    assert relative_error(*torch.autograd.grad(unscaled, weight), expected) > 0.5

    rt = Runtime("fp16", "cpu")
    _, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters()))
    update = rt.updater(optimizer, before_step=lambda: gradients.append(weight.grad.clone()))
    with rt.autocast():
        scaled = loss()
    update(scaled)
    assert relative_error(*gradients, expected) < 2**-8


def test_bf16_on_a_cpu_is_bf16(model, windows):
    device, dtypes = "cpu", output_dtypes(model)
    with nullcontext() if device == "cpu" else torch.autocast(device, torch.bfloat16):
        in_fp32 = model(windows[:, :-1])
    assert dtypes["lm_head"] == torch.float32

    in_bf16 = Runtime("bf16", device).prepare(model)(windows[:, :-1])
    assert dtypes["lm_head"] == dtypes["blocks.0.mlp_up"] == torch.bfloat16
    assert 0 < relative_error(in_bf16, in_fp32) < 2**-7
