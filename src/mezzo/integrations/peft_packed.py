"""peft on packed weights: a layer is unpacked while an adapter is merged into it, and so is a module's trained copy."""

import dataclasses
import operator
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo._torch.modules import parameter_table
from mezzo.engine.frozen import packing
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.records import peek, record_of
from mezzo.engine.region import outside_regions


@dataclasses.dataclass(eq=False)
class _Unpacked:
    module: nn.Module
    name: str
    weight: Tensor
    packed: PackedWeight
    """What it was."""


_merged: weakref.WeakKeyDictionary[nn.Module, list[_Unpacked]] = weakref.WeakKeyDictionary()
"""By peft's layer, so that the old codes go when it does."""


def install() -> None:
    on_import("peft", _hook_into)


def _hook_into(peft: ModuleType) -> None:
    """Each kind of layer has methods of its own, and diffusers calls them directly."""
    for kind in set(_subclasses(peft.tuners.tuners_utils.BaseTunerLayer)):
        for name in vars(kind).keys() & {"merge", "unmerge"}:
            hooks.around_method(kind, name, _change_weights)
    hooks.around_method(peft.utils.other.ModulesToSaveWrapper, "update", _copy_to_train)


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield subclass
        yield from _subclasses(subclass)


def _change_weights(plain: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Packing the sum would round away most of an adapter. Once none is merged, the old codes come back."""
    unpacked = _merged.get(layer) or _unpack(layer.get_base_layer())
    if not unpacked:
        return plain(layer, *args, **kwargs)
    _merged[layer] = unpacked
    try:
        with outside_regions():
            return plain(layer, *args, **kwargs)
    finally:
        if not layer.merged:
            _restore(_merged.pop(layer, []))


def _copy_to_train(plain: Callable[..., Any], wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    unpacked = _unpack(wrapper.original_module)
    try:
        return plain(wrapper, *args, **kwargs)
    finally:
        _restore(unpacked)
        for entry in unpacked:
            entry.weight.requires_grad_(False)  # As peft did, while it was unpacked and could not tell.


def _unpack(layer: nn.Module) -> list[_Unpacked]:
    """A tied weight may be unpacked already, for another layer."""
    places = [(module, *item) for module in layer.modules() for item in parameter_table(module).items()]
    found: list[_Unpacked] = []
    for module, name, weight in places:
        if isinstance(weight, PackedWeight):
            found.append(_Unpacked(module, name, weight, weight.with_parts(lambda part: part)))
            packing.unpack(weight)
            record_of(weight).holds_adapter = True
        elif peek(weight).holds_adapter and (other := _entry_of(weight)):
            found.append(_Unpacked(module, name, weight, other.packed))
    return found


def _entry_of(weight: Tensor) -> _Unpacked | None:
    return next((entry for entries in _merged.values() for entry in entries if entry.weight is weight), None)


def _restore(entries: list[_Unpacked]) -> None:
    for entry in entries:
        weight = entry.weight
        # peft's attention layer puts other tensors in its weights' places.
        vars(entry.module).pop(entry.name, None)
        parameter_table(entry.module)[entry.name] = weight
        if _entry_of(weight) is None:
            record_of(weight).holds_adapter = False
            engine = peek(weight).engine
            if not weight.requires_grad and (engine is None or engine.policy.frozen):
                packing.become(weight, entry.packed.with_parts(operator.methodcaller("to", weight.device)))
