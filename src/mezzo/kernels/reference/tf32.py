"""TF32 matmuls on a device with no tensor cores for them: round the operands to 10 fraction bits, multiply in fp32."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.autograd import is_func_transforming
from mezzo._torch.dispatcher import name_of
from mezzo.kernels.operands import map_arguments, map_tensors

_DROPPED_BITS = 13


def round_to_tf32(tensor: Tensor) -> Tensor:
    """The nearest TF32 value, with ties away from zero as on the GPU."""
    bits = tensor.view(torch.int32) + (1 << (_DROPPED_BITS - 1))
    rounded = (bits & -(1 << _DROPPED_BITS)).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)  # The carry could turn a NaN into zero.


class _Round(torch.autograd.Function):
    """Round the value or else its gradient, which is an operand of the matmuls in backward."""

    @staticmethod
    def forward(tensor: Tensor, gradient: bool) -> Tensor:
        return tensor.clone() if gradient else round_to_tf32(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, bool], output: Tensor) -> None:
        ctx.gradient = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return (_Round.apply(grad, False) if ctx.gradient else grad), None

    @staticmethod
    def vmap(info: Any, dims: tuple[int, None], tensor: Tensor, gradient: bool) -> tuple[Tensor, int]:
        return _Round.apply(tensor, gradient), dims[0]


def _round_value(tensor: Tensor) -> Tensor:
    if not is_func_transforming():
        return _Round.apply(tensor, False)  # type: ignore[no-any-return]
    # An op's rule runs inside the transform, which takes no custom function there. The sum is exact.
    plain = tensor.detach()
    # By arithmetic, since torch 2.11 cannot batch a view of the bits.
    gap = torch.exp2(plain.abs().log2().floor().clamp(min=-126) - (23 - _DROPPED_BITS))
    rounded = plain.sign() * (plain.abs() / gap + 0.5).floor() * gap
    return tensor + torch.where(plain.isfinite(), rounded - plain, 0)


def _round_gradient(tensor: Tensor) -> Tensor:
    if not is_func_transforming():
        return _Round.apply(tensor, True)  # type: ignore[no-any-return]
    tensor.register_hook(lambda grad: grad if grad is None else _round_value(grad))
    return tensor


def matmul(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute `op`, whose floating operands are already in fp32."""
    if name_of(op) == "prelu":
        return op(*args, **kwargs)
    position = _addend_position(name_of(op))
    addend = args[position] if position < len(args) else None
    args, kwargs = map_arguments(
        lambda t: _round_value(t) if t is not addend and _is_dense_fp32(t) else t, args, kwargs
    )
    result = op(*args, **kwargs)
    return map_tensors(lambda t: _round_gradient(t) if t.requires_grad and _is_dense_fp32(t) else t, result)


def _addend_position(name: str) -> int:
    """Of the operand that is only added, which a GPU leaves in fp32."""
    if name.startswith(("add", "badd")):
        return 0
    if name == "scaled_dot_product_attention":
        return 3
    return 2 if name == "linear" or "conv" in name else sys.maxsize


def _is_dense_fp32(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tensor.layout is torch.strided
