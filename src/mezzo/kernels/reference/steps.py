"""Optimiser steps in plain PyTorch. The update rules and the rounding noise are shared with the CPU kernel.

A rule is `(ops, coefficients, source, *targets) -> new targets` in fp32, where `ops` is `torch` or `cpu.simd`. The
order of operations, and which are fused by `addcmul`, follow PyTorch's fused CPU kernels, so that the bits agree.
"""

import hashlib
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.formats import Format

# A tensor in the reference, and a `simd.Value` in the kernel. Coefficients start as Python floats.
Value = Any

_TWO_WORDS = struct.Struct("<2i")


def apply(rule: str, formats: Sequence[Format], tensors: Sequence[Tensor], seeds: Tensor, coefficients: Tensor) -> None:
    """Decode the source and the targets, apply the rule, and encode the targets in place. Tensors are flattened."""
    operands = []
    start = 0
    for stored in formats:
        operands.append((stored, tensors[start : start + len(stored.parts)]))
        start += len(stored.parts)
    results = RULES[rule](torch, coefficients.unbind(), *[stored.decode(*parts) for stored, parts in operands])
    for index, (stored, parts) in enumerate(operands[1:]):
        values = results[index]
        if stored.is_stochastic:
            encoded = stored.encode(values, _noise(values, seeds[2 * index : 2 * index + 2]))
        else:
            encoded = stored.encode(values)
        for part, new in zip(parts, encoded, strict=True):
            part.copy_(new)


class Key(NamedTuple):
    """What the random bits for one parameter in one step depend on."""

    seed: int
    step: int
    parameter: int


def seeds_of(key: Key, stream: int) -> tuple[int, ...]:
    """The two int32 seeds of `scramble`."""
    return _TWO_WORDS.unpack(hashlib.blake2s(b"%d %d %d %d" % (*key, stream), digest_size=8).digest())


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


class SgdCoefficients(NamedTuple):
    grad_factor: Value
    l2_penalty: Value
    momentum: Value
    one_minus_dampening: Value
    is_first: Value
    is_nesterov: Value
    lr: Value


def adam(ops: Any, coefficients: Sequence[Value], grad: Value, weight: Value, *moments: Value) -> Sequence[Value]:
    c = AdamCoefficients(*coefficients)
    grad = _penalized(ops, grad * c.grad_factor, weight, c.l2_penalty)
    exp_avg = _lerp(ops, moments[0], grad, c.one_minus_beta1)
    exp_avg_sq = ops.addcmul(moments[1] * c.beta2, c.one_minus_beta2 * grad, grad)
    # Only AMSGrad has a third moment, and divides by that.
    moments = (exp_avg, exp_avg_sq, *[ops.maximum(peak, exp_avg_sq) for peak in moments[2:]])
    denominator = ops.sqrt(moments[-1]) / c.root_of_correction2 + c.eps
    return weight * c.weight_factor - c.step_size * exp_avg / denominator, *moments


def sgd(ops: Any, coefficients: Sequence[Value], grad: Value, weight: Value, *moments: Value) -> Sequence[Value]:
    c = SgdCoefficients(*coefficients)
    grad = _penalized(ops, grad * c.grad_factor, weight, c.l2_penalty)
    if moments:
        buffer = ops.where(c.is_first > 0, grad, ops.addcmul(moments[0] * c.momentum, c.one_minus_dampening, grad))
        grad = ops.where(c.is_nesterov > 0, ops.addcmul(grad, buffer, c.momentum), buffer)
        moments = (buffer,)
    return ops.addcmul(weight, grad, -c.lr), *moments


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


RULES: dict[str, Callable[..., Sequence[Value]]] = {"adam": adam, "sgd": sgd, "copy": copy}
COEFFICIENT_COUNTS = {"adam": len(AdamCoefficients._fields), "sgd": len(SgdCoefficients._fields), "copy": 0}
