"""Widening what a model returns, so that the losses and draws that follow start from fp32."""

import collections
import copy
import dataclasses
import logging
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from mezzo._torch.compiler import constant_when_compiled, leave_uncompiled
from mezzo.engine import output_gradients
from mezzo.engine.rules import mark_with_engine
from mezzo.kernels.operands import HALF

_NO_OUTPUTS = (
    *(type(None), int, float, str, nn.Parameter),
    *(type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, nn.Module, torch.optim.Optimizer),
)
_MOST_NESTED = 64


@leave_uncompiled
def widen_outputs(value: Any) -> Any:
    """Widen every tensor that `value` holds, but for those of caches."""
    return _widened(value, {}, 0)


def _widened(value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    if isinstance(value, _NO_OUTPUTS):
        return value
    if isinstance(value, Tensor) and value.dtype not in HALF:
        return value if is_dynamo_compiling() else mark_with_engine(value)
    if is_dynamo_compiling():  # It cannot tell what it has seen, so it leaves a cycle after fewer turns.
        return value.float() if isinstance(value, Tensor) else _with_wide_members(value, seen, depth + 8)
    if id(value) not in seen:
        seen[id(value)] = value, value  # It may hold itself. Holding it keeps its id from being used again.
        is_tensor = isinstance(value, Tensor)
        wide = output_gradients.widen(value) if is_tensor else _with_wide_members(value, seen, depth + 1)
        seen[id(value)] = value, wide
    return seen[id(value)][1]


def _with_wide_members(value: Any, seen: dict[int, tuple[Any, Any]], depth: int) -> Any:
    """Containers are rebuilt. Any other object is changed in place, since its identity may matter."""
    if depth > _MOST_NESTED or (isinstance(value, (tuple, list)) and _is_layer_cache(value)):
        return value
    if isinstance(value, (tuple, list, set, frozenset, collections.deque)):
        items = [_widened(item, seen, depth) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else _refilled(value, items)

    fields = dict(value.items()) if isinstance(value, dict) else _attributes(value)
    wide = {name: _widened(item, seen, depth) for name, item in fields.items() if not _names_a_cache(name)}
    changes = {name: item for name, item in wide.items() if item is not fields[name]}
    if changes and isinstance(value, dict):
        value = dict(value) if type(value) is dict else copy.copy(value)  # The compiler cannot `copy` a dict.
    for name, item in changes.items():
        if isinstance(value, dict):
            value[name] = item
        else:
            object.__setattr__(value, name, item)  # It may be frozen.
    return value


def _refilled(container: Any, items: list[Any]) -> Any:
    if isinstance(container, (list, collections.deque)) and type(container) is not list:
        container = copy.copy(container)  # Its constructor may take other arguments.
        container.clear()
        container.extend(items)
        return container
    return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)


def _attributes(value: object) -> dict[str, Any]:
    kind = type(value)
    if _is_cache(kind):
        return {}
    if is_dynamo_compiling() and dataclasses.is_dataclass(value):  # In torch 2.11 it cannot list a new `__dict__`.
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {**getattr(value, "__dict__", {}), **{name: getattr(value, name, None) for name in _slots_of(kind)}}


@constant_when_compiled
def _slots_of(kind: type) -> tuple[str, ...]:
    members = [member for owner in kind.__mro__ if "__slots__" in vars(owner) for member in vars(owner).items()]
    return tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))


@constant_when_compiled
def _is_cache(kind: type) -> bool:
    return True in [owner.__name__.endswith("Cache") or "KV" in owner.__name__ for owner in kind.__mro__]


def _names_a_cache(name: object) -> bool:
    return isinstance(name, str) and ("cache" in name or "key_value" in name or name in ("past", "present", "presents"))


def _is_layer_cache(layers: tuple[Any, ...] | list[Any]) -> bool:
    """Whether this holds keys and values for each layer, all of one shape [batch, heads, length, size]."""
    pairs = all(isinstance(layer, (tuple, list)) and len(layer) in (2, 4) for layer in layers)
    parts: list[Any] = [part for layer in layers for part in layer[:2]] if pairs else [None]
    return all(isinstance(part, Tensor) and part.ndim == 4 and part.shape == parts[0].shape for part in parts)
