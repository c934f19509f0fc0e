"""Tensors that lie in the same memory, as after `a.data = b.data`. A change of dtype or device must not part them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from mezzo._torch.tensors import local_part, storage_key
from mezzo.engine.optim import weights
from mezzo.engine.records import has_own_memory


def shares_memory(one: Tensor, other: Tensor) -> bool:
    return storage_key(local_part(one)) == storage_key(local_part(other))


def _span(tensor: Tensor) -> range:
    """From its first element in memory to its last."""
    start = int(tensor.storage_offset())
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + reach + 1 if tensor.numel() else start)


def overlap(one: Tensor, other: Tensor) -> bool:
    """Parameters that are cut from one flat buffer do not."""
    if one.dtype is not other.dtype or not shares_memory(one, other):
        return False
    first = _span(one)
    second = _span(other)
    return max(first.start, second.start) < min(first.stop, second.stop)


def overlapping(model: nn.Module) -> list[list[Tensor]]:
    """The model's floating tensors, in groups that share memory, where a parameter overlaps another of its group."""
    by_memory = defaultdict(list)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if has_own_memory(tensor) and tensor.is_floating_point():
            by_memory[storage_key(tensor), tensor.dtype].append(tensor)
    groups = [_overlapping_among(tensors) for tensors in by_memory.values() if len(tensors) > 1]
    return [group for group in groups if any(isinstance(tensor, nn.Parameter) for tensor in group)]


def _overlapping_among(tensors: Iterable[Tensor]) -> list[Tensor]:
    pairs = (pair for pair in itertools.combinations(tensors, 2) if overlap(*pair))
    return list(dict.fromkeys(itertools.chain.from_iterable(pairs)))


def converted_together(tensors: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """Copies that overlap just as the tensors do."""
    spans = [_span(tensor) for tensor in tensors]
    start = min(span.start for span in spans)
    stop = max(span.stop for span in spans)
    flat = weights.best(tensors[0].detach().as_strided((stop - start,), (1,), start)).to(device, dtype, copy=True)
    return [flat.as_strided(t.shape, t.stride(), span.start - start) for t, span in zip(tensors, spans, strict=True)]
