"""Emitted code that reads and writes bf16 and fp16, with the rounding of `Tensor.to`."""

import torch
from llvmlite import ir

from mezzo import hardware
from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import F32, I16, I32, Value

_BF16_NAN = 0x7FC0


def register_lanes() -> int:
    """How many fp32 values fit in one of this CPU's registers."""
    return 16 if "avx512_f" in hardware.cpu_features() else 8


def kernel_name(family: str, dtype: torch.dtype) -> str:
    return f"{family}_{hardware.Format.of(dtype)}_{register_lanes()}"


def widen(bits: Value, dtype: torch.dtype) -> Value:
    if dtype is torch.bfloat16:
        return (bits.to(I32) << 16).view(F32)
    wide = simd.shaped(F32, bits.lanes)
    return Value(bits.builder, bits.builder.fpext(bits.view(ir.HalfType()).raw, wide))


def narrow(values: Value, dtype: torch.dtype) -> Value:
    """The bits of the nearest 16-bit number, ties to even."""
    if dtype is torch.bfloat16:
        bits = values.view(I32)
        rounded = (bits + 0x7FFF + (bits.shift_unsigned(16) & 1)).shift_unsigned(16)
        return simd.where(values.isnan(), _BF16_NAN, rounded).to(I16)
    half = simd.shaped(ir.HalfType(), values.lanes)
    return Value(values.builder, values.builder.fptrunc(values.raw, half)).view(I16)


def load_first(address: Value, dtype: torch.dtype, count: int, valid: Value) -> Value:
    """Widen `count` values, of which only `valid` exist. Zeros fill up the rest."""
    return widen(simd.load(simd.readable(address, 2 * count, valid * 2), I16, count), dtype)


def store_first(address: Value, values: Value, dtype: torch.dtype, valid: Value) -> None:
    """Round, and write no more than `valid` values."""
    simd.store_first(address, narrow(values, dtype), valid * 2)
