"""Adam, AdamW and SGD on 16-bit and 8-bit formats in one pass, and conversions between those formats and fp32.

The results of conversions are contiguous, and outside autograd. The CPU kernel needs numba, and loads with the first
call.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.formats import BF16, FP32, SIGNED, SPLIT, UNSIGNED, Format, Packed, count_blocks
from mezzo.kernels.reference.steps import AdamCoefficients, Key, SgdCoefficients, seeds_of
from mezzo.kernels.steps import dispatch
from mezzo.kernels.steps.work import Variant, Work

__all__ = [
    "Key",
    "Packed",
    "Slot",
    "adam",
    "join",
    "pack",
    "packed_zeros",
    "round_stochastically",
    "sgd",
    "split",
    "unpack",
]


class Slot(NamedTuple):
    """One parameter's tensors, contiguous and on one device. All but the gradient are updated in place.

    A bf16 weight without a remainder is rounded stochastically from stream 0 of the key. Moments in bf16 or 8 bits use
    streams 1, 2 and 3. Of packed moments, only the first is signed. `key.step` counts this parameter's steps from 1.
    """

    weight: Tensor
    remainder: Tensor | None
    grad: Tensor
    moments: tuple[Tensor | Packed, ...]
    key: Key


def adam(
    slots: Iterable[Slot],
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    grad_factor: float,
) -> None:
    """Step as `torch.optim.Adam` would on `grad * grad_factor`. A third moment turns AMSGrad on."""
    beta1, beta2 = betas

    @functools.cache
    def coefficients(step: int) -> AdamCoefficients:
        if step < 1:
            raise UsageError(f"Adam counts its steps from 1, but the key's step is {step}.")
        return AdamCoefficients(
            grad_factor=-grad_factor if maximize else grad_factor,
            l2_penalty=0.0 if decoupled else weight_decay,
            weight_factor=1 - lr * weight_decay if decoupled else 1.0,
            one_minus_beta1=1 - beta1,
            beta2=beta2,
            one_minus_beta2=1 - beta2,
            root_of_correction2=math.sqrt(1 - beta2**step),
            eps=eps,
            step_size=lr / (1 - beta1**step),
        )

    dispatch.run(_works("adam", slots, coefficients, moment_counts=(2, 3)))


def sgd(
    slots: Iterable[Slot],
    *,
    lr: float,
    momentum: float,
    dampening: float,
    nesterov: bool,
    weight_decay: float,
    maximize: bool,
    grad_factor: float,
) -> None:
    """Step as `torch.optim.SGD` would on `grad * grad_factor`. At step 1 the buffer starts as the gradient."""

    @functools.cache
    def coefficients(step: int) -> SgdCoefficients:
        return SgdCoefficients(
            grad_factor=-grad_factor if maximize else grad_factor,
            l2_penalty=weight_decay,
            momentum=momentum,
            one_minus_dampening=1 - dampening,
            is_first=float(step == 1),
            is_nesterov=float(nesterov),
            lr=lr,
        )

    if not momentum:
        # A schedule can take the momentum to zero, and PyTorch then leaves the buffer alone.
        slots = [slot._replace(moments=()) for slot in slots]
    dispatch.run(_works("sgd", slots, coefficients, moment_counts=(1,) if momentum else (0,)))


def _works(
    rule: str, slots: Iterable[Slot], coefficients: Callable[[int], Sequence[float]], moment_counts: tuple[int, ...]
) -> list[Work]:
    """One for all the slots that have the same formats and device."""
    alike: defaultdict[tuple[tuple[Format, ...], torch.device], list[tuple[list[Tensor], Key]]] = defaultdict(list)
    for weight, remainder, grad, moments, key in slots:
        if len(moments) not in moment_counts:
            needed = " or ".join(map(str, moment_counts))
            raise UsageError(f"{rule} needs {needed} moments here, but got {len(moments)}.")
        formats = [BF16 if grad.dtype is torch.bfloat16 else FP32, BF16 if remainder is None else SPLIT]
        tensors = [grad, weight] if remainder is None else [grad, weight, remainder]
        for index, moment in enumerate(moments):
            if isinstance(moment, Packed):
                formats.append(UNSIGNED if index else SIGNED)
                tensors += moment
            else:
                formats.append(BF16 if moment.dtype is torch.bfloat16 else FP32)
                tensors.append(moment)
        alike[tuple(formats), grad.device].append((tensors, key))
    works = []
    for (stored, _), members in alike.items():
        rows, keys = zip(*members, strict=True)
        seeds = np.zeros((len(keys), len(stored) - 1, 2), np.int32)
        for stream, target in enumerate(stored[1:]):
            if target.is_stochastic:
                seeds[:, stream] = seeds_of(keys, stream)
        counts, places = np.unique([key.step for key in keys], return_inverse=True)
        table = np.array([coefficients(count) for count in counts.tolist()], np.float32)
        works.append(Work(Variant(rule, stored), rows, seeds, table[places]))
    return works


def split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, and the int16 remainder from which `join` restores every bit.

    Ties go away from zero: with ties to even, a remainder would need 65,537 values.
    """
    parts = (_empty(values, torch.bfloat16), _empty(values, torch.int16))
    _copy(FP32, [values], SPLIT, parts)
    return parts


def join(weight: Tensor, remainder: Tensor) -> Tensor:
    """Undo `split`. A remainder left from another weight moves this one by at most half a bf16 step."""
    return _decode(SPLIT, weight, remainder)


def round_stochastically(values: Tensor, key: Key, stream: int) -> Tensor:
    """Round to one of the two nearest bf16 numbers, without bias. A finite value stays finite."""
    rounded = _empty(values, torch.bfloat16)
    _copy(FP32, [values], BF16, [rounded], key, stream)
    return rounded


def pack(values: Tensor, signed: bool, key: Key, stream: int) -> Packed:
    """Round to 8 bits without bias, over 31 octaves below a block's largest magnitude, or 63 if unsigned.

    Further down, signed values become zero and unsigned ones are raised, so that an Adam step can only shrink.
    """
    packed = packed_zeros(values.shape, values.device, signed)
    _copy(FP32, [values], SIGNED if signed else UNSIGNED, packed, key, stream)
    return packed


def unpack(packed: Packed, signed: bool) -> Tensor:
    return _decode(SIGNED if signed else UNSIGNED, *packed)


def packed_zeros(shape: Sequence[int], device: torch.device | str, signed: bool) -> Packed:
    """A moment of zeros, which has the same bytes whether signed or not."""
    codes = torch.zeros(shape, dtype=torch.uint8, device=device)
    return Packed(codes, torch.zeros(count_blocks(codes.numel()), 2, dtype=torch.int16, device=device))


def _empty(like: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(like, dtype=dtype, memory_format=torch.contiguous_format)


def _decode(stored: Format, *parts: Tensor) -> Tensor:
    values = _empty(parts[0], torch.float32)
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
    seeds = np.zeros((1, 2), np.int32) if key is None else seeds_of([key], stream)
    dispatch.run([Work(Variant("copy", (source, target)), [tensors], seeds[None], np.empty((1, 0), np.float32))])
