"""Emitted code that reads and writes bf16 and fp16, with the rounding of `Tensor.to`.

AVX-512 bf16 multiplies *pairs*: 32-bit words that hold two bf16 values, neighbours along the axis that is summed.
"""

import torch

from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import F16, F32, I16, I32, Value

_BF16_NAN = 0x7FC0


def widen(bits: Value, dtype: torch.dtype) -> Value:
    if dtype is torch.bfloat16:
        return (bits.to(I32) << 16).view(F32)
    wide = simd.shaped(F32, bits.lanes)
    return Value(bits.builder, bits.builder.fpext(bits.view(F16).raw, wide))


def narrow(values: Value, dtype: torch.dtype) -> Value:
    """The bits of the nearest 16-bit number, ties to even."""
    if dtype is torch.bfloat16:
        bits = values.view(I32)
        rounded = (bits + 0x7FFF + (bits.shift_unsigned(16) & 1)).shift_unsigned(16)
        return simd.where(values.isnan(), _BF16_NAN, rounded).to(I16)
    half = simd.shaped(F16, values.lanes)
    return Value(values.builder, values.builder.fptrunc(values.raw, half)).view(I16)


def load_first(address: Value, dtype: torch.dtype, count: int, valid: Value) -> Value:
    """Widen `count` values, of which only `valid` exist. The rest are zeros."""
    return widen(simd.load(simd.readable(address, 2 * count, valid * 2), I16, count), dtype)


def store_first(address: Value, values: Value, dtype: torch.dtype, valid: Value) -> None:
    """Round, and write no more than `valid` values."""
    simd.store_first(address, narrow(values, dtype), valid * 2)


def narrow_avx512(low: Value, high: Value) -> Value:
    """Two registers of fp32 as one of bf16, rounded to the nearest, ties to even."""
    return simd.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", simd.shaped(I16, 32), high, low)


def dot_pairs_avx512(sums: Value, first: Value, second: Value) -> Value:
    """Add to each fp32 lane the dot product of that lane's two pairs."""
    return simd.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.raw.type, sums, first, second)
