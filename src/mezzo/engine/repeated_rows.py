"""Indexing that reads or adds to each row of a 16-bit tensor many times, as a graph network does.

PyTorch's kernels add one term at a time in the tensor's dtype, so a row's sum, or its gradient, stops growing.
"""

import math

import torch
from torch import Tensor

from mezzo._torch.compiler import surely
from mezzo._torch.dispatcher import name_of
from mezzo.kernels.operands import HALF, Args, Op

# A mixture of experts reads each token up to this often, which loses little and would pay for the fp32 copy.
_FEW_TIMES = 8


def are_read_often(op: Op, args: Args) -> bool:
    """For `embedding`, `index`, `index_select` or `gather` on an activation that will get a gradient."""
    table = args[0]
    if table.dtype not in HALF or not table.ndim or table.is_nested or not torch.is_grad_enabled():
        return False
    if name_of(op) == "embedding":
        return surely(args[1].numel() > _FEW_TIMES * table.shape[0])
    if name_of(op) != "index":
        return _names_rows_often(op, table, args[1], args[2])
    pairs = [(index, size) for index, size in zip(args[1], table.shape, strict=False) if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index, _ in pairs):
        return False
    rows = math.prod(size for _, size in pairs)
    return any(surely(index.numel() > _FEW_TIMES * rows) for index, _ in pairs)


def are_added_to_often(op: Op, args: Args) -> bool:
    """For `index_add` or `scatter_add`, in place or not."""
    target, axis, index = args[:3]
    return target.dtype in HALF and target.ndim > 0 and _names_rows_often(op, target, axis, index)


def _names_rows_often(op: Op, tensor: Tensor, axis: int, index: Tensor) -> bool:
    is_aligned = index.ndim == tensor.ndim and not name_of(op).startswith("index")
    return surely((index.shape[axis] if is_aligned else index.numel()) > _FEW_TIMES * tensor.shape[axis])
