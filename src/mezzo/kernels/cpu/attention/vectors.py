"""Vectors of 32 lanes as numba values, and the instructions on them.

With AVX-512, `Floats` holds fp32 in two registers, and `Halves` holds bf16 in one. Addresses and strides are integers,
in bytes. An `@instruction` is written with `simd`, and called from code that numba compiles.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from numba import types
from numba.extending import lower_builtin, models, register_jitable, register_model, type_callable

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.eligibility import multiplies_pairs
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, LANES, Value
from mezzo.kernels.cpu.threads import Kernel
from mezzo.kernels.reference.attention import HASH_MULTIPLIERS, HASH_SHIFTS

# Without it, generic code stands in for the few instructions that only it has.
HAS_AVX512_BF16 = multiplies_pairs()
REGISTER_LANES = 16
FLOATS_BYTES = 4 * LANES
HALVES_BYTES = 2 * LANES

# 2**x on [0, 1], highest power first. It is exact at 0, and its relative error is below 3e-6.
_EXP2_COEFFICIENTS = (0.013426684, 0.052242474, 0.24128021, 0.69304484, 1.0)
# Smaller weights become zero: they add nothing beside the largest, which is 1, and subnormals are slow.
_SMALLEST_EXPONENT = -100.0
# Added to a small whole number, this leaves that number and fp32's exponent bias in the low bits.
_INTO_LOW_BITS = 2.0**23 + 127

# A `Floats`, `Halves` or `Words` inside compiled code.
Vector = Any
Function = TypeVar("Function", bound=Callable[..., Any])


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: simd.Type) -> None:
        self.element = element
        super().__init__(f"Vector[{element}]")


class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        super().__init__(manager, vector, simd.shaped(vector.element, LANES))


register_model(_VectorType)(_VectorModel)
Floats = _VectorType(F32)
Halves = _VectorType(I16)
Words = _VectorType(I32)
Int = types.int64
Float = types.float32
Void = types.void


def kernel(task: Callable[[Any, int, int], None]) -> Kernel:
    task.__name__ += "_avx512" if HAS_AVX512_BF16 else "_generic"  # numba caches by name, and one CPU can run both.
    return Kernel(task)


def compiled(function: Function) -> Function:
    """Make a Python function callable from a kernel."""
    return cast(Function, register_jitable(error_model="numpy", no_cfunc_wrapper=True)(function))


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Value | None]], Callable[..., Any]]:
    """Make a function that emits code callable from a kernel, with these numba types."""

    def register(emit: Callable[..., Value | None]) -> Callable[..., Any]:
        type_callable(emit)(lambda context: functools.wraps(emit)(lambda *given: result(*parameters)))
        _lower(emit, *parameters)
        return emit

    return register


def _lower(emit: Callable[..., Value | None], *parameters: Any) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(*(Value(builder, raw) for raw in arguments))
        return None if result is None else result.raw

    lower_builtin(emit, *parameters)(lower)


for _operator in (operator.add, operator.sub, operator.mul):
    type_callable(_operator)(lambda context: lambda a, b: Floats if a == b == Floats else None)
    _lower(_operator, Floats, Floats)


def _first_lanes(count: Value) -> Value:
    return simd.arange(count.constant(0, I32), LANES) < count.to(I32)


def _load_first(address: Value, count: Value, element: simd.Type) -> Value:
    """Read `count` elements and pad with zeros. Memory beyond them is not touched."""
    if HAS_AVX512_BF16:
        return simd.masked_load(address, element, _first_lanes(count))
    # AVX2 has no masks for 8 or 16 bits, so LLVM would branch on every lane.
    item_bytes = element.width // 8
    return simd.load(simd.readable(address, LANES * item_bytes, count * item_bytes), element, LANES)


@instruction(Floats, Float)
def splat(scalar: Value) -> Value:
    return scalar.broadcast(LANES)


@instruction(Floats, Int)
def load(address: Value) -> Value:
    return simd.load(address, F32, LANES)


@instruction(Float, Int)
def load_scalar(address: Value) -> Value:
    return simd.load(address, F32)


@instruction(Floats, Int, Int)
def load_first_floats(address: Value, count: Value) -> Value:
    return _load_first(address, count, I32).view(F32)


@instruction(Halves, Int, Int)
def load_first_halves(address: Value, count: Value) -> Value:
    return _load_first(address, count, I16)


@instruction(Floats, Int, Int)
def load_first_flags(address: Value, count: Value) -> Value:
    """Read booleans as their logarithms: 0 for true and -inf for false."""
    return simd.where(_load_first(address, count, I8).equals(0), -math.inf, simd.zeros(address, F32, LANES))


@instruction(Void, Int, Floats)
def store(address: Value, floats: Value) -> None:
    simd.store(address, floats)


@instruction(Void, Int, Halves)
def store_halves(address: Value, bits: Value) -> None:
    simd.store(address, bits)


@instruction(Void, Int, Halves, Int)
def store_first_halves(address: Value, bits: Value, count: Value) -> None:
    if HAS_AVX512_BF16:
        simd.masked_store(address, bits, _first_lanes(count))
    else:
        simd.store_first(address, bits, count * 2)


@instruction(Void, Int, Halves, Halves)
def store_pairs(address: Value, even: Value, odd: Value) -> None:
    simd.store(address, simd.interleave(even, odd))


@instruction(Halves, Floats)
def narrow(floats: Value) -> Value:
    """Round to the nearest bf16, ties to even."""
    return halves.narrow_avx512(*floats.split(2)) if HAS_AVX512_BF16 else halves.narrow(floats, torch.bfloat16)


@instruction(Floats, Halves)
def widen(bits: Value) -> Value:
    return halves.widen(bits, torch.bfloat16)


@instruction(Floats, Floats, Floats)
def maximum(candidate: Value, best: Value) -> Value:
    """The larger of each two lanes. A NaN candidate is passed over."""
    return simd.where(candidate > best, candidate, best)


@instruction(Floats, Floats)
def reciprocal_or_zero(floats: Value) -> Value:
    return simd.where(floats.equals(0), floats, floats.constant(1) / floats)


@instruction(Floats, Floats, Int)
def hide_first(scores: Value, count: Value) -> Value:
    return simd.where(_first_lanes(count), -math.inf, scores)


@instruction(Floats, Floats)
def exp(floats: Value) -> Value:
    """e**x for x <= 0. It gives 0 for -inf and keeps NaN."""
    exp2 = _exp2_avx512 if HAS_AVX512_BF16 else _exp2
    low, high = (floats * math.log2(math.e)).split(2)
    return simd.shuffle(exp2(low), exp2(high), range(LANES))


def _exp2(exponent: Value) -> Value:
    """A polynomial in the exponent's fraction, scaled by its whole part."""
    whole = simd.floor(exponent)
    scale = ((whole + _INTO_LOW_BITS).view(I32) << 23).view(F32)
    power = _polynomial(exponent - whole) * scale
    return simd.where(~(exponent < _SMALLEST_EXPONENT), power, 0.0)


def _exp2_avx512(exponent: Value) -> Value:
    zero = simd.zeros(exponent, F32, REGISTER_LANES)
    round_down_quietly = exponent.constant(9, I32)
    current_rounding = exponent.constant(4, I32)
    every_lane = exponent.constant(-1, I16)
    operands = (exponent, round_down_quietly, zero, every_lane, current_rounding)
    power = _polynomial(simd.intrinsic("llvm.x86.avx512.mask.reduce.ps.512", zero.raw.type, *operands))
    is_kept = ~(exponent < _SMALLEST_EXPONENT)
    mask = Value(zero.builder, zero.builder.bitcast(is_kept.raw, I16))
    # scalef multiplies by 2**floor(exponent).
    operands = (power, exponent, zero, mask, current_rounding)
    return simd.intrinsic("llvm.x86.avx512.mask.scalef.ps.512", zero.raw.type, *operands)


def _polynomial(fraction: Value) -> Value:
    power, *coefficients = (fraction.constant(number).broadcast(REGISTER_LANES) for number in _EXP2_COEFFICIENTS)
    for coefficient in coefficients:
        power = simd.addcmul(coefficient, power, fraction)
    return power


@instruction(Words, Int)
def hash_from(start: Value) -> Value:
    """The hashes of `reference.kept` for 32 consecutive positions."""
    return _hash(simd.arange(start.to(I32), LANES))


@instruction(Floats, Words, Int, Int)
def kept(query_hashes: Value, seeded_key: Value, threshold: Value) -> Value:
    """1 for the queries that keep this key under dropout, and 0 for those that drop it."""
    bits = _hash(query_hashes ^ _hash(seeded_key.to(I32)))
    return simd.where(~bits.is_below(threshold.to(I32)), 1.0, simd.zeros(bits, F32, LANES))


def _hash(words: Value) -> Value:
    for shift, multiplier in zip(HASH_SHIFTS, HASH_MULTIPLIERS, strict=False):
        words = (words ^ words.shift_unsigned(shift)) * multiplier
    return words ^ words.shift_unsigned(HASH_SHIFTS[-1])
