"""Random draws and ranges that take their dtype from a 16-bit activation, as in `torch.rand_like(hidden)`.

A uniform draw in bf16 has 256 values, so a rare event comes at the wrong rate. Positions in bf16 collide from 257 on.
"""

import torch
from torch import Tensor, nn

from mezzo._torch.dispatcher import name_of
from mezzo._torch.tensors import is_aliased
from mezzo.kernels.cpu.eligibility import is_eager
from mezzo.kernels.operands import HALF, Args, Kwargs, Op


def make(op: Op, args: Args, kwargs: Kwargs, in_model: bool) -> Tensor:
    """A new tensor. Outside a model, a dtype that the code names is its own choice."""
    named = kwargs.get("dtype")
    source = args[0] if name_of(op).endswith("_like") else None
    if (named or getattr(source, "dtype", None)) not in HALF or (named and not in_model):
        return op(*args, **kwargs)  # type: ignore[no-any-return]
    wide: Tensor = op(*args, **{**kwargs, "dtype": torch.float32})
    if in_model or not isinstance(source, nn.Parameter):
        return wide
    # It may be meant for that weight's `.data` or `.grad`.
    return _rounded(wide, source.dtype, (0.0, 1.0) if name_of(op) == "rand_like" else None)


def fill(op: Op, args: Args, kwargs: Kwargs, in_model: bool) -> Tensor:
    """A draw in place. In a model, a tensor that shares its memory with no other becomes fp32."""
    target, *others = args
    if target.dtype not in HALF:
        return op(*args, **kwargs)  # type: ignore[no-any-return]
    wide = op(torch.empty_like(target, dtype=torch.float32), *others, **kwargs)
    if in_model and type(target) is Tensor and not target.requires_grad and is_eager() and not is_aliased(target):
        target.data = wide
        return target
    bounds = (*others, *(0.0, 1.0)[len(others) :]) if name_of(op) == "uniform_" else None
    rounded = _rounded(wide, target.dtype, bounds)
    if name_of(op) == "exponential_" and target.dtype is torch.float16:
        rounded.clamp_(min=2.0**-24)  # The logarithm of zero would make Gumbel noise infinite.
    return target.copy_(rounded)  # type: ignore[no-any-return]


def _rounded(wide: Tensor, dtype: torch.dtype, bounds: tuple[float, ...] | None) -> Tensor:
    """A uniform draw stays below its upper bound."""
    narrow = wide.to(dtype)
    if bounds is None:
        return narrow
    low, high = (narrow.new_full((), bound) for bound in bounds)
    return narrow.clamp_(max=torch.nextafter(high, low))
