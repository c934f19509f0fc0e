"""One parameter's optimiser state, with its moments in fp32, bf16 or codes of 8 or 4 bits."""

import weakref
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from mezzo.engine.optim.packed import SIGNED, SavedState, parts_of, take_parts, values_of
from mezzo.kernels import steps
from mezzo.kernels.operands import HALF
from mezzo.policy import UINT4

State = dict[Any, Any]
Moment = Tensor | steps.Packed

PACKED = (torch.uint8, UINT4)
_NO_VALUES = (steps.Packed, type(None))
# In a state dict, where the parameter's rounding noise has got to.
SEED = "rounding_seed"
# Counts and rates, which have a parameter's shape only by chance.
SCALARS = ("step", "mu_product", "eta", "mu", SEED)
# Adafactor's statistics stay in fp32, also where an axis of length 1 gives them a parameter's shape.
FACTORS = ("row_var", "col_var")


def held(state: State) -> State:
    """A plain copy, with each moment in codes as a `Packed`."""
    return {name: value for name, value in dict.items(state)}  # noqa: C416


def to_saved(state: State, parameter: Tensor, dtype: torch.dtype, key: steps.Key) -> State:
    """For a state dict. Moments that have been read are packed as the next step will pack them."""
    packed = held(state)
    _pack(packed, parameter, dtype, key)
    return SavedState(in_parts(packed, "_codes"), state)


def in_parts(state: State, codes_suffix: str) -> State:
    """With plain tensors in place of each `Packed`."""
    parts: State = {}
    for name, value in dict.items(state):
        if type(value) is steps.Packed:
            parts |= parts_of(value, name, codes_suffix)
        else:
            parts[name] = value
    return parts


def join_parts(state: State) -> None:
    """Undo `in_parts`. A checkpoint has its codes under the moment's own name, and so had earlier state dicts."""
    for name in SIGNED:
        if not dict.__contains__(state, f"{name}_scales"):
            continue
        packed = take_parts(state, name)
        if packed.codes is None or name not in state:  # Values beside the codes have been put there since.
            if packed.codes is None:
                packed = packed._replace(codes=state.get(name))
            # An optimiser that loads before it is prepared casts both, and fp32 holds them exactly.
            is_cast = all(getattr(part, "dtype", None) is torch.float32 for part in packed.parts)
            if is_cast:
                packed = packed._replace(codes=packed.codes.to(torch.uint8), scales=packed.scales.to(torch.int16))
            state[name] = packed


def ready(states: Sequence[State], name: str, parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Moment]:
    """Each parameter's moment of this name, dense and contiguous. One that is missing starts as zeros of `dtype`."""
    found: list[Moment] = []
    for state, parameter in zip(states, parameters, strict=True):
        moment = dict.get(state, name)
        if moment is None and dtype in PACKED:
            moment = state[name] = steps.packed_zeros(parameter.shape, parameter.device, dtype)
        elif moment is None:
            moment = state[name] = torch.zeros(parameter.shape, dtype=dtype, device=parameter.device)
        elif type(moment) is not steps.Packed and not moment.is_contiguous():
            moment = state[name] = moment.to_dense().contiguous()
        found.append(moment)
    return found


@contextmanager
def packed_again(state: State, parameter: Tensor, dtype: torch.dtype, key: steps.Key) -> Iterator[None]:
    """For a step, pack the moments that have been read or replaced. One that the user still holds follows the step."""
    shown = {name: weakref.ref(value) for name, value in dict.items(state) if type(value) is Tensor and name in SIGNED}
    _pack(state, parameter, dtype, key)
    kept = {name: reference() for name, reference in shown.items()}
    try:
        yield
    finally:
        for name, tensor in kept.items():
            if tensor is not None:
                state[name] = tensor.copy_(state[name])


def unpacked(states: Sequence[State]) -> set[int]:
    """The places of those that hold a moment as values."""
    return {
        place for name in SIGNED for place, state in enumerate(states) if type(dict.get(state, name)) not in _NO_VALUES
    }


def _pack(state: State, parameter: Tensor, dtype: torch.dtype, key: steps.Key) -> None:
    for name in SIGNED:
        value: Any = dict.get(state, name)
        if _is_moment(name, value, parameter) and type(value) is not steps.Packed:
            state[name] = _narrow(value.to(parameter.device, torch.float32), name, dtype, key)


def convert(state: State, parameter: Tensor, dtype: torch.dtype, key: steps.Key | None = None) -> None:
    """Bring every moment to `dtype` and the parameter's device. `key` seeds the rounding, if it narrows."""
    key = key or steps.Key(0, 0, 0)
    for name in [name for name, value in dict.items(state) if _is_moment(name, value, parameter)]:
        moment = dict.__getitem__(state, name)
        if isinstance(moment, steps.Packed):
            codes, scales = (part.to(parameter.device).contiguous() for part in moment.parts)
            moment = moment._replace(codes=codes, scales=scales)
            wide = None if moment.dtype is dtype else steps.unpack(moment, SIGNED[name])
        else:
            moment = moment.to(parameter.device)
            wide = None if moment.dtype is dtype else moment.float()
        state[name] = moment if wide is None else _narrow(wide, name, dtype, key)


def unpack_exactly(state: State) -> list[str]:
    """Turn packed moments into their values, and return their names."""
    names = [name for name, value in dict.items(state) if type(value) is steps.Packed]
    for name in names:
        state[name] = values_of(dict.__getitem__(state, name), name)
    return names


def _is_moment(name: Any, value: Any, parameter: Tensor) -> bool:
    if type(value) is steps.Packed:
        return all(isinstance(part, Tensor) for part in value.parts) and value.shape == parameter.shape
    if name in SCALARS or name in FACTORS or not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    if hasattr(value, "__tensor_flatten__"):
        return False  # A subclass with a format of its own, such as torchao's 8-bit state.
    return value.shape == parameter.shape and value.dtype in (torch.float32, *HALF)


def _narrow(wide: Tensor, name: str, dtype: torch.dtype, key: steps.Key) -> Moment:
    # A stream for each name, so that no two of a parameter's tensors round alike. Stream 0 is the weight's.
    stream = 1 + zlib.crc32(str(name).encode()) % 2**16
    if dtype in PACKED and name in SIGNED:
        return steps.pack(wide.contiguous(), SIGNED[name], key, stream, dtype)
    return wide if dtype is torch.float32 else steps.round_stochastically(wide, key, stream)
