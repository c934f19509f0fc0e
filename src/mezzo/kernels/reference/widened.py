"""16-bit matmuls on a device with no instructions for them: widen to fp32, multiply, round back.

A tensor core also sums in fp32 and rounds once, so the values are the native kernel's up to the order of the
sum. Autograd sees only casts around an ordinary op, so every derivative of that op is kept, and rounds at the
same places.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.autograd import is_func_transforming, may_set_saved_tensor_hooks, saving_as
from mezzo._torch.compiler import is_tracing
from mezzo._torch.tensors import base, version
from mezzo.kernels.cpu import pages
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors


def matmul(op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    """Compute `op`, whose floating operands are already in `dtype`. Autocast must be off."""
    if is_tracing():
        args, kwargs = map_arguments(lambda t: _convert(t, torch.float32) if t.dtype is dtype else t, args, kwargs)
        return map_tensors(lambda t: _convert(t, dtype) if t.dtype is torch.float32 else t, op(*args, **kwargs))

    sources: dict[int, Tensor] = {}

    def widen(narrow: Tensor) -> Tensor:
        if narrow.dtype not in HALF:
            return narrow
        wide = pages.cast(narrow, torch.float32)
        if narrow.layout is torch.strided and not narrow.is_inference():
            sources[id(wide)] = narrow
        return wide

    def pack(saved: Tensor) -> Callable[[], Tensor]:
        return _keep(saved, sources.get(id(saved if base(saved) is None else base(saved))))

    args, kwargs = map_arguments(widen, args, kwargs)
    if torch.is_grad_enabled() and may_set_saved_tensor_hooks() and not is_func_transforming():
        # Saving the 16-bit operands for backward, not their fp32 copies, keeps the memory saving.
        with saving_as(pack):
            result = op(*args, **kwargs)
        sources.clear()
    else:
        result = op(*args, **kwargs)
    return map_tensors(lambda t: pages.cast(t, dtype) if t.dtype is torch.float32 else t, result)


def _keep(saved: Tensor, narrow: Tensor | None) -> Callable[[], Tensor]:
    """Return a function that rebuilds `saved`, from `narrow` if it is a view of that tensor widened."""
    if narrow is None:
        detached = saved.detach()  # An output that held its own node would never be freed.
        return lambda: detached
    source = narrow.detach()
    saved_version = version(narrow)
    layout = saved.size(), saved.stride(), saved.storage_offset()

    def restore() -> Tensor:
        # Autograd skips its own check for tensors that went through a hook.
        if version(source) != saved_version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a {source.dtype} operand of shape {list(source.shape)}"
            )
        return pages.cast(source, torch.float32).as_strided(*layout)

    return restore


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
