"""16-bit matmuls on a device with no instructions for them: widen to fp32, multiply, round back.

A tensor core also sums in fp32 and rounds once, so the values are the native kernel's up to the order of the
sum. Autograd sees only casts around an ordinary op, so every derivative of that op is kept, and rounds at the
same places.
"""

from typing import Any

import torch
from torch import Tensor

from mezzo._torch.compiler import is_tracing
from mezzo.kernels.operands import Args, Kwargs, Op, map_arguments, map_tensors
from mezzo.kernels.saved import call_widened


def matmul(op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    """Compute `op`, whose floating operands are already in `dtype`. Autocast must be off."""
    if is_tracing():
        args, kwargs = map_arguments(lambda t: _convert(t, torch.float32) if t.dtype is dtype else t, args, kwargs)
        return map_tensors(lambda t: _convert(t, dtype) if t.dtype is torch.float32 else t, op(*args, **kwargs))
    return call_widened(op, args, kwargs, dtype)


@torch.library.custom_op("mezzo::convert", mutates_args=())
def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that the compiler cannot see through. It would fuse two plain casts and drop the rounding."""
    return tensor.to(dtype, copy=True)


@_convert.register_fake
def _(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(tensor, dtype=dtype)


_convert.register_autograd(
    lambda ctx, grad: (_convert(grad, ctx.dtype), None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "dtype", inputs[0].dtype),
)
