"""Widening what a model returns, so that the losses and draws that follow start from fp32."""

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn

from mezzo._torch.compiler import leave_uncompiled
from mezzo.kernels.operands import widen


@leave_uncompiled
def widen_outputs(value: Any) -> Any:
    """Rebuild containers, dataclasses and distributions around fp32 tensors. Caches stay as they are."""
    if isinstance(value, Tensor):
        return value if isinstance(value, nn.Parameter) else widen(value)
    if isinstance(value, (tuple, list)):
        items = value if _is_layer_cache(value) else [widen_outputs(item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, dict):
        changes = _widened_fields(dict(value.items()))
        if changes:
            value = dict(value) if type(value) is dict else copy.copy(value)  # The compiler cannot `copy` a dict.
        for name, item in changes.items():
            value[name] = item
    else:
        changes = _widened_fields({name: getattr(value, name, None) for name in _field_names(value)})
        value = copy.copy(value) if changes else value
        for name, item in changes.items():
            object.__setattr__(value, name, item)  # It may be frozen.
    return value


def _field_names(value: object) -> list[str]:
    kinds = [kind.__name__ for kind in type(value).__mro__]
    if isinstance(value, (type, nn.Module)) or any(kind.endswith("Cache") for kind in kinds):
        return []
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    # Autoencoders return classes of their own, which do not derive from torch.distributions.
    return list(getattr(value, "__dict__", ())) if any(kind.endswith("Distribution") for kind in kinds) else []


def _widened_fields(fields: dict[Any, Any]) -> dict[Any, Any]:
    widened = {name: widen_outputs(item) for name, item in fields.items() if not _names_a_cache(name)}
    return {name: item for name, item in widened.items() if item is not fields[name]}


def _names_a_cache(name: object) -> bool:
    return isinstance(name, str) and ("cache" in name or name.startswith(("past", "present")))


def _is_layer_cache(layers: tuple[Any, ...] | list[Any]) -> bool:
    """Whether this holds keys and values for each layer, all of one shape [batch, heads, length, size]."""
    pairs = all(isinstance(layer, (tuple, list)) and len(layer) in (2, 4) for layer in layers)
    parts: list[Any] = [part for layer in layers for part in layer[:2]] if pairs else [None]
    return all(isinstance(part, Tensor) and part.ndim == 4 and part.shape == parts[0].shape for part in parts)
