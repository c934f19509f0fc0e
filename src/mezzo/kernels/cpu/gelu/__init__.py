"""GELU on a 16-bit CPU tensor, by looking it up: there are only 65,536 inputs. PyTorch's own op fills the tables."""

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from mezzo._torch.modes import without_modes
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import has_vectors, is_eager, is_last_gradient, is_plain
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.operands import HALF

MIN_ELEMENTS = 2**16
_FORMS = ("none", "tanh")

_reference_backward = torch.ops.aten.gelu_backward.default


def attempt(inputs: Tensor, approximate: str = "none") -> Tensor | None:
    """The result of `gelu`, or None if this call is better left to PyTorch's kernel."""
    if not (is_eager() and is_plain(inputs) and inputs.numel() >= MIN_ELEMENTS and _fits(inputs) and has_vectors()):
        return None
    result: Tensor | None = torch.ops.mezzo.gelu.default(inputs, approximate) if approximate in _FORMS else None
    return result


def _fits(tensor: Tensor) -> bool:
    """Its result would be contiguous too, as that of a contiguous tensor's slice is."""
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.dtype in HALF and all(outer > inner > 0 for outer, inner in itertools.pairwise(strides))


@functools.cache
def _tables(dtype: torch.dtype, approximate: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each pattern of 16 bits, the result, and the slope in fp32. As constants they are no tensors."""
    with without_modes():
        every = torch.arange(2**16, dtype=torch.int32, device="cpu").to(torch.int16).view(dtype)
        slopes = _reference_backward(torch.ones_like(every.float()), every.float(), approximate=approximate)
        return F.gelu(every, approximate=approximate).view(torch.int16).numpy().copy(), slopes.numpy().copy()


def _empty(inputs: Tensor, *others: Any) -> Tensor:
    return inputs.new_empty(inputs.shape)


def _forward(inputs: Tensor, approximate: str) -> Tensor:
    from mezzo.kernels.cpu.gelu import kernel

    if not _fits(inputs):  # The doctor repeats ops in fp32.
        return F.gelu(inputs, approximate=approximate).contiguous()
    return kernel.run(pages.advised(_empty(inputs)), _tables(inputs.dtype, approximate)[0], inputs.contiguous())


def _backward(grad: Tensor, inputs: Tensor, approximate: str) -> Tensor:
    from mezzo.kernels.cpu.gelu import kernel

    if not (_fits(inputs) and grad.dtype is inputs.dtype and grad.shape == inputs.shape):
        wide: Tensor = _reference_backward(grad, inputs, approximate=approximate)
        return wide.contiguous()
    slopes = _tables(inputs.dtype, approximate)[1]
    return kernel.run(pages.advised(_empty(grad)), slopes, inputs.contiguous(), grad.contiguous())


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.approximate = inputs[1]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
    if grad is None:
        return None, None
    if not is_last_gradient(grad):
        return _reference_backward(grad, *ctx.saved_tensors, approximate=ctx.approximate), None
    return torch.ops.mezzo.gelu_backward.default(grad, *ctx.saved_tensors, ctx.approximate), None


define("gelu(Tensor inputs, str approximate) -> Tensor", _forward, _empty, (_save, _differentiate))
define("gelu_backward(Tensor grad, Tensor inputs, str approximate) -> Tensor", _backward, _empty)
