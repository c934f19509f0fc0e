"""TF32 products on a device with no unit for them: round the operands to 10 fraction bits, multiply in fp32."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.compiler import constant_when_compiled, layout_of
from mezzo.kernels.operands import map_arguments, map_tensors

_DROPPED_BITS = 13


def round_to_tf32(tensor: Tensor) -> Tensor:
    """The nearest TF32 value, with ties away from zero as on the GPU."""
    bits = tensor.view(torch.int32) + (1 << (_DROPPED_BITS - 1))
    rounded = (bits & -(1 << _DROPPED_BITS)).view(torch.float32)
    return torch.where(tensor.isnan(), tensor, rounded)  # The carry could turn a NaN into zero.


class _Round(torch.autograd.Function):
    """Round the value or else its gradient, which is an operand of the products in backward."""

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


def product(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Compute `op`, whose floating operands are already in fp32."""
    if op in (torch.prelu, Tensor.prelu):
        return op(*args, **kwargs)
    position, keyword = _addend(op)
    addend = args[position] if position < len(args) else kwargs.get(keyword)
    args, kwargs = map_arguments(
        lambda t: _Round.apply(t, False) if t is not addend and _is_dense_fp32(t) else t, args, kwargs
    )
    result = op(*args, **kwargs)
    return map_tensors(lambda t: _Round.apply(t, True) if t.requires_grad and _is_dense_fp32(t) else t, result)


@constant_when_compiled
def _addend(op: Callable[..., Any]) -> tuple[int, str]:
    """The position and keyword of the operand that is only added, which a GPU leaves in fp32."""
    name = op.__name__
    if name.startswith(("add", "badd")):
        return 0, "input"
    if name == "scaled_dot_product_attention":
        return 3, "attn_mask"
    return (2, "bias") if name == "linear" or "conv" in name else (sys.maxsize, "")


def _is_dense_fp32(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and layout_of(tensor) is torch.strided
