"""Reading rows of a 16-bit table, with a gradient that adds up in fp32. The op itself defines the result.

The CPU's own backward adds each read's gradient to its row in 16 bits, so a frequent row's sum stops growing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.kernels.operands import HALF, tensors_in


def look_up(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    position = 1 if op is F.embedding else 0
    table = args[position] if len(args) > position else None
    if not (isinstance(table, nn.Parameter) and sums_in_16_bits(table) and len(tensors_in(args, kwargs)) > 1):
        return op(*args, **kwargs)
    if op is not F.embedding:
        return op(table.float(), *args[1:], **kwargs).to(table.dtype)

    tokens = args[0]
    if _reads_distinct_rows(tokens, kwargs):
        rows, places = tokens.unique(return_inverse=True)
        return op(places, op(rows, *args[1:], **kwargs).float()).to(table.dtype)
    if kwargs.get("max_norm") is not None or kwargs.get("sparse"):
        return op(*args, **kwargs)  # The one writes to the table, and the other must not densify its gradient.
    return op(tokens, table.float(), *args[2:], **kwargs).to(table.dtype)


def sums_in_16_bits(table: Tensor) -> bool:
    return table.dtype in HALF and table.is_cpu and table.requires_grad and torch.is_grad_enabled()


def _reads_distinct_rows(tokens: Tensor, options: dict[str, Any]) -> bool:
    """Widening only the rows that are read spares a copy of the vocabulary, but needs the tokens' values."""
    traced = torch.compiler.is_compiling() or type(tokens) is not Tensor or torch._C._are_functorch_transforms_active()
    return not (traced or tokens.is_nested or options.get("scale_grad_by_freq"))
