"""Having backward keep 16-bit tensors where an op ran on their fp32 copies."""

import functools
from typing import Any

import torch
from torch import Tensor

from mezzo._torch import autograd
from mezzo._torch.compiler import is_tracing
from mezzo._torch.tensors import base, inner_tensors
from mezzo.kernels.cpu import pages
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors


def call_widened(
    op: Op, args: Args, kwargs: Kwargs, rounded_to: torch.dtype | None = None, is_norm: bool = False
) -> Any:
    """`op` on fp32 copies of its 16-bit operands, with its results rounded if asked. Backward widens them again.

    A norm's input is kept in 16 bits even if it arrives in fp32.
    """
    stream = args[0] if is_norm and args[0].dtype is torch.float32 and args[0].grad_fn is not None else None
    pairs: list[tuple[Tensor, Tensor]] = []

    def widen(narrow: Tensor) -> Tensor:
        if narrow.dtype not in HALF:
            return narrow
        pairs.append((pages.cast(narrow, torch.float32), narrow))
        return pairs[-1][0]

    def round_result(wide: Tensor) -> Tensor:
        if wide.dtype is not torch.float32 or rounded_to is None:
            return wide
        pairs.append((wide, pages.cast(wide, rounded_to)))
        return pairs[-1][1]

    args, kwargs = map_arguments(widen, args, kwargs)
    if not (pairs and autograd.may_replace_saved_tensors()) or is_tracing():
        return map_tensors(round_result, op(*args, **kwargs))
    operands = len(pairs)
    result, slots = autograd.call_with_empty_slots(op, args, kwargs)
    result = map_tensors(round_result, result)
    for slot, saved in slots:
        slot.append(_keep_centred(saved) if saved is stream else _keep_narrow(saved, pairs, operands))
    return result


def _keep_narrow(saved: Tensor, pairs: list[tuple[Tensor, Tensor]], operands: int) -> autograd.Kept:
    """In 16 bits, if it is a view or a copy of the fp32 half of a pair. The first pairs are the op's operands."""
    if saved.dtype is not torch.float32 or saved.layout is not torch.strided or saved.is_nested:
        return autograd.keep(saved)
    # A packed weight is small already, and its strides describe no memory.
    if type(saved) is not Tensor and inner_tensors(saved) is not None:
        return autograd.keep(saved)
    for place, (wide, narrow) in enumerate(pairs):
        if (saved is wide or base(saved) is wide) and base(wide) is None and not narrow.is_inference():
            layout = saved.size(), saved.stride(), saved.storage_offset()
            return autograd.keep(narrow, functools.partial(_view_widened, wide.stride(), layout), place < operands)
    origin = autograd.skip_nodes(saved.grad_fn, autograd.LAYOUT_NODES)
    for wide, narrow in pairs[:operands]:
        if origin is not None and origin is wide.grad_fn:
            return autograd.keep(saved.to(narrow.dtype), Tensor.float, is_operand=True)
    return autograd.keep(saved)


def _keep_centred(saved: Tensor) -> autograd.Kept:
    """A norm subtracts the mean, so an offset must not use up the bits."""
    if saved.is_nested:
        return autograd.keep(saved)
    mean = saved.detach().mean(-1, keepdim=True)
    return autograd.keep((saved - mean).bfloat16(), mean.add, is_operand=True)


def _view_widened(strides: tuple[int, ...], layout: tuple[Any, ...], narrow: Tensor) -> Tensor:
    # A hook may give it back with other strides.
    wide = torch.empty_strided(narrow.shape, strides, dtype=torch.float32, device=narrow.device)
    return pages.advised(wide).copy_(narrow).as_strided(*layout)
