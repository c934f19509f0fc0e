"""`save` and `load`: from keywords to a checkpoint's entries, and back into the live objects."""

import copy
import enum
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from mezzo.checkpoint import folder, manifest, modules, optimizers, tree
from mezzo.checkpoint.manifest import Entry
from mezzo.checkpoint.restore import Restore, apply_all, listing, refusal
from mezzo.checkpoint.tensors import map_tensors, placed_like
from mezzo.errors import UsageError, log, suggest
from mezzo.names import parameter_names
from mezzo.policy import Policy

_OPTIONS = ("trainable_only",)
_PER_RANK = "per_rank"


class Kind(enum.StrEnum):
    """What a keyword holds, in the order of restoring: each kind may depend on those above it."""

    MODULE = "module"
    OPTIMIZER = "optimizer"
    OBJECT = "object"
    GENERATOR = "generator"
    VALUE = "value"

    @classmethod
    def of(cls, value: object) -> "Kind":
        if isinstance(value, nn.Module):
            return cls.MODULE
        # Wrappers that skip Optimizer.__init__ lay out their state in their own way.
        if isinstance(value, Optimizer) and "_optimizer_load_state_dict_pre_hooks" in vars(value):
            return cls.OPTIMIZER
        if isinstance(value, torch.Generator):
            return cls.GENERATOR
        stateful = all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
        return cls.OBJECT if stateful and not isinstance(value, type) else cls.VALUE


_SCHEMAS: dict[str, object] = {Kind.MODULE: modules.ModuleState, Kind.OPTIMIZER: optimizers.OptimizerState}


def save(
    path: str | os.PathLike[str],
    state: Mapping[str, object],
    *,
    policy: Policy,
    models: Sequence[nn.Module],
    options: Mapping[str, object] | None,
) -> None:
    """Replace the checkpoint in the folder `path` with `state`. `models` name the optimisers' parameters."""
    path, trainable_only = _folder(path), _trainable_only(options)
    if not state:
        raise UsageError("There is nothing to save. Pass keywords, as in save(path, model=model).")
    names, encoder = _parameter_names(state, models), tree.Encoder()
    entries = {name: _entry(name, value, encoder, names, trainable_only) for name, value in state.items()}
    folder.write(path, str(policy), entries, encoder.tensors)


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, object],
    *,
    policy: Policy,
    models: Sequence[nn.Module],
    options: Mapping[str, object] | None,
) -> dict[str, Any]:
    """Restore all of the objects in `state` or none, and return the checkpoint's plain values."""
    path, trainable_only = _folder(path), _trainable_only(options)
    contents, reader = folder.read(path)
    entries = contents["entries"]
    for name, target in state.items():
        _check_entry(path, entries, name, target)

    owned = functools.cache(lambda name: reader.view(name).clone())
    values = {name: _decode(path, name, entry, owned) for name, entry in entries.items() if entry["kind"] == Kind.VALUE}
    names, restores = _parameter_names(state, models), {}
    objects = [name for name in state if name not in values]
    for name in sorted(objects, key=lambda name: list(Kind).index(Kind.of(state[name]))):
        # A module copies its weights in, so it can read them straight from the mapped files.
        fetch = reader.view if entries[name]["kind"] == Kind.MODULE else owned
        saved = _decode(path, name, entries[name], fetch)
        try:
            restores[name] = _plan(state[name], saved, names, trainable_only)
        except UsageError as error:
            raise refusal(name, path, error) from None
    apply_all(restores, path)

    if contents["precision"] != str(policy):
        log.warning("%s was saved under %s, and is loaded under %s.", path, contents["precision"], policy)
    return values


def _folder(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
        raise UsageError(f"A checkpoint's path must name a folder, such as 'runs/last', not {path!r:.80}.")
    return Path(path).expanduser()


def _trainable_only(options: object) -> bool:
    if options is None:
        return False
    if not isinstance(options, Mapping):
        raise UsageError(f"options must be a dict such as {{'trainable_only': True}}, not {options!r:.80}.")
    for key, value in options.items():
        if key not in _OPTIONS:
            raise UsageError(f"Unknown option {key!r}.{suggest(str(key), _OPTIONS)} Use {listing(_OPTIONS)}.")
        if not isinstance(value, bool):
            raise UsageError(f"The option {key!r} must be True or False, not {value!r:.80}.")
    return bool(options.get("trainable_only"))


def _parameter_names(state: Mapping[str, object], models: Sequence[nn.Module]) -> dict[Tensor, str]:
    # Prepared models come first, so that names do not depend on which keywords a call has.
    return parameter_names([*models, *(item for item in state.values() if isinstance(item, nn.Module))])


def _entry(name: str, value: Any, encoder: tree.Encoder, names: Mapping[Tensor, str], trainable_only: bool) -> Entry:
    kind, per_rank = Kind.of(value), None
    state: Any = value
    match kind:
        case Kind.MODULE:
            value, state = modules.unwrap(value), modules.capture(value, trainable_only)
        case Kind.OPTIMIZER:
            state = optimizers.capture(value, names)
        case Kind.GENERATOR:
            state = value.get_state()
        case Kind.OBJECT:
            state = value.state_dict()
            if isinstance(state, dict) and _PER_RANK in state:
                per_rank = [encoder.encode(state[_PER_RANK], (name, _PER_RANK, 0))]
                state = copy.copy(state)
                state[_PER_RANK] = None
    return Entry(kind=kind, type=type(value).__name__, state=encoder.encode(state, (name,)), per_rank=per_rank)


def _check_entry(path: Path, entries: Mapping[str, Entry], name: str, target: object) -> None:
    if name not in entries:
        held = listing(entries, limit=50)
        raise UsageError(f"The checkpoint {path} has no {name!r}.{suggest(name, entries)} It holds {held}.")
    entry, given = entries[name], type(target).__name__
    # PyTorch's optimisers and schedulers accept each other's state without a word, then misbehave.
    same_class = entry["type"] == given or not isinstance(target, Optimizer | LRScheduler)
    if entry["kind"] == Kind.VALUE != Kind.of(target):
        raise refusal(name, path, "it was saved as a plain value. Leave it out, and take it from the returned dict.")
    if entry["kind"] != Kind.of(target) or not same_class:
        raise refusal(name, path, f"it was saved from {entry['type']}, not {given}. Pass what was saved.")
    if entry["per_rank"] is not None and (ranks := len(entry["per_rank"])) != 1:
        raise refusal(name, path, f"it holds the state of {ranks} processes, and this is one. Leave it out.")


def _decode(path: Path, name: str, entry: Entry, fetch: Callable[[str], Tensor]) -> Any:
    try:
        state = tree.decode(entry["state"], fetch)
        if entry["per_rank"]:
            state[_PER_RANK] = tree.decode(entry["per_rank"][0], fetch)
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError) as error:
        raise manifest.damaged(path / manifest.NAME, f"{name!r} cannot be decoded ({error!r:.200})") from None
    if not manifest.conforms(state, _SCHEMAS.get(entry["kind"], Any)):
        raise manifest.damaged(path / manifest.NAME, f"{name!r} is not laid out as a saved {entry['kind']}")
    return state


def _plan(target: Any, saved: Any, names: Mapping[Tensor, str], trainable_only: bool) -> Restore:
    match Kind.of(target):
        case Kind.MODULE:
            return modules.plan(target, saved, trainable_only)
        case Kind.OPTIMIZER:
            return optimizers.plan(target, saved, names)
        case Kind.GENERATOR:
            earlier, restore = target.get_state(), target.set_state
        case _:
            earlier, restore = map_tensors(target.state_dict(), torch.clone), target.load_state_dict
    return Restore(lambda: restore(placed_like(saved, earlier)), lambda: restore(earlier))
