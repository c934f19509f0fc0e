"""Which rank writes and reads which box of a tensor. Distributed Checkpoint plans both, and mezzo moves the bytes.

Its own reader and writer are not used: the one unpickles, and the other is not atomic.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo.checkpoint.manifest import StoredTensor
from mezzo.distributed.world import World
from mezzo.engine.shards import held

Box = tuple[slice, ...]


class Part(NamedTuple):
    """A box to write, with its corner at `offset` in a tensor of `shape`."""

    values: Tensor
    offset: list[int]
    shape: list[int]


def own_parts(tensors: Mapping[str, Tensor], world: World) -> dict[str, Part]:
    """What this rank writes: its rows of sharded tensors, and the tensors that no lower rank has."""
    if world.size == 1:
        return {name: Part(held(tensor), [0] * tensor.ndim, list(tensor.shape)) for name, tensor in tensors.items()}
    from torch.distributed.checkpoint.default_planner import DefaultSavePlanner  # Half a second to import.

    planner = DefaultSavePlanner(
        flatten_state_dict=False, flatten_sharded_tensors=False, dedup_save_to_lowest_rank=True
    )
    planner.set_up_planner(dict(tensors), is_coordinator=world.rank == 0)
    plans, _ = planner.create_global_plan(world.exchange(planner.create_local_plan()))
    parts = {}
    for item in planner.finish_plan(plans[world.rank]).items:
        assert item.tensor_data is not None
        name = item.index.fqn
        parts[name] = Part(held(tensors[name]), list(item.tensor_data.chunk.offsets), list(item.tensor_data.size))
    return parts


def overlaps(stored: StoredTensor, rows: slice) -> Iterator[tuple[int, Box, Box]]:
    """For each chunk that holds some of `rows`: its number, the box in it, and the box in the rows."""
    from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorProperties, TensorStorageMetadata
    from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

    def chunk(offset: Sequence[int], shape: Sequence[int]) -> ChunkStorageMetadata:
        return ChunkStorageMetadata(torch.Size(offset), torch.Size(shape))

    rest = stored["shape"][1:]
    saved = [chunk(each["offset"], each["shape"]) for each in stored["chunks"]]
    described = TensorStorageMetadata(TensorProperties(), torch.Size(stored["shape"]), saved)
    wanted = chunk([rows.start, *(0 for _ in rest)], [rows.stop - rows.start, *rest])
    for item in create_read_items_for_chunk_list("", described, [wanted]):
        assert item.storage_index.index is not None
        yield item.storage_index.index, box(item.storage_offsets, item.lengths), box(item.dest_offsets, item.lengths)


def box(offset: Sequence[int], shape: Sequence[int]) -> Box:
    return tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))
