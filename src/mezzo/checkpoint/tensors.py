"""Ties, copies and safe casts for the tensors in a nested state."""

import copy
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from mezzo._torch.tensors import dtensor_like
from mezzo.engine.frozen.state_dicts import PackedValues, packed_in
from mezzo.engine.shards import held, is_spread
from mezzo.errors import UsageError


def is_dense(value: object) -> bool:
    """Whether `value` is an ordinary tensor with elements at an address."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_meta or value.is_nested)
        and value.numel() > 0
    )


def identity(tensor: Tensor) -> Hashable:
    """A key that tied tensors share. `state_dict` detaches each one, so `id` cannot tell."""
    if is_spread(tensor):
        return identity(held(tensor)), tensor.shape
    weight = packed_in(tensor)
    if weight is not None:
        return identity(weight.codes), identity(weight.scales), weight.shape, weight.dtype, weight.is_transposed
    if not is_dense(tensor):
        return id(tensor)
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return (tensor.device, tensor.data_ptr(), view)


def map_tensors(state: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    """Copy a nested state with each tensor converted and detached. Tied tensors stay tied."""
    converted: dict[Hashable, Tensor] = {}
    replacements: dict[int, Any] = {}
    for tensor in _tensors_in(state):
        key = identity(tensor)
        if key not in converted:
            converted[key] = tensor if is_lazy(tensor) else convert(tensor).detach()
        replacements[id(tensor)] = converted[key]
    # deepcopy rebuilds every kind of container, and takes the tensors from its memo.
    return copy.deepcopy(state, replacements)


def _tensors_in(state: object) -> Iterator[Tensor]:
    if isinstance(state, Tensor):
        yield state
    elif isinstance(state, dict | list | tuple):
        for item in state.values() if isinstance(state, dict) else state:
            yield from _tensors_in(item)


def cpu_copy(tensor: Tensor) -> Tensor:
    weight = packed_in(tensor)
    if weight is not None:
        return PackedValues(weight.with_parts(cpu_copy))
    return dtensor_like(tensor, cpu_copy(held(tensor))) if is_spread(tensor) else tensor.to("cpu", copy=True)


def plain(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A packed weight's values in `dtype`, and any other tensor as it is."""
    weight = packed_in(tensor)
    return tensor if weight is None else PackedValues(weight).dequantize(dtype)


def placed_like(saved: Any, live: object) -> Any:
    """Move each tensor in `saved` to the device of the one at the same place in `live`, if there is one."""
    if isinstance(saved, Tensor) and isinstance(live, Tensor) and not (is_lazy(saved) or is_spread(saved)):
        return saved.to(live.device)
    if isinstance(saved, dict) and isinstance(live, dict):
        for key in saved.keys() & live.keys():
            saved[key] = placed_like(saved[key], live[key])
    elif isinstance(saved, list | tuple) and isinstance(live, list | tuple):
        return type(saved)([*map(placed_like, saved, live), *saved[len(live) :]])
    return saved


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_range(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    """Refuse a finite value that the floating or complex `dtype` cannot hold."""
    tensor = held(tensor)
    limit = torch.finfo(dtype).max
    if limit >= torch.finfo(tensor.dtype).max:
        return
    if tensor.layout != torch.strided:
        tensor = tensor.to_sparse_coo().coalesce().values()
    if tensor.numel() == 0:
        return
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.itemsize == 1:
        tensor = tensor.float()  # The 8-bit formats have no reductions.
    # Infinities were put there on purpose, as in masks, and are not the cast's doing.
    peak = tensor.abs().nan_to_num_(0.0, 0.0).max().item()
    if peak > limit:
        raise UsageError(
            f"{name!r} reaches {peak:.6g}, above the maximum of {dtype_name(dtype)}, {limit:.6g}. "
            f"Use a dtype with a wider range, such as {dtype_name(tensor.dtype)}."
        )
