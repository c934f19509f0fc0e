"""Widening what a model returns, so that the losses and draws that follow start from fp32."""

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn

from mezzo.casting.compiling import leave_uncompiled
from mezzo.kernels.operands import widen


@leave_uncompiled
def widen_outputs(value: Any) -> Any:
    """Rebuild tuples, lists, dicts and dataclasses around fp32 tensors. Caches and other objects stay as is."""
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) else widen(value)
    if isinstance(value, (tuple, list)):
        items = value if _is_layer_cache(value) else [widen_outputs(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        changes = _widened_fields(dict(value.items()))
        value = copy.copy(value) if changes else value
        for name, item in changes.items():
            value[name] = item
    elif dataclasses.is_dataclass(value) and not isinstance(value, (type, nn.Module)):
        names = [field.name for field in dataclasses.fields(value)]
        changes = _widened_fields({name: getattr(value, name, None) for name in names})
        value = copy.copy(value) if changes else value
        for name, item in changes.items():
            object.__setattr__(value, name, item)  # It may be frozen.
    return value


def _widened_fields(fields: dict[Any, Any]) -> dict[Any, Any]:
    widened = {name: widen_outputs(item) for name, item in fields.items() if not _names_a_cache(name)}
    return {name: item for name, item in widened.items() if item is not fields[name]}


def _names_a_cache(name: object) -> bool:
    return isinstance(name, str) and ("cache" in name or name.startswith(("past", "present")))


def _is_layer_cache(layers: tuple[Any, ...] | list[Any]) -> bool:
    """Whether this holds keys and values for each layer, each shaped [batch, heads, length, size]."""
    return all(
        isinstance(layer, (tuple, list))
        and len(layer) in (2, 4)
        and all(
            isinstance(part, Tensor) and part.ndim == 4 and part.shape[:2] == layer[0].shape[:2]
            for part in layer
        )
        for layer in layers
    )
