"""Giving values to a model on the meta device, with no rank ever holding more than a block of it."""

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mezzo._torch.modules import buffer_table, parameter_table
from mezzo._torch.tensors import version
from mezzo.distributed.world import World
from mezzo.engine.filling import become
from mezzo.engine.names import plain_name
from mezzo.errors import UsageError, log


class Stored(NamedTuple):
    """A tensor in a file, not yet read."""

    read: Callable[[], Tensor]
    """The result may be mapped from the file, and keeps every page that was read of it resident."""
    shape: list[int] | None = None
    """None if only reading can tell."""

    def equals(self, other: "Stored") -> bool:
        if other is self:
            return True
        first = self.read()
        second = other.read()
        return first.dtype is second.dtype and torch.equal(first, second)


class Source(NamedTuple):
    """What `weights=` names, under the keys of one model's state dict."""

    path: Path
    tensors: Mapping[str, Stored]
    fresh: Collection[Tensor] = ()
    """The model's tensors that the file is not expected to hold, such as a new adapter's."""


def match(model: nn.Module, source: Source, rows: Mapping[Tensor, slice]) -> dict[Tensor, Callable[[], Tensor]]:
    """For each of the model's tensors that the source holds, a call that reads it, or its `rows` if it has any."""
    stored = source.tensors
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(tensor, []).append(plain_name(name))
    found: dict[Tensor, Callable[[], Tensor]] = {}
    for tensor, aliases in names.items():  # A tied weight is stored under one of its names.
        key = next((name for name in aliases if name in stored), None)
        if key is not None:
            _check_shape(source, key, stored[key].shape, tensor.shape)
            for alias in aliases:
                if alias in stored and not stored[alias].equals(stored[key]):
                    raise UsageError(
                        f"{key!r} and {alias!r} are tied in the model but differ in {source.path}. Untie them."
                    )
            found[tensor] = functools.partial(_read, source, key, tensor.shape, rows.get(tensor))
        elif tensor.is_meta:
            raise UsageError(f"{source.path} lacks {aliases[0]!r}. Its keys must be those of model.state_dict().")
    kept = [aliases[0] for tensor, aliases in names.items() if tensor not in found and tensor not in source.fresh]
    if kept:
        log.warning(
            "%s lacks %d of the model's tensors, such as %r. They keep their values.", source.path, len(kept), kept[0]
        )
    unused = sorted(stored.keys() - set(itertools.chain(*names.values())))
    if unused:
        log.warning(
            "The model has no place for %d of the tensors in %s, such as %r.", len(unused), source.path, unused[0]
        )
    return found


def _read(source: Source, key: str, shape: torch.Size, rows: slice | None) -> Tensor:
    values = source.tensors[key].read()
    _check_shape(source, key, list(values.shape), shape)
    return values if rows is None else values[rows]


def _check_shape(source: Source, key: str, stored: list[int] | None, shape: torch.Size) -> None:
    if stored not in (None, list(shape)):
        raise UsageError(
            f"{key!r} is of shape {stored} in {source.path} and {list(shape)} in the model. "
            "Build the model that the file was saved from."
        )


def initialise(
    model: nn.Module,
    batches: Sequence[Sequence[Tensor]],
    rows: Mapping[Tensor, slice],
    world: World,
    stored: Collection[Tensor],
) -> set[Tensor]:
    """Run the model's own initialisers for each of `batches` and then for the rest, on what is not real or `stored`."""
    places = [
        (module, table, name, tensor)
        for module in model.modules()
        for table in (parameter_table(module), buffer_table(module))
        for name, tensor in table.items()
        if tensor is not None
    ]
    empty = dict.fromkeys(tensor for *_, tensor in places if tensor.is_meta and tensor not in stored)
    rest = [tensor for tensor in empty if tensor not in rows]
    names = {tensor: name for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())}
    # Everything outside the batch is on the meta device meanwhile, where an initialiser changes nothing.
    shadows = {tensor: _like(tensor, "meta") for *_, tensor in places} if empty else {}
    for batch in filter(None, [[tensor for tensor in batch if tensor in empty] for batch in (*batches, rest)]):
        # Whatever is still NaN afterwards was set by nobody, and nor was an integer that was never written to.
        fresh = {t: _like(shadows[t], "cpu", torch.nan if t.is_floating_point() else 0) for t in batch}
        try:
            for _, table, name, tensor in places:
                table[name] = fresh.get(tensor, shadows[tensor])
            with torch.no_grad():
                _run_initialisers(model, {module for module, _, _, tensor in places if tensor in fresh})
            values = {tensor: table[name] for _, table, name, tensor in places if tensor in fresh}
        finally:
            for _, table, name, tensor in places:
                table[name] = tensor
        for tensor, value in values.items():
            untouched = value is fresh[tensor] and not (value.is_floating_point() or version(value))
            if value is None or value.is_meta or value.isnan().any() or untouched:
                raise UsageError(
                    f"{names[tensor]} is on the meta device, and nothing initialises it. Set it in its module's "
                    "reset_parameters(), or create it with device='cpu', as accelerate.init_empty_weights() does for "
                    "every buffer."
                )
            world.broadcast([value])
            become(tensor, value.detach()[rows.get(tensor, ...)].clone())
    return set(empty)


def _run_initialisers(model: nn.Module, owners: set[nn.Module]) -> None:
    """Children before parents, as constructors go, and then any `_init_weights(module)`."""
    involved = list(_leading_to(model, owners))
    for module in involved:
        for reset in filter(None, (_method(module, name, 0) for name in ("reset_parameters", "_reset_parameters"))):
            reset()
    for module in involved:
        init_weights = _method(module, "_init_weights", 1)
        if init_weights:
            for inner in _leading_to(module, owners):
                init_weights(inner)


def _leading_to(module: nn.Module, owners: set[nn.Module]) -> Iterator[nn.Module]:
    below = [found for child in module.children() for found in _leading_to(child, owners)]
    if below or module in owners:
        yield from (*below, module)


def _method(module: nn.Module, name: str, arguments: int) -> Callable[..., object] | None:
    method: Callable[..., object] | None = getattr(module, name, None)
    try:
        return method if method and inspect.signature(method).bind(*[module] * arguments) else None
    except TypeError:
        return None


def _like(tensor: Tensor, device: str, fill: float = 0) -> Tensor:
    made = torch.full(tensor.shape, fill, dtype=tensor.dtype, device=device)
    return nn.Parameter(made, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else made
