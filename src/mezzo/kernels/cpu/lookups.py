"""Reading rows of a 16-bit table, with a gradient that adds up in fp32. The op itself defines the result.

The CPU's own backward adds each read's gradient to its row in 16 bits, so a frequent row's sum stops growing.
"""

from typing import Any

import torch
from torch import Tensor

from mezzo._torch.autograd import is_func_transforming
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import is_plain
from mezzo.kernels.operands import HALF, Args, Kwargs, Op

_embedding = torch.ops.aten.embedding.default


def look_up(op: Op, args: Args, kwargs: Kwargs) -> Any:
    """`op` is `embedding`, `index`, `index_select` or `gather`, all of which take the table first."""
    table, *others = args
    if op is _embedding:
        return _embed(*args)
    if not (table.is_leaf and sums_in_16_bits(table)):
        return op(*args, **kwargs)
    return op(table.float(), *others, **kwargs).to(table.dtype)


def sums_in_16_bits(table: Tensor) -> bool:
    return table.dtype in HALF and table.is_cpu and table.requires_grad and torch.is_grad_enabled()


def _embed(table: Tensor, tokens: Tensor, padding: int = -1, by_frequency: bool = False, sparse: bool = False) -> Any:
    if not (table.is_leaf and sums_in_16_bits(table)):
        return _read_rows(table, tokens, padding, by_frequency, sparse)
    # Widening only the rows that are read spares a copy of the vocabulary, but needs the tokens' values.
    if type(tokens) is Tensor and not (is_func_transforming() or tokens.is_nested or by_frequency):
        rows, places = tokens.unique(return_inverse=True)
        return _embedding(_read_rows(table, rows, padding, False, sparse).float(), places).to(table.dtype)
    if sparse:  # Widening would make its gradient dense.
        return _embedding(table, tokens, padding, by_frequency, sparse)
    return _embedding(table.float(), tokens, padding, by_frequency).to(table.dtype)


def _read_rows(table: Tensor, tokens: Tensor, padding: int, by_frequency: bool, sparse: bool) -> Any:
    """`embedding`, with the gradient of a large table on huge pages."""
    trains = table.requires_grad and torch.is_grad_enabled()
    if trains and not (by_frequency or sparse) and pages.is_large(table) and is_plain(tokens):
        return _Rows.apply(tokens, table, padding)
    return _embedding(table, tokens, padding, by_frequency, sparse)


class _Rows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, table: Tensor, padding: int) -> Any:
        ctx.save_for_backward(tokens)
        ctx.set_materialize_grads(False)
        ctx.shape = table.shape
        ctx.padding = padding
        return _embedding(table, tokens, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, Tensor | None, None]:
        if grad is None:
            return None, None, None
        total = pages.empty(grad, ctx.shape).zero_()
        total.index_add_(0, ctx.saved_tensors[0].flatten(), grad.reshape(-1, ctx.shape[1]))
        if ctx.padding >= 0:
            total[ctx.padding].zero_()
        return None, total, None
