"""Adam, AdamW and SGD: from their settings and a list of parameters to one pass over all of them."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.formats import STOCHASTIC, Format, Packed
from mezzo.kernels.reference import noise
from mezzo.kernels.reference.noise import Key
from mezzo.kernels.reference.update_rules import AdamCoefficients, SgdCoefficients
from mezzo.kernels.steps import dispatch
from mezzo.kernels.steps.work import Variant, Work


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

    dispatch.run(_work("adam", slot, coefficients(slot.key.step), moment_counts=(2, 3)) for slot in slots)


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
    later = SgdCoefficients(
        grad_factor=-grad_factor if maximize else grad_factor,
        l2_penalty=weight_decay,
        momentum=momentum,
        one_minus_dampening=1 - dampening,
        is_first=0.0,
        is_nesterov=float(nesterov),
        lr=lr,
    )
    first = later._replace(is_first=1.0)
    if not momentum:
        # A schedule can take the momentum to zero, and PyTorch then leaves the buffer alone.
        slots = (slot._replace(moments=()) for slot in slots)
    counts = (1,) if momentum else (0,)
    dispatch.run(_work("sgd", slot, first if slot.key.step == 1 else later, counts) for slot in slots)


def _work(rule: str, slot: Slot, coefficients: Sequence[float], moment_counts: tuple[int, ...]) -> Work:
    weight, remainder, grad, moments, key = slot
    if len(moments) not in moment_counts:
        raise UsageError(f"{rule} needs {' or '.join(map(str, moment_counts))} moments here, but got {len(moments)}.")
    if remainder is None:
        targets, tensors = [Format.BF16], [grad, weight]
    else:
        targets, tensors = [Format.SPLIT], [grad, weight, remainder]
    for index, moment in enumerate(moments):
        if isinstance(moment, Packed):
            targets.append(Format.UNSIGNED if index else Format.SIGNED)
            tensors += moment
        else:
            targets.append(_float_format(moment))
            tensors.append(moment)
    seeds: list[int] = []
    for stream, target in enumerate(targets):
        seeds += noise.seeds(key, stream) if target in STOCHASTIC else (0, 0)
    return Work(Variant(rule, (_float_format(grad), *targets)), tensors, seeds, coefficients)


def _float_format(tensor: Tensor) -> Format:
    return Format.BF16 if tensor.dtype is torch.bfloat16 else Format.FP32
