"""The exponential of softmax: a polynomial for the fraction of its base-2 exponent, scaled by the whole part."""

import math

from mezzo.kernels.cpu.attention import vectors
from mezzo.kernels.cpu.attention.vectors import (
    FLOATS,
    I16,
    I32,
    LANES,
    REGISTER,
    Builder,
    Floats,
    Value,
    call,
    constant,
)

# 2**x on [0, 1], highest power first. It is exact at 0, and its relative error is below 3e-6.
_COEFFICIENTS = (0.013426684, 0.052242474, 0.24128021, 0.69304484, 1.0)
# Smaller weights become zero: they add nothing beside the largest, which is 1, and subnormals are slow.
_SMALLEST_EXPONENT = -100.0
_ROUND_DOWN_QUIETLY, _CURRENT_ROUNDING, _EVERY_LANE = I32(9), I32(4), I16(-1)
# Added to a small whole number, this leaves that number and fp32's exponent bias in the low bits.
_INTO_LOW_BITS = 2.0**23 + 127


@vectors.instruction(Floats, Floats)
def exp(builder: Builder, floats: Value) -> Value:
    """e**x for x <= 0. It gives 0 for -inf and keeps NaN."""
    exp2 = _exp2_with_avx512 if vectors.HAS_UNIT else _exp2
    low, high = vectors.split(builder, builder.fmul(floats, constant(FLOATS, math.log2(math.e))))
    return vectors.shuffle(builder, exp2(builder, low), exp2(builder, high), range(LANES))


def _exp2(builder: Builder, exponent: Value) -> Value:
    whole = call(builder, "llvm.floor.v16f32", REGISTER, exponent)
    biased = builder.bitcast(builder.fadd(whole, constant(REGISTER, _INTO_LOW_BITS)), vectors.REGISTER_WORDS)
    scale = builder.bitcast(builder.shl(biased, constant(vectors.REGISTER_WORDS, 23)), REGISTER)
    power = builder.fmul(_polynomial(builder, builder.fsub(exponent, whole)), scale)
    return builder.select(_matters(builder, exponent), power, REGISTER(None))


def _exp2_with_avx512(builder: Builder, exponent: Value) -> Value:
    zero = REGISTER(None)
    arguments = (exponent, _ROUND_DOWN_QUIETLY, zero, _EVERY_LANE, _CURRENT_ROUNDING)
    power = _polynomial(builder, call(builder, "llvm.x86.avx512.mask.reduce.ps.512", REGISTER, *arguments))
    # scalef multiplies by 2**floor(exponent).
    arguments = (power, exponent, zero, builder.bitcast(_matters(builder, exponent), I16), _CURRENT_ROUNDING)
    return call(builder, "llvm.x86.avx512.mask.scalef.ps.512", REGISTER, *arguments)


def _polynomial(builder: Builder, fraction: Value) -> Value:
    power, *coefficients = (constant(REGISTER, coefficient) for coefficient in _COEFFICIENTS)
    for coefficient in coefficients:
        power = call(builder, "llvm.fma.v16f32", REGISTER, power, fraction, coefficient)
    return power


def _matters(builder: Builder, exponent: Value) -> Value:
    return builder.fcmp_unordered(">=", exponent, constant(REGISTER, _SMALLEST_EXPONENT))
