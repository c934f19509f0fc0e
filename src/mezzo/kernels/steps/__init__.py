"""Adam, AdamW and SGD on formats of 16, 8 and 4 bits in one pass, the moving average, and conversions to and from fp32.

The results of conversions are contiguous, and outside autograd. numba or Triton loads with the first call.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.formats import BF16, FP32, PACKED_FORMATS, SIGNED4, SPLIT, Format, Packed, packed_shapes
from mezzo.kernels.reference.steps import AdamSettings, Key, Settings, SgdSettings, seeds_at, streams_of
from mezzo.kernels.steps import dispatch
from mezzo.kernels.steps.work import Counters, Variant, Work
from mezzo.policy import UINT4

__all__ = [
    "Key",
    "Packed",
    "Slot",
    "adam",
    "average",
    "counts_on_device",
    "join",
    "pack",
    "packed_zeros",
    "round_stochastically",
    "sgd",
    "split",
    "unpack",
]

Number = float | Tensor

_WHOLE = {torch.bfloat16: BF16}


class Slot(NamedTuple):
    """One parameter's tensors, contiguous and on one device. All but the gradient are updated in place.

    A bf16 weight without a remainder is rounded stochastically from stream 0 of the key. Moments in bf16 or codes use
    streams 1, 2 and 3. Of packed moments, only the first is signed.
    """

    weight: Tensor
    remainder: Tensor | None
    grad: Tensor
    moments: tuple[Tensor | Packed, ...]
    key: Key
    step: int | Tensor
    """This step's number, from 1. An fp32 tensor on the device holds that of the last, and the step moves it."""


def counts_on_device(device: torch.device) -> bool:
    """Whether steps there should be counted and skipped by the device, so that the host need not wait for it."""
    return device.type == "cuda"


def adam(
    slots: Iterable[Slot],
    *,
    lr: Number,
    betas: tuple[Number, Number],
    eps: float,
    weight_decay: Number,
    decoupled: bool,
    maximize: bool,
    grad_factor: Number,
    found_inf: Number = 0.0,
) -> None:
    """Step as `torch.optim.Adam` would on `grad * grad_factor`. A third moment turns AMSGrad on.

    With counts on the device, a number may be an fp32 tensor there, and nothing changes unless `found_inf` is zero.
    """
    l2_penalty, decay = (0.0, weight_decay) if decoupled else (weight_decay, 0.0)
    settings = AdamSettings(found_inf, grad_factor, -1.0 if maximize else 1.0, l2_penalty, lr, *betas, eps, decay)
    dispatch.run(_works("adam", slots, settings, moment_counts=(2, 3)))


def sgd(
    slots: Iterable[Slot],
    *,
    lr: Number,
    momentum: float,
    dampening: float,
    nesterov: bool,
    weight_decay: Number,
    maximize: bool,
    grad_factor: Number,
    found_inf: Number = 0.0,
) -> None:
    """Step as `torch.optim.SGD` would on `grad * grad_factor`. At step 1 the buffer starts as the gradient."""
    sign = -1.0 if maximize else 1.0
    settings = SgdSettings(found_inf, grad_factor, sign, weight_decay, lr, momentum, dampening, float(nesterov))
    if not momentum:
        # A schedule can take the momentum to zero, and PyTorch then leaves the buffer alone.
        slots = [slot._replace(moments=()) for slot in slots]
    dispatch.run(_works("sgd", slots, settings, moment_counts=(1,) if momentum else (0,)))


def _works(rule: str, slots: Iterable[Slot], settings: Settings, moment_counts: tuple[int, ...]) -> list[Work]:
    """One for all the slots that have the same formats and device."""
    alike: defaultdict[tuple[Any, ...], list[tuple[list[Tensor], Key, int | Tensor]]] = defaultdict(list)
    for weight, remainder, grad, moments, key, step in slots:
        if len(moments) not in moment_counts:
            needed = " or ".join(map(str, moment_counts))
            raise UsageError(f"{rule} needs {needed} moments here, but got {len(moments)}.")
        formats = [_WHOLE.get(grad.dtype, FP32), _WHOLE.get(weight.dtype, FP32) if remainder is None else SPLIT]
        tensors = [grad, weight] if remainder is None else [grad, weight, remainder]
        for index, moment in enumerate(moments):
            if isinstance(moment, Packed):
                # Not by its properties, each of which would be a Python call for each parameter.
                codes, scales, four_bit_shape = moment
                formats.append(PACKED_FORMATS[torch.uint8 if four_bit_shape is None else UINT4][index == 0])
                tensors += codes, scales
            else:
                formats.append(_WHOLE.get(moment.dtype, FP32))
                tensors.append(moment)
        alike[tuple(formats), grad.device].append((tensors, key, step))
    works = []
    for (stored, _), members in alike.items():
        variant = Variant("bounded_adam" if rule == "adam" and SIGNED4 in stored else rule, stored)
        works.append(_work(variant, settings, *zip(*members, strict=True)))
    return works


def _work(
    variant: Variant, settings: Settings, rows: Sequence[Sequence[Tensor]], keys: Sequence[Key], steps: Sequence[Any]
) -> Work:
    seeds = np.zeros((len(keys), len(variant.formats) - 1, 2), np.int32)
    for stream, target in enumerate(variant.formats[1:]):
        if target.is_stochastic:
            seeds[:, stream] = streams_of(keys, stream)
    draws: list[Any] = [key.step for key in keys] if variant.is_stochastic else []
    if isinstance(steps[0], Tensor):
        device = rows[0][0].device
        settings = type(settings)(*[_beside(value, device) for value in settings])
        return Work(variant, rows, seeds, np.empty((len(rows), 0), np.float32), Counters(settings, steps, draws))
    counts, places = np.unique(steps, return_inverse=True)
    if counts[0] < 1:
        raise UsageError(f"Steps are counted from 1, but this one is {counts[0]}.")
    settings = type(settings)(*map(float, settings))
    table = np.array([settings.at(count) for count in counts.tolist()], np.float32)
    return Work(variant, rows, seeds_at(np.array(draws).astype(np.int32), seeds) if draws else seeds, table[places])


def _beside(number: Number, device: torch.device) -> Number:
    """As a kernel on the device reads it."""
    if isinstance(number, Tensor) and not (number.is_cpu and device.type != "cpu"):
        return number.detach().to(device, torch.float32).reshape(())
    return float(number)


def average(weights: Iterable[Sequence[Tensor]], means: Iterable[Tensor], share: float, dither: float) -> None:
    """Move each fp32 mean by `share` of its way to the weight, which is given as its one or two tensors.

    `dither` is in gaps between fp32 numbers, from -0.5 to 0.5.
    """
    alike: defaultdict[tuple[Format, torch.device], list[list[Tensor]]] = defaultdict(list)
    for parts, mean in zip(weights, means, strict=True):
        alike[SPLIT if len(parts) == 2 else _WHOLE.get(parts[0].dtype, FP32), mean.device].append([*parts, mean])
    coefficients = np.array([share, dither * torch.finfo(torch.float32).eps], np.float32)
    works = []
    for (stored, _), rows in alike.items():
        no_seeds = np.zeros((len(rows), 1, 2), np.int32)
        works.append(Work(Variant("average", (stored, FP32)), rows, no_seeds, np.tile(coefficients, (len(rows), 1))))
    dispatch.run(works)


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, and the int16 remainder from which `join` restores every bit.

    Ties go away from zero: with ties to even, a remainder would need 65,537 values.
    """
    parts = (_empty(values, torch.bfloat16), _empty(values, torch.int16))
    _copy(FP32, [values], SPLIT, parts)
    return parts


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Undo `split`. A remainder left from another weight moves this one by at most half a bf16 step."""
    return _decode(SPLIT, (weight, remainder), weight.shape)


def round_stochastically(values: Tensor, key: Key, stream: int) -> Tensor:
    """Round to one of the two nearest bf16 numbers, without bias. A finite value stays finite."""
    rounded = _empty(values, torch.bfloat16)
    _copy(FP32, [values], BF16, [rounded], key, stream)
    return rounded


def pack(values: Tensor, signed: bool, key: Key, stream: int, dtype: torch.dtype = torch.uint8) -> Packed:
    """Round to codes without bias, as far below a block's largest magnitude as they reach.

    In 8 bits that is 31 octaves, or 63 if unsigned. In 4 bits it is all the way, or 14 octaves if unsigned. Further
    down, signed values become zero and unsigned ones are raised, so that an Adam step can only shrink.
    """
    packed = packed_zeros(values.shape, values.device, dtype)
    _copy(FP32, [values], PACKED_FORMATS[dtype][signed], packed.parts, key, stream)
    return packed


def unpack(packed: Packed, signed: bool) -> Tensor:
    return _decode(PACKED_FORMATS[packed.dtype][signed], packed.parts, packed.shape)


def packed_zeros(shape: Sequence[int], device: torch.device | str, dtype: torch.dtype = torch.uint8) -> Packed:
    """A moment of zeros, which has the same bytes whether signed or not."""
    of_codes, of_scales = packed_shapes(shape, dtype)
    codes = torch.zeros(of_codes, dtype=torch.uint8, device=device)
    scales = torch.zeros(of_scales, dtype=torch.int16, device=device)
    return Packed(codes, scales, torch.Size(shape) if dtype is UINT4 else None)


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _decode(stored: Format, parts: Sequence[Tensor], shape: torch.Size) -> Tensor:
    values = parts[0].new_empty(shape, dtype=torch.float32)
    _copy(stored, parts, FP32, [values])
    return values


def _copy(
    source: Format,
    source_parts: Sequence[Tensor],
    target: Format,
    target_parts: Sequence[Tensor],
    key: Key | None = None,
    stream: int = 0,
) -> None:
    tensors = [*(part.detach().contiguous() for part in source_parts), *target_parts]
    seeds = np.zeros((1, 1, 2), np.int32)
    if key is not None:
        seeds = seeds_at(np.array([int(key.step)]).astype(np.int32), streams_of([key], stream)[None])
    dispatch.run([Work(Variant("copy", (source, target)), [tensors], seeds, np.empty((1, 0), np.float32))])
