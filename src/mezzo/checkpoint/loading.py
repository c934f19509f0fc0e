"""`load`: from a checkpoint's entries back into the live objects."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mezzo.checkpoint import folder, manifest, modules, optimizers, schedulers, tensor_files, tree
from mezzo.checkpoint.arguments import PER_RANK, Kind, checked_folder, names_in, seeing_shards, trainable_only_in
from mezzo.checkpoint.deferred import Deferred, resolve
from mezzo.checkpoint.manifest import Entry
from mezzo.checkpoint.restore import Restore, apply_all, describe, is_about_the_state, listing, refusal
from mezzo.checkpoint.tensors import map_tensors, placed_like
from mezzo.distributed.world import ALONE, World, seed_from
from mezzo.engine.shards import shard_of
from mezzo.errors import MezzoError, UsageError, log, suggest
from mezzo.policy import Policy

_SCHEMAS: dict[str, object] = {Kind.MODULE: modules.ModuleState, Kind.OPTIMIZER: optimizers.OptimizerState}


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, object],
    *,
    policy: Policy,
    models: Sequence[nn.Module],
    options: Mapping[str, object] | None,
    world: World = ALONE,
    wrappers: Mapping[str, object] | None = None,
) -> dict[str, Any]:
    """Restore all of the objects in `state` or none, and return the checkpoint's plain values.

    `wrappers` holds the objects as they were given. Earlier checkpoints have an optimiser's wrapper as an object.
    """
    with seeing_shards(state):
        with world.together():
            path = checked_folder(path)
            trainable_only = trainable_only_in(options)
            contents, reader = folder.read(path)
            entries = contents["entries"]
            as_objects = {name for name, entry in entries.items() if entry["kind"] == Kind.OBJECT}
            state = {**state, **{name: given for name, given in (wrappers or {}).items() if name in as_objects}}
            values, restores = _plan_all(path, entries, reader, state, models, trainable_only, world)
        if len({frozenset(shards) for shards in world.exchange(list(contents["shards"]))}) > 1:
            raise UsageError(f"The ranks found different checkpoints at {path}. Give all one path, and load again.")
        apply_all(restores, path, world)

    if contents["precision"] != str(policy):
        log.warning("%s was saved under %s, and is loaded under %s.", path, contents["precision"], policy)
    return values


def _plan_all(
    path: Path,
    entries: Mapping[str, Entry],
    reader: tensor_files.Reader,
    state: Mapping[str, object],
    models: Sequence[nn.Module],
    trainable_only: bool,
    world: World,
) -> tuple[dict[str, Any], dict[str, Restore]]:
    for name, target in state.items():
        _check_entry(path, entries, name, target, world)
    owned = functools.cache(lambda name: reader.view(name).clone())
    values = {
        name: _decode(path, name, entry, owned)[0] for name, entry in entries.items() if entry["kind"] == Kind.VALUE
    }
    names = names_in(state, models)
    restores = {}
    objects = [name for name in state if name not in values]
    for name in sorted(objects, key=lambda name: list(Kind).index(Kind.of(state[name]))):
        # A module copies its weights in, so it can read them straight from the mapped files.
        fetch = reader.view if entries[name]["kind"] == Kind.MODULE else owned
        defer = functools.partial(Deferred, reader, fetch=fetch) if any(map(shard_of, names)) else None
        saved, per_rank = _decode(path, name, entries[name], fetch, defer, world)
        try:
            restores[name] = _plan(state[name], _with_own(saved, per_rank, state[name], world), names, trainable_only)
        except UsageError as error:
            raise refusal(name, path, error) from None
        except Exception as error:  # A state can be well formed, and still hold anything at its leaves.
            if isinstance(error, MezzoError) or not is_about_the_state(error):
                raise
            raise refusal(name, path, describe(error)) from error
    return values, restores


def _check_entry(path: Path, entries: Mapping[str, Entry], name: str, target: object, world: World) -> None:
    if name not in entries:
        held = listing(entries, limit=50)
        raise UsageError(f"The checkpoint {path} has no {name!r}.{suggest(name, entries)} It holds {held}.")
    entry = entries[name]
    given = type(target).__name__
    # PyTorch's optimisers and schedulers accept each other's state without a word, then misbehave.
    same_class = entry["type"] == given or not isinstance(target, Optimizer | LRScheduler)
    if entry["kind"] == Kind.VALUE != Kind.of(target):
        raise refusal(name, path, "it was saved as a plain value. Leave it out, and take it from the returned dict.")
    if entry["kind"] != Kind.of(target) or not same_class:
        raise refusal(name, path, f"it was saved from {entry['type']}, not {given}. Pass what was saved.")
    adapts = isinstance(target, torch.Generator) or hasattr(target, "for_other_ranks")
    ranks = len(entry["per_rank"] or ())
    if entry["per_rank"] is not None and ranks != world.size and not (adapts and ranks):
        raise refusal(name, path, f"it holds the state of {ranks} processes, not {world.size}. Leave it out.")


def _decode(
    path: Path,
    name: str,
    entry: Entry,
    fetch: Callable[[str], Tensor],
    defer: Callable[[str], Deferred] | None = None,
    world: World | None = None,
) -> tuple[Any, list[Any]]:
    """The common state, and each rank's own. If the number of ranks is the same, only this rank's is read."""
    try:
        state = tree.decode(entry["state"], fetch, defer)
        nodes = entry["per_rank"] or []
        wanted = [world.rank] if world and len(nodes) == world.size else range(len(nodes))
        per_rank = [tree.decode(node, fetch) if rank in wanted else None for rank, node in enumerate(nodes)]
        if per_rank and entry["kind"] != Kind.GENERATOR:
            state[PER_RANK] = None
    except Exception as error:  # NumPy's and PyTorch's constructors share no narrower base.
        if isinstance(error, MezzoError) or not is_about_the_state(error):
            raise
        raise manifest.damaged(path / manifest.NAME, f"{name!r} cannot be decoded ({error!r:.200})") from None
    if not manifest.conforms(state, _SCHEMAS.get(entry["kind"], Any)):
        raise manifest.damaged(path / manifest.NAME, f"{name!r} is not laid out as a saved {entry['kind']}")
    return state, per_rank


def _with_own(saved: Any, per_rank: Sequence[Any], target: Any, world: World) -> Any:
    if isinstance(target, torch.Generator):
        states = per_rank or [resolve(saved, None)]
        if len(states) == world.size:
            return states[world.rank]
        return torch.Generator(target.device).manual_seed(seed_from(states[0], world.rank)).get_state()
    if per_rank:
        same = len(per_rank) == world.size
        saved[PER_RANK] = per_rank[world.rank] if same else target.for_other_ranks(per_rank, world.rank)
    return saved


def _plan(target: Any, saved: Any, names: Mapping[Tensor, str], trainable_only: bool) -> Restore:
    match Kind.of(target):
        case Kind.MODULE:
            return modules.plan(target, saved, trainable_only)
        case Kind.OPTIMIZER:
            return optimizers.plan(target, saved, names)
        case Kind.GENERATOR:
            earlier = target.get_state()
            restore = target.set_state
        case _:
            earlier = map_tensors(target.state_dict(), torch.clone)
            restore = target.load_state_dict
    saved = resolve(saved, earlier)
    return schedulers.guarded(Restore(lambda: restore(placed_like(saved, earlier)), lambda: restore(earlier)), target)
