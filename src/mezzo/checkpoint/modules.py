"""A module's state under its original keys, whether or not any part of it is compiled: saved, loaded or exported."""

from collections.abc import Hashable, Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from mezzo._torch import state_dicts, tagging
from mezzo._torch.modules import uncompiled
from mezzo._torch.tensors import dtensor_like
from mezzo.checkpoint.deferred import resolve
from mezzo.checkpoint.restore import Restore, check_same_names
from mezzo.checkpoint.tensors import check_range, cpu_copy, dtype_name, identity, is_dense, map_tensors, plain
from mezzo.engine.frozen.state_dicts import packed_in
from mezzo.engine.names import plain_name
from mezzo.engine.optim import weights
from mezzo.engine.shards import held, is_spread, local, spread_like
from mezzo.errors import UsageError

_DEFAULT_METADATA = {"version": 1}


class ModuleState(TypedDict):
    values: dict[str, Any]
    # Each submodule's version, which its loading code may consult, where it is not the default.
    metadata: dict[str, dict[str, Any]]
    left_out: list[str]


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside a `torch.compile` wrapper, whose own `state_dict` override the wrapper would skip."""
    inner = uncompiled(module)
    return module if inner is module else unwrap(inner)


def _parameters_by_key(module: nn.Module, values: Mapping[str, object]) -> dict[str, nn.Parameter]:
    """The parameter behind each original key that has one. Hooks may rename keys, so addresses count too."""
    named = {plain_name(name): param for name, param in module.named_parameters(remove_duplicate=False)}
    placed = {(param.device, param.data_ptr()): param for param in named.values() if is_dense(param)}
    found = {}
    for key, value in values.items():
        address = (value.device, value.data_ptr()) if isinstance(value, Tensor) and is_dense(value) else None
        if address in placed:
            found[key] = placed[address]
        elif key in named:
            found[key] = named[key]
    return found


def _frozen(module: nn.Module, values: Mapping[str, object]) -> list[str]:
    return [key for key, param in _parameters_by_key(module, values).items() if not param.requires_grad]


@tagging.as_stored
def capture(module: nn.Module, trainable_only: bool) -> ModuleState:
    state = unwrap(module).state_dict()
    values = {plain_name(key): value for key, value in state.items()}
    metadata = {plain_name(key): value for key, value in state_dicts.metadata_of(state).items()}
    left_out = _frozen(module, values) if trainable_only else []
    for key in left_out:
        del values[key]
    parameters = _parameters_by_key(module, values)
    joined = {
        param: spread_like(param, weights.best(local(param)))
        for param in set(parameters.values())
        if weights.remainder_of(local(param)) is not None
    }
    values.update({key: joined[param] for key, param in parameters.items() if param in joined})
    metadata = {key: value for key, value in metadata.items() if value != _DEFAULT_METADATA}
    return ModuleState(values=values, metadata=metadata, left_out=left_out)


@tagging.as_stored
def plan(module: nn.Module, saved: ModuleState, trainable_only: bool) -> Restore:
    module = unwrap(module)
    current = capture(module, trainable_only=False)
    skipped = {*saved["left_out"], *(_frozen(module, current["values"]) if trainable_only else ())}
    live = {key: value for key, value in current["values"].items() if key not in skipped}
    values = resolve({key: value for key, value in saved["values"].items() if key not in skipped}, live)
    check_same_names(values, live, "the model")

    tied: dict[Hashable, str] = {}
    for key, target in live.items():
        if isinstance(target, Tensor) and not state_dicts.is_extra_state(key):
            _check_tensor(module, key, values[key], target)
            _check_tie(tied.setdefault(identity(target), key), key, values)
        else:  # The module may keep this value, so it must not be a view into a shard.
            values[key] = map_tensors(values[key], cpu_copy)
    for key, target in live.items():
        if isinstance(target, Tensor) and packed_in(target) is None:  # Loading hooks expect plain values.
            values[key] = plain(values[key], target.dtype)

    earlier = map_tensors(live, cpu_copy)
    lazy = [(value, type(value), value.data) for value in live.values() if is_lazy(value)]

    def undo() -> None:
        for tensor, kind, data in lazy:
            tensor.data = data
            tensor.__class__ = kind
        _load(module, earlier, current["metadata"])

    return Restore(lambda: _load(module, values, saved["metadata"]), undo)


@tagging.as_stored
def _load(module: nn.Module, values: Mapping[str, object], metadata: Mapping[str, object]) -> None:
    """Load `values` under the module's present keys. Any other key is given the value that it has."""
    live = module.state_dict()
    state = {key: values.get(plain_name(key), value) for key, value in live.items()}
    versions = {key: metadata.get(plain_name(key), dict(_DEFAULT_METADATA)) for key in state_dicts.metadata_of(live)}
    module.load_state_dict(state_dicts.with_metadata(state, versions))


def _check_tensor(module: nn.Module, key: str, saved: object, live: Tensor) -> None:
    def mismatch(there: object, here: object) -> UsageError:
        return UsageError(
            f"{key!r} is {there} in the checkpoint and {here} in the model. Build the model as it was when saved."
        )

    if not isinstance(saved, Tensor):
        raise mismatch(f"a {type(saved).__name__}", "a tensor")
    if live.is_meta:
        raise UsageError(
            f"{key!r} is on the meta device, which holds no values. Fill the model with "
            "rt.prepare(model, weights=path), or call model.to_empty() first."
        )
    if is_lazy(saved):
        if not is_lazy(live):
            raise mismatch("uninitialised", "initialised")
        return
    if not is_lazy(live) and saved.shape != live.shape and not _may_resize(module, key):
        raise mismatch(f"of shape {tuple(saved.shape)}", tuple(live.shape))
    if saved.layout != live.layout:
        raise mismatch(saved.layout, live.layout)
    dtypes = (saved.dtype, live.dtype)
    if all(dtype.is_floating_point for dtype in dtypes) or all(dtype.is_complex for dtype in dtypes):
        check_range(key, saved, live.dtype)
    elif saved.dtype != live.dtype:
        raise mismatch(*map(dtype_name, dtypes))


def _may_resize(module: nn.Module, key: str) -> bool:
    """Whether `key` is a buffer that has loading code of its own, as in a quantisation observer."""
    path, _, name = key.rpartition(".")
    owner = {plain_name(path): owner for path, owner in module.named_modules()}.get(path)
    return owner is not None and state_dicts.has_custom_loaded_buffer(owner, name)


def _check_tie(first: str, key: str, values: Mapping[str, Tensor]) -> None:
    """Two values loaded into one tensor would leave only the last."""
    one = held(values[first])
    other = held(values[key])
    if identity(one) == identity(other):
        return
    one = plain(one, torch.float32)
    other = plain(other, torch.float32)
    if not (is_dense(one) and is_dense(other)):
        return
    if not torch.allclose(one, other.to(one.dtype), rtol=0, atol=0, equal_nan=True):
        raise UsageError(f"{first!r} and {key!r} are tied in the model but differ in the checkpoint. Untie them.")


@tagging.as_stored
def full_state_dict(
    model: nn.Module, dtype: torch.dtype | None = None, trainable_only: bool = False
) -> dict[str, Tensor]:
    """Copy the model's state to the CPU, under its original keys and with its ties.

    `dtype` casts floating parameters, never buffers. `trainable_only` leaves frozen parameters out.
    """
    if not isinstance(model, nn.Module):
        raise UsageError(f"full_state_dict takes a torch.nn.Module, not a {type(model).__name__}.")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(f"dtype must be a floating torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    values = capture(model, trainable_only)["values"]
    for key, value in values.items():
        if isinstance(value, Tensor) and (is_lazy(value) or value.is_meta):
            raise UsageError(f"{key!r} has no values yet. Run the model once, or load its weights, first.")

    if any(map(is_spread, values.values())):
        values = _gathered(model, values)

    casts: dict[Hashable, torch.dtype] = {}
    if dtype is not None:
        for key in _parameters_by_key(model, values):
            if values[key].is_floating_point():
                check_range(key, values[key], dtype)
                casts[identity(values[key])] = dtype

    def export(tensor: Tensor) -> Tensor:
        wanted = casts.get(identity(tensor), tensor.dtype)
        copied = plain(tensor, wanted).to("cpu", wanted, copy=packed_in(tensor) is None)
        return copied.contiguous() if is_dense(copied) else copied  # As safetensors requires.

    exported: dict[str, Tensor] = map_tensors(values, export)
    return exported


def _gathered(model: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    """Make each sharded weight whole, one at a time, so that the device never holds them all."""
    wholes: dict[Tensor, Tensor] = {}
    parameters = _parameters_by_key(model, values)
    # Ties go by parameter, since a rank with no rows has no address to go by.
    for key, parameter in parameters.items():
        value = values[key]
        if is_spread(value) and parameter not in wholes:
            on_device: Any = dtensor_like(value, held(value).to(value.device_mesh.device_type))
            wholes[parameter] = on_device.full_tensor().cpu()
    return values | {key: wholes[parameter] for key, parameter in parameters.items() if parameter in wholes}
