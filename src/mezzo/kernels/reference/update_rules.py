"""The arithmetic of each step, in fp32, written once for the reference and the kernel.

A rule is `(ops, coefficients, source, *targets) -> new targets`, where `ops` is `torch` or `lanes`. The order of
operations, and which of them are fused by `addcmul`, follow PyTorch's fused CPU kernels, so that the bits agree.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A tensor in the reference, and a `lanes.Value` in the kernel. Coefficients start as Python floats.
Value = Any
Rule = Callable[..., Sequence[Value]]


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


RULES: dict[str, Rule] = {"adam": adam, "sgd": sgd, "copy": copy}
COEFFICIENT_COUNTS = {"adam": len(AdamCoefficients._fields), "sgd": len(SgdCoefficients._fields), "copy": 0}
