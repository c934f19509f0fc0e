"""Whether the loaded settings of one of PyTorch's optimisers or schedulers are of the same sort as the live ones."""

import inspect
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np
from torch import Tensor

from mezzo.engine.optim.loaded import is_number, require


def arguments_of(kind: type) -> frozenset[str]:
    """The names that PyTorch gives a meaning to. Any other is the user's, as is every name in a user's subclass."""
    return frozenset(inspect.signature(kind).parameters if kind.__module__.startswith("torch.optim.") else ())


def check(loaded: Mapping[str, Any], live: Mapping[str, Any], names: Collection[str], owner: str, sized: bool) -> None:
    """Where the live side has a number, or several, so must the loaded one. `sized` asks for as many, in order."""
    for name, before in live.items():
        value = loaded.get(name)
        if name not in names or value is None:  # A run may fill in a None before each step.
            continue
        if name == "eps" and (isinstance(value, Tensor) or isinstance(before, Tensor)):
            continue  # It is only ever added, so it alone may differ from element to element.
        what = f"the {name} of {owner}"
        if is_number(before):
            require(is_number(value), what, value, "a number")
        elif _holds_numbers(before) and sized:
            fits = _holds_numbers(value) and len(value) == len(before) and not isinstance(value, Mapping | Set)
            require(fits, what, value, f"{len(before)} numbers")
        elif _holds_numbers(before):
            require(_holds_numbers(value), what, value, "numbers")


def _holds_numbers(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim == 1 and len(value) > 0 and is_number(value[0])
    if not isinstance(value, Collection) or isinstance(value, str | bytes):
        return False
    return all(item is None or is_number(item) for item in (value.values() if isinstance(value, Mapping) else value))
