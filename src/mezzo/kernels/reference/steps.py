"""Optimiser steps in plain PyTorch. The update rules and the rounding noise are shared with the CPU kernel, and
written again in `kernels.triton`.

A rule is `(ops, coefficients, source, *targets) -> new targets` in fp32, where `ops` is `torch` or `cpu.simd`. The
order of operations, and which are fused by `addcmul`, follow PyTorch's fused CPU kernels, so that the bits agree.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mezzo.formats import INFINITY, Format, bf16_as_bits

# A tensor in the reference, and a `simd.Value` in the kernel. Coefficients start as Python floats.
Value = Any
# Keeps a divisor from zero, and the quotient within fp32.
TINY = 2.0**-100


def apply(
    rule: str,
    formats: Sequence[Format],
    tensors: Sequence[Tensor],
    seeds: Tensor,
    coefficients: Tensor,
    is_taken: Tensor | None = None,
) -> None:
    """Decode one parameter's source and targets, apply the rule, and encode the targets in place."""
    source, *targets = operands_of(formats, tensors)
    decoded = [operand.read() for operand in (source, *targets)]
    size = min(map(len, decoded))  # 4-bit codes may end in half a byte of padding.
    results = RULES[rule](torch, coefficients.unbind(), *[values[:size] for values in decoded])
    for target, values, own_seeds in zip(targets, results, seeds, strict=True):
        target.write(values, _noise(values, own_seeds) if target.stored.is_stochastic else None, is_taken)


class Operand(NamedTuple):
    """A vector of values, as the flattened tensors of its format."""

    stored: Format
    parts: Sequence[Tensor]

    def read(self) -> Tensor:
        return self.stored.decode(*self.parts)

    def write(self, values: Tensor, noise: Tensor | None, is_taken: Tensor | None = None) -> None:
        encoded = self.stored.encode(values, noise) if self.stored.is_stochastic else self.stored.encode(values)
        for part, new in zip(map(bf16_as_bits, self.parts), encoded, strict=True):
            part.copy_(new if is_taken is None else torch.where(is_taken, new, part))


def operands_of(formats: Sequence[Format], tensors: Sequence[Tensor]) -> list[Operand]:
    """Deal out contiguous tensors, one for each part of each format."""
    remaining = iter(tensors)
    operands = []
    for stored in formats:
        shapes = [(-1,) if part.width == 1 else (-1, part.width) for part in stored.parts]
        operands.append(Operand(stored, [next(remaining).view(shape) for shape in shapes]))
    return operands


class Key(NamedTuple):
    """What the random bits for one parameter in one step depend on."""

    seed: int
    step: int | Tensor
    """The number of this draw. An int32 tensor on the device holds that of the last, and the step moves it."""
    parameter: int


def streams_of(keys: Sequence[Key], stream: int) -> NDArray[np.int32]:
    """For each key, two words that stay the same from step to step."""
    text = b"%%d %%d %d" % stream
    digests = [hashlib.blake2s(text % key[::2], digest_size=8).digest() for key in keys]
    return np.frombuffer(b"".join(digests), "<i4").reshape(-1, 2)


def seeds_at(draws: Value, streams: Value) -> Value:
    """The two seeds of `scramble` for one draw, from streams of shape [parameters, targets, 2], in NumPy or PyTorch."""
    swapped = streams[..., ::-1] if isinstance(streams, np.ndarray) else streams.flip(-1)
    return scramble(draws[:, None, None], streams, swapped)


def scramble(counter: Value, first_seed: Value, second_seed: Value) -> Value:
    """A counter-based generator on int32, whose arithmetic wraps. The masks undo the sign extension of `>>`."""
    bits = counter + first_seed
    # With the first seed alone, every stream would be a shifted copy of one sequence.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * 0x21F0AAAD + second_seed
    bits = (bits ^ ((bits >> 15) & 0x1FFFF)) * 0x735A2D97
    return bits ^ ((bits >> 16) & 0xFFFF)


def _noise(values: Tensor, seeds: Tensor) -> Tensor:
    """Sixteen random bits for each value. Values `2i` and `2i + 1` take the low and the high half of word `i`."""
    indices = torch.arange(values.size(0), device=values.device)
    words: Tensor = scramble((indices >> 1).int(), seeds[0], seeds[1])
    return torch.where((indices & 1) == 0, words, words >> 16) & 0xFFFF


class AdamCoefficients(NamedTuple):
    grad_factor: Value
    l2_penalty: Value
    weight_factor: Value
    one_minus_beta1: Value
    beta2: Value
    one_minus_beta2: Value
    root_of_correction2: Value
    eps: Value
    step_size: Value
    largest_ratio: Value


class SgdCoefficients(NamedTuple):
    grad_factor: Value
    l2_penalty: Value
    momentum: Value
    one_minus_dampening: Value
    is_first: Value
    is_nesterov: Value
    lr: Value


class AdamSettings(NamedTuple):
    """Each is a float, or an fp32 number on the device. The step is skipped unless `found_inf` is zero."""

    found_inf: Value
    grad_factor: Value
    sign: Value
    l2_penalty: Value
    lr: Value
    beta1: Value
    beta2: Value
    eps: Value
    weight_decay: Value

    def at(self, step: Value) -> AdamCoefficients:
        # By Cauchy-Schwarz, no gradients bring the first moment above `largest_ratio` times the root of the second.
        # If the first outlasts that root, the margin is negative and there is no bound.
        margin = 1 - self.beta1**2 / (self.beta2 + TINY)
        return AdamCoefficients(
            grad_factor=self.grad_factor * self.sign,
            l2_penalty=self.l2_penalty,
            weight_factor=1 - self.lr * self.weight_decay,
            one_minus_beta1=1 - self.beta1,
            beta2=self.beta2,
            one_minus_beta2=1 - self.beta2,
            root_of_correction2=(1 - self.beta2**step) ** 0.5,
            eps=self.eps,
            step_size=self.lr / (1 - self.beta1**step),
            largest_ratio=(1 - self.beta1) / ((1 - self.beta2) * (margin + abs(margin)) / 2 + TINY) ** 0.5,
        )


class SgdSettings(NamedTuple):
    found_inf: Value
    grad_factor: Value
    sign: Value
    l2_penalty: Value
    lr: Value
    momentum: Value
    dampening: Value
    is_nesterov: Value

    def at(self, step: Value) -> SgdCoefficients:
        return SgdCoefficients(
            grad_factor=self.grad_factor * self.sign,
            l2_penalty=self.l2_penalty,
            momentum=self.momentum,
            one_minus_dampening=1 - self.dampening,
            is_first=step == 1,
            is_nesterov=self.is_nesterov,
            lr=self.lr,
        )


Settings = AdamSettings | SgdSettings


def advance(
    settings: Settings, steps: Sequence[Tensor], draws: Sequence[Tensor], streams: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Count one more step on the device, unless it is skipped. Return its seeds, its coefficients, and which it is."""
    counts = torch.stack(list(steps)).double() + 1
    wide = type(settings)(*[v.double() if isinstance(v, Tensor) else counts.new_full((), v) for v in settings])
    is_taken = wide.found_inf == 0
    coefficients = torch.stack([value.double().expand_as(counts) for value in wide.at(counts)], dim=1).float()
    seeds = seeds_at(torch.stack(list(draws)) + 1, streams) if draws else streams
    for counters in filter(None, (steps, draws)):
        torch._foreach_add_(list(counters), is_taken.to(counters[0].dtype), alpha=1)
    return seeds, coefficients, is_taken


def adam(
    ops: Any, coefficients: Sequence[Value], grad: Value, weight: Value, *moments: Value, is_bounded: bool = False
) -> Sequence[Value]:
    """If `is_bounded`, the first moment is held to what exact moments could reach, and so is the step.

    In 4 bits, a quiet value beside an outlier is now and then rounded up to hundreds of times its size.
    """
    c = AdamCoefficients(*coefficients)
    grad = _penalized(ops, grad * c.grad_factor, weight, c.l2_penalty)
    exp_avg = _lerp(ops, moments[0], grad, c.one_minus_beta1)
    exp_avg_sq = ops.addcmul(moments[1] * c.beta2, c.one_minus_beta2 * grad, grad)
    # Only AMSGrad has a third moment, and divides by that.
    squares = (exp_avg_sq, *[ops.maximum(peak, exp_avg_sq) for peak in moments[2:]])
    root = ops.sqrt(squares[-1])
    if is_bounded:
        bound = root * c.largest_ratio
        exp_avg = ops.where(exp_avg > bound, bound, ops.where(exp_avg < -bound, -bound, exp_avg))
    denominator = root / c.root_of_correction2 + c.eps
    return weight * c.weight_factor - c.step_size * exp_avg / denominator, exp_avg, *squares


def sgd(ops: Any, coefficients: Sequence[Value], grad: Value, weight: Value, *moments: Value) -> Sequence[Value]:
    c = SgdCoefficients(*coefficients)
    grad = _penalized(ops, grad * c.grad_factor, weight, c.l2_penalty)
    if moments:
        buffer = ops.where(c.is_first > 0, grad, ops.addcmul(moments[0] * c.momentum, c.one_minus_dampening, grad))
        grad = ops.where(c.is_nesterov > 0, ops.addcmul(grad, buffer, c.momentum), buffer)
        moments = (buffer,)
    return ops.addcmul(weight, grad, -c.lr), *moments


def average(ops: Any, coefficients: Sequence[Value], weight: Value, mean: Value) -> Sequence[Value]:
    """Move by a share of the difference. Not `decay * mean + ...`: fp32 holds 0.9999 badly enough to bias the result.

    At that decay, a weight within 0.06% of its mean would move it by less than half a gap, and so never. A dither that
    sweeps evenly over one gap makes the rounding right on average.
    """
    share, dither = coefficients
    exponent = mean.view(ops.int32) & INFINITY
    move = ops.addcmul((weight - mean) * share, exponent.view(ops.float32), dither)
    return (mean + ops.where(exponent < INFINITY, move, 0.0),)  # In a learned mask, inf - inf would give NaN.


def copy(ops: Any, coefficients: Sequence[Value], source: Value, target: Value) -> Sequence[Value]:
    # Arithmetic only gives NaNs that show in their high 16 bits, and the kernel's rounding relies on that.
    return (ops.where(source.isnan(), math.nan, source),)


def _penalized(ops: Any, grad: Value, weight: Value, l2_penalty: Value) -> Value:
    # A weight may be infinite, as in a learned mask, and zero times that is NaN.
    return ops.where(l2_penalty > 0, ops.addcmul(grad, weight, l2_penalty), grad)


def _lerp(ops: Any, start: Value, end: Value, fraction: Value) -> Value:
    """Interpolate from the nearer end, so that a fraction of 1 gives `end` exactly."""
    is_near_start = fraction < 0.5
    nearer = ops.where(is_near_start, start, end)
    return ops.addcmul(nearer, ops.where(is_near_start, fraction, fraction - 1), end - start)


RULES: dict[str, Callable[..., Sequence[Value]]] = {
    "adam": adam,
    "bounded_adam": partial(adam, is_bounded=True),
    "sgd": sgd,
    "average": average,
    "copy": copy,
}
COEFFICIENT_COUNTS = {
    "adam": len(AdamCoefficients._fields),
    "bounded_adam": len(AdamCoefficients._fields),
    "sgd": len(SgdCoefficients._fields),
    "average": 2,
    "copy": 0,
}
