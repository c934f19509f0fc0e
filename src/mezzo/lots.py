"""Tensors in lots of bounded size, so that a message, a file or a widened copy never holds a whole model."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


def in_lots(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `limit`. A larger item has a lot to itself."""
    lot: list[Item] = []
    size = 0
    for item in items:
        if lot and size + size_of(item) > limit:
            yield lot
            lot, size = [], 0
        lot.append(item)
        size += size_of(item)
    if lot:
        yield lot


def as_bytes(tensor: Tensor) -> Tensor:
    """Its values in order, as a vector of bytes on the same device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Unlike flatten(), this gives a stride of 1 even to a single element cut from a larger tensor.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
