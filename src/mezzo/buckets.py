"""Tensors in buckets of bounded size, so that a message, a file or a widened copy never holds a whole model."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


def in_buckets(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Consecutive items whose sizes add up to at most `limit`. A larger item has a bucket to itself."""
    bucket: list[Item] = []
    size = 0
    for item in items:
        if bucket and size + size_of(item) > limit:
            yield bucket
            bucket = []
            size = 0
        bucket.append(item)
        size += size_of(item)
    if bucket:
        yield bucket


def as_bytes(tensor: Tensor) -> Tensor:
    """Its values in order, as a vector of bytes on the same device."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # Unlike flatten(), this gives a stride of 1 even to a single element cut from a larger tensor.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
