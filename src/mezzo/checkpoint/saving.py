"""`save`: from keywords to a checkpoint's entries."""

import copy
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from mezzo.checkpoint import folder, modules, optimizers, resharding, tree
from mezzo.checkpoint.arguments import PER_RANK, Kind, checked_folder, names_in, seeing_shards, trainable_only_in
from mezzo.checkpoint.manifest import Entry
from mezzo.checkpoint.restore import listing
from mezzo.distributed.world import ALONE, World
from mezzo.errors import UsageError
from mezzo.policy import Policy


def save(
    path: str | os.PathLike[str],
    state: Mapping[str, object],
    *,
    policy: Policy,
    models: Sequence[nn.Module],
    options: Mapping[str, object] | None,
    world: World = ALONE,
) -> None:
    """Replace the checkpoint in the folder `path` with `state`. `models` name the optimisers' parameters."""
    common = tree.Encoder()
    own = tree.Encoder()  # Apart, so that no rank's own tensor passes for a common one.
    with world.together(), seeing_shards(state):
        path = checked_folder(path)
        trainable_only = trainable_only_in(options)
        if not state:
            raise UsageError("There is nothing to save. Pass keywords, as in save(path, model=model).")
        names = names_in(state, models)
        entries = {
            name: _entry(name, value, common, own, names, trainable_only, world) for name, value in state.items()
        }
    _join_ranks(entries, world)
    folder.write(path, str(policy), entries, resharding.own_parts(common.tensors | own.tensors, world), world)


def _entry(
    name: str,
    value: Any,
    encoder: tree.Encoder,
    own: tree.Encoder,
    names: Mapping[Tensor, str],
    trainable_only: bool,
    world: World,
) -> Entry:
    kind = Kind.of(value)
    per_rank = None
    state: Any = value
    match kind:
        case Kind.MODULE:
            state = modules.capture(value, trainable_only)
            value = modules.unwrap(value)
        case Kind.OPTIMIZER:
            state = optimizers.capture(value, names)
        case Kind.GENERATOR:
            state = value.get_state()
            per_rank = [own.encode(state, (name, PER_RANK, world.rank))] if world.size > 1 else None
        case Kind.OBJECT:
            state = value.state_dict()
            if isinstance(state, dict) and PER_RANK in state:
                per_rank = [own.encode(state[PER_RANK], (name, PER_RANK, world.rank))]
                state = copy.copy(state)
                state[PER_RANK] = None
    return Entry(kind=kind, type=type(value).__name__, state=encoder.encode(state, (name,)), per_rank=per_rank)


def _join_ranks(entries: dict[str, Entry], world: World) -> None:
    every = world.exchange({name: entry["per_rank"] for name, entry in entries.items()})
    for rank, own in enumerate(every):
        if {name: not part for name, part in own.items()} != {name: not part for name, part in every[0].items()}:
            raise UsageError(f"Rank {rank} saves {listing(own)}, but rank 0 {listing(every[0])}. Save the same on all.")
    for name, entry in entries.items():
        entry["per_rank"] = entry["per_rank"] and [part for own in every for part in own[name] or ()]
