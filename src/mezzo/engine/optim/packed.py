"""Showing moments that are held as codes to the user as values, in `optimizer.state` and in its state dict."""

from collections import OrderedDict
from collections.abc import Iterator, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.tensors import without_storage
from mezzo.kernels import steps
from mezzo.kernels.operands import Args, Kwargs, map_arguments

# Whether each moment that can be packed has a sign.
SIGNED = {"exp_avg": True, "momentum_buffer": True, "exp_avg_sq": False, "max_exp_avg_sq": False}
_ABOUT_THE_SHAPE = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "layout", "is_sparse")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, torch.numel, torch.is_floating_point),
}


def values_of(packed: steps.Packed, name: str) -> Tensor:
    """bf16 holds the value of every code, and packing those values again changes none."""
    with torch.inference_mode(False):
        return steps.unpack(packed, SIGNED[name]).to(torch.bfloat16)


def parts_of(packed: steps.Packed, name: str, codes_suffix: str) -> dict[str, Tensor]:
    parts = {f"{name}{codes_suffix}": packed.codes, f"{name}_scales": packed.scales}
    if packed.four_bit_shape is not None:
        # As a tensor with no elements, it survives whatever casts or moves the tensors of a state dict.
        parts[f"{name}_shape"] = torch.empty((0, *packed.shape), dtype=torch.uint8, device="cpu")
    return parts


def take_parts(state: dict[Any, Any], name: str) -> steps.Packed:
    """Undo `parts_of`. Nothing is checked, and codes under the moment's own name are left there."""
    shaped = state.pop(f"{name}_shape", None)
    shape = shaped.shape[1:] if isinstance(shaped, Tensor) else None
    return steps.Packed(state.pop(f"{name}_codes", None), state.pop(f"{name}_scales"), shape)


class PackedState(dict[Any, Any]):
    """A state whose packed moments read as their values. One that has been read stays in bf16 until the next step.

    The methods of `dict` itself, as in `dict.get(state, name)`, give a moment as it is held.
    """

    is_captured = False
    """A CUDA graph steps the codes, so they stay. A read gives a copy, which refuses a write."""

    def __getitem__(self, name: Any) -> Any:
        value = super().__getitem__(name)
        if type(value) is not steps.Packed:
            return value
        values = values_of(value, name)
        if self.is_captured:
            with torch.inference_mode():
                return values.clone()
        self[name] = values
        return values

    def __iter__(self) -> Iterator[Any]:
        return super().__iter__()  # Without this, `dict(state)` would copy what is held and not ask `__getitem__`.

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        held = super().items()
        return {name: _Unread(self, name) if type(value) is steps.Packed else value for name, value in held}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def pop(self, name: Any, *default: Any) -> Any:
        value = super().pop(name, *default)
        return values_of(value, name) if type(value) is steps.Packed else value

    popitem = MutableMapping.popitem
    setdefault = MutableMapping.setdefault

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (dict(self),)


class _Unread(Tensor):
    """A moment that a walk over the state has met. Its values are unpacked only once they are used.

    So counting the state's bytes takes no memory, and gives those that are held.
    """

    _state: PackedState
    _name: str
    _packed: steps.Packed

    def __new__(cls, state: PackedState, name: str) -> "_Unread":
        packed = dict.__getitem__(state, name)
        moment: _Unread = without_storage(cls, packed.shape, torch.bfloat16, packed.codes.device)
        vars(moment).update(_state=state, _name=name, _packed=packed)
        return moment

    def _read(self) -> Tensor:
        held = dict.get(self._state, self._name)
        if held is None:
            return values_of(self._packed, self._name)
        if isinstance(held, _Unread):  # The user has put it back in the state.
            self._state[self._name] = values_of(held._packed, self._name)
        values: Tensor = self._state[self._name]
        return values

    def _held(self) -> Sequence[Tensor]:
        held = dict.get(self._state, self._name)
        return [held] if type(held) is Tensor else self._packed.parts

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self._held())

    def element_size(self) -> int:
        return self._held()[0].element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._held()[0].untyped_storage()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func in _ABOUT_THE_SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        args, kwargs = map_arguments(lambda t: t._read() if isinstance(t, cls) else t, args, kwargs or {})
        return func(*args, **kwargs)


class SavedState(dict[Any, Any]):
    """A `PackedState` in a state dict. It lists codes and scales, and asked for a moment by name gives its values."""

    def __init__(self, parts: dict[Any, Any], live: dict[Any, Any] | None = None) -> None:
        super().__init__(parts)
        self._live = live or {}

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(f"{name}_codes")

    def __missing__(self, name: Any) -> Any:
        if name not in self:
            raise KeyError(name)
        packed = take_parts(self, name)
        # PyTorch's state dict shares its tensors with the optimiser, so that a write to one reaches both.
        self[name] = self._live[name] if name in self._live else values_of(packed, name)
        return self[name]

    def get(self, name: Any, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (list(self.items()),)  # It must load with `weights_only=True`, and without mezzo.


def with_values(state_dict: dict[str, Any]) -> dict[str, Any]:
    """An optimiser's state dict that plain PyTorch can step from, and that resumes a run as exactly as the codes do.

    Each packed moment becomes its values in bf16. They go to the CPU one at a time, to spare the device.
    """
    states = state_dict.get("state", {})
    unpacked = {index: dict(state.items()) for index, state in states.items() if isinstance(state, SavedState)}
    for state in unpacked.values():
        for name in SIGNED:
            if f"{name}_codes" in state:
                packed = take_parts(state, name)
                state.setdefault(name, values_of(packed, name).cpu())
    return state_dict | {"state": states | unpacked} if unpacked else state_dict
