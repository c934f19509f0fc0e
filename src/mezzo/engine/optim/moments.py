"""One parameter's optimiser state, with its moments in fp32, bf16 or 8-bit codes."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mezzo.kernels import steps
from mezzo.kernels.operands import HALF

State = dict[Any, Any]
Moment = Tensor | steps.Packed

PACKED = torch.uint8
# Whether each moment that can be packed has a sign.
_SIGNED = {"exp_avg": True, "momentum_buffer": True, "exp_avg_sq": False, "max_exp_avg_sq": False}
# Counts and rates, which have a parameter's shape only by chance.
SCALARS = ("step", "mu_product", "eta", "mu")


def get(state: State, name: str) -> Moment:
    scales = state.get(f"{name}_scales") if name in _SIGNED else None
    moment: Moment = state[name] if scales is None else steps.Packed(state[name], scales)
    return moment


def _put(state: State, name: str, moment: Moment) -> None:
    if isinstance(moment, steps.Packed):
        state[name], state[f"{name}_scales"] = moment
    else:
        state[name] = moment
        state.pop(f"{name}_scales", None)


def ready(states: Sequence[State], name: str, parameters: Sequence[Tensor], dtype: torch.dtype) -> list[Moment]:
    """Each parameter's moment of this name, dense and contiguous. One that is missing starts as zeros of `dtype`."""
    scales_name = f"{name}_scales"
    found: list[Moment] = []
    for state, parameter in zip(states, parameters, strict=True):
        moment = state.get(name)
        if moment is None and dtype is PACKED:
            _put(state, name, steps.packed_zeros(parameter.shape, parameter.device, _SIGNED[name]))
        elif moment is None:
            _put(state, name, torch.zeros(parameter.shape, dtype=dtype, device=parameter.device))
        elif not moment.is_contiguous():
            state[name] = moment.to_dense().contiguous()
        scales = state.get(scales_name)
        found.append(state[name] if scales is None else steps.Packed(state[name], scales))
    return found


def convert(state: State, parameter: Tensor, dtype: torch.dtype, key: steps.Key | None = None) -> None:
    """Bring every moment to `dtype` and the parameter's device. `key` seeds the rounding, if it narrows."""
    key = key or steps.Key(0, 0, 0)
    for name in [name for name in state if _is_moment(state, name, parameter)]:
        moment = get(state, name)
        if isinstance(moment, steps.Packed):
            moment = steps.Packed(*(part.to(parameter.device).contiguous() for part in moment))
            wide = None if dtype is PACKED else steps.unpack(moment, _SIGNED[name])
        else:
            moment = moment.to(parameter.device)
            wide = None if moment.dtype is dtype else moment.float()
        _put(state, name, moment if wide is None else _narrow(wide, name, dtype, key))


def unpack_exactly(state: State) -> list[str]:
    """Turn 8-bit moments into bf16, which holds the value of every code, and return their names."""
    names = []
    for name, signed in _SIGNED.items():
        moment = get(state, name) if name in state else None
        if isinstance(moment, steps.Packed):
            _put(state, name, steps.unpack(moment, signed).bfloat16())
            names.append(name)
    return names


def _is_moment(state: State, name: Any, parameter: Tensor) -> bool:
    value = state[name]
    if name in SCALARS or not isinstance(value, Tensor) or value.layout is not torch.strided:
        return False
    if hasattr(value, "__tensor_flatten__"):
        return False  # A subclass with a format of its own, such as torchao's 8-bit state.
    if str(name).removesuffix("_scales") in _SIGNED and name not in _SIGNED:
        return False
    packed = isinstance(get(state, name), steps.Packed)
    return value.shape == parameter.shape and (packed or value.dtype in (torch.float32, *HALF))


def _narrow(wide: Tensor, name: str, dtype: torch.dtype, key: steps.Key) -> Moment:
    # A stream for each name, so that no two of a parameter's tensors round alike. Stream 0 is the weight's.
    stream = 1 + zlib.crc32(str(name).encode()) % 2**16
    if dtype is PACKED and name in _SIGNED:
        return steps.pack(wide.contiguous(), _SIGNED[name], key, stream)
    return wide if dtype is torch.float32 else steps.round_stochastically(wide, key, stream)
