"""A sharded parameter's shard: the rows that this rank holds, as an ordinary parameter.

The model shows FSDP's `DTensor`. Steps, averages and checkpoints work on the shard, which shares its memory, so they
are the code that one process runs.
"""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from mezzo._torch.tensors import dtensor_like, is_dtensor, local_part
from mezzo.engine.records import peek, peek_all


@dataclasses.dataclass(eq=False)
class Shard:
    local: Tensor
    whole: Tensor
    rows: slice
    reached: bool = False
    """Whether this rank has sent a real gradient for it, and not zeros, since anyone last asked."""
    is_muted: bool = False
    """This rank's batch has no weight. It then sends zeros, since a mean over no items is NaN."""
    gathered: Tensor | None = None
    """The whole weight that forward reads. It has memory only while FSDP holds it gathered."""

    def cut(self, value: Tensor) -> Tensor:
        """This rank's rows of a tensor that has the parameter's whole shape."""
        return held(value) if is_spread(value) else value[self.rows]

    def spread(self, rows: Tensor) -> Tensor:
        return dtensor_like(self.whole, rows)


def has_unknown_peers() -> bool:
    """For an engine of one rank: whether the user's own code may share its gradients or weights with others."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def shard_of(parameter: Tensor) -> Shard | None:
    return peek(parameter).shard


def shards_of(parameters: Iterable[Tensor]) -> list[Shard]:
    return [record.shard for record in peek_all(parameters) if record.shard is not None]


def local(parameter: Tensor) -> Tensor:
    """The parameter that steps work on: its shard if it is sharded, and otherwise itself."""
    shard = shard_of(parameter)
    return parameter if shard is None else shard.local


def spread_like(parameter: Tensor, rows: Tensor) -> Tensor:
    shard = shard_of(parameter)
    return rows if shard is None else shard.spread(rows)


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    shard = shard_of(parameter)
    return (parameter if shard is None else shard.whole).shape


def rows_of(shape: Sequence[int], rank: int, ranks: int) -> slice:
    """FSDP's cut of the first axis, which is that of `torch.chunk`. The last ranks may get few rows or none."""
    each = math.ceil(shape[0] / ranks)
    return slice(min(rank * each, shape[0]), min((rank + 1) * each, shape[0]))


def own_rows(spread: Any) -> slice:
    return rows_of(spread.shape, spread.device_mesh.get_local_rank(), spread.device_mesh.size())


def is_spread(tensor: Any) -> bool:
    """Whether this is a `DTensor` that is cut by rows."""
    return is_dtensor(tensor) and [place.is_shard(0) for place in tensor.placements] == [True]


def held(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor."""
    return local_part(tensor) if is_spread(tensor) else tensor
