"""Which elements of a large tensor are followed. The choice depends on the shape alone, so all ops agree on it."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

WHOLE = 2**17
"""Tensors of up to this many elements are followed whole."""
WHOLE_TABLE = 2**22
"""And up to this many, tables of positions and 16-bit random draws, which are few, and where rare values matter."""
_SAMPLE = 2**12
_LONGEST_ROW = 2**16


def index_for(shape: Sequence[int], device: torch.device) -> Tensor:
    """Flat positions, as a matrix of whole rows where rows are short enough, so that a softmax can be judged."""
    return _index(math.prod(shape), shape[-1], device)


@functools.lru_cache(maxsize=64)
def _index(count: int, width: int, device: torch.device) -> Tensor:
    if width > _LONGEST_ROW:
        return _spread(count, _SAMPLE, device)
    rows = _spread(count // width, max(2, _SAMPLE // width), device)
    return rows[:, None] * width + torch.arange(width, device=device)


def _spread(count: int, wanted: int, device: torch.device) -> Tensor:
    """Steps of the golden ratio cover a range evenly, and fall in step with no axis of a tensor."""
    picks = {int((number * 0.6180339887498949) % 1 * count) for number in range(1, wanted + 1)}
    return torch.tensor(sorted(picks), device=device)


def layout_of(tensor: Tensor, sampled: bool) -> tuple[Any, ...]:
    if sampled and tensor.is_contiguous():
        return sampled, tensor.storage_offset(), tensor.numel(), tensor.shape[-1]
    return sampled, tensor.storage_offset(), tensor.shape, tensor.stride()


def memory_of(tensor: Tensor) -> Tensor:
    """All the memory that a tensor is a view of, as a vector."""
    return tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)


def view_like(memory: Tensor, tensor: Tensor) -> Tensor:
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
