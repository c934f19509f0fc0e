"""Reading rows of a 16-bit table, with a gradient that adds up in fp32. The op itself defines the result.

The CPU's own backward adds each read's gradient to its row in 16 bits, so a frequent row's sum stops growing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import is_plain
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, tensors_in

_OPTIONS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")


def look_up(op: Op, args: Args, kwargs: Kwargs) -> Any:
    if op is F.embedding:  # The compiler passes the options unnamed.
        args, kwargs = args[:2], {**dict(zip(_OPTIONS, args[2:], strict=False)), **kwargs}
    position = 1 if op is F.embedding else 0
    table = args[position] if len(args) > position else None
    if not (isinstance(table, nn.Parameter) and sums_in_16_bits(table) and len(tensors_in(args, kwargs)) > 1):
        return _embed(*args, **kwargs) if op is F.embedding else op(*args, **kwargs)
    if op is not F.embedding:
        return op(table.float(), *args[1:], **kwargs).to(table.dtype)

    tokens = args[0]
    if _reads_distinct_rows(tokens, kwargs):
        rows, places = tokens.unique(return_inverse=True)
        return op(places, _embed(rows, table, **kwargs).float()).to(table.dtype)
    if kwargs.get("max_norm") is not None or kwargs.get("sparse"):
        return op(*args, **kwargs)  # The one writes to the table, and the other must not densify its gradient.
    return op(tokens, table.float(), **kwargs).to(table.dtype)


def sums_in_16_bits(table: Tensor) -> bool:
    return table.dtype in HALF and table.is_cpu and table.requires_grad and torch.is_grad_enabled()


def _reads_distinct_rows(tokens: Tensor, options: dict[str, Any]) -> bool:
    """Widening only the rows that are read spares a copy of the vocabulary, but needs the tokens' values."""
    traced = torch.compiler.is_compiling() or type(tokens) is not Tensor or torch._C._are_functorch_transforms_active()
    return not (traced or tokens.is_nested or options.get("scale_grad_by_freq"))


def _embed(tokens: Tensor, table: Tensor, **options: Any) -> Tensor:
    """`F.embedding`, with the gradient of a large table on huge pages."""
    is_ordinary = options.get("max_norm") is None and not (options.get("sparse") or options.get("scale_grad_by_freq"))
    trains = pages.is_large(table) and table.requires_grad and torch.is_grad_enabled()
    if not (is_ordinary and trains and is_plain(tokens)):
        return F.embedding(tokens, table, **options)
    rows: Tensor = _Rows.apply(tokens, table, options.get("padding_idx"))
    return rows


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.padding = table.shape, padding
        return F.embedding(tokens, table, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        total = pages.empty(grad, ctx.shape).zero_()
        total.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding is not None:
            total[ctx.padding].zero_()
        return None, total, None
