"""Giving values to a model on the meta device, with no rank ever holding more than a block of it."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from mezzo._torch.modules import buffer_table, parameter_table
from mezzo._torch.tensors import version
from mezzo.distributed.world import World
from mezzo.engine.names import plain_name
from mezzo.errors import UsageError, log


class _Stored(NamedTuple):
    path: Path
    key: str
    shape: list[int]

    def read(self, rows: slice | EllipsisType, dtype: torch.dtype) -> Tensor:
        """The file is mapped anew for each tensor, since every page that was read stays resident until it is closed."""
        with safe_open(self.path, framework="pt", device="cpu") as file:
            value: Tensor = file.get_slice(self.key)[rows].to(dtype, copy=True)
        return value


def read_weights(model: nn.Module, source: str | os.PathLike[str], rows: Mapping[Tensor, slice]) -> set[Tensor]:
    """Fill the model from safetensors, reading only the `rows` of those that have any. Return what was filled."""
    stored = _open(Path(source).expanduser())
    names: dict[Tensor, list[str]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(tensor, []).append(plain_name(name))
    found = {}
    for tensor, aliases in names.items():  # A tied weight is stored under one of its names.
        key = next((name for name in aliases if name in stored), None)
        if key is not None:
            shape = stored[key].shape
            if shape != list(tensor.shape):
                raise UsageError(
                    f"{key!r} is of shape {shape} in {source} and {list(tensor.shape)} in the model. "
                    "Build the model that the file was saved from."
                )
            found[tensor] = stored[key]
        elif tensor.is_meta:
            raise UsageError(f"{source} lacks {aliases[0]!r}. Its keys must be those of model.state_dict().")
    kept = [aliases[0] for tensor, aliases in names.items() if tensor not in found]
    if kept:
        log.warning(
            "%s lacks %d of the model's tensors, such as %r. They keep their values.", source, len(kept), kept[0]
        )
    unused = sorted(stored.keys() - set(itertools.chain(*names.values())))
    if unused:
        log.warning("The model has no place for %d of the tensors in %s, such as %r.", len(unused), source, unused[0])
    for tensor, entry in found.items():
        _become(tensor, entry.read(rows.get(tensor, ...), tensor.dtype))
    return set(found)


def _open(source: Path) -> dict[str, _Stored]:
    """Each tensor in a file or a folder of them, not yet read."""
    paths = sorted(source.iterdir()) if source.is_dir() else [source]
    paths = [p for p in paths if p is source or (p.suffix.lower() == ".safetensors" and not p.name.startswith("."))]
    if not paths:
        raise UsageError(f"{source} holds no .safetensors file. Give weights= such a file, or a folder of them.")
    stored: dict[str, _Stored] = {}
    for path in paths:
        try:
            file = safe_open(path, framework="pt", device="cpu")
        except (OSError, SafetensorError) as error:
            raise UsageError(f"Cannot read {path} as safetensors: {error}. Check the path.") from None
        twice = sorted(stored.keys() & file.keys())
        if twice:
            raise UsageError(f"More than one file in {source} holds {twice[0]!r}. Give weights= the one that you want.")
        stored |= {key: _Stored(path, key, file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    return stored


def initialise(
    model: nn.Module, batches: Sequence[Sequence[Tensor]], rows: Mapping[Tensor, slice], world: World
) -> set[Tensor]:
    """Run the model's own initialisers for each of `batches` and then for the rest, on what has no values yet."""
    places = [
        (module, table, name, tensor)
        for module in model.modules()
        for table in (parameter_table(module), buffer_table(module))
        for name, tensor in table.items()
        if tensor is not None
    ]
    empty = dict.fromkeys(tensor for *_, tensor in places if tensor.is_meta)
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
                    "reset_parameters(), or create it with device='cpu'."
                )
            world.broadcast([value])
            _become(tensor, value.detach()[rows.get(tensor, ...)].clone())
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


def _become(tensor: Tensor, value: Tensor) -> None:
    """In place, since an optimiser may hold the object already. `.data =` cannot leave the meta device."""
    if tensor.is_meta:
        other = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        vars(other).update(vars(tensor))
        torch.utils.swap_tensors(tensor, other)
    else:
        tensor.data = value.to(tensor.device)
