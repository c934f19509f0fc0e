"""Emitted code for a CPU with AVX-512 bf16, which multiplies pairs: 32-bit words of two neighbours along a sum."""

from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import F32, I1, I16, I32, Value

# In one register.
WORDS, VALUES = 16, 32


def multiply_add(sums: Value, pairs: Value, pair: Value) -> Value:
    """Add to each fp32 lane the two products of its pair with this one."""
    return simd.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", sums.raw.type, sums, pairs, pair.spread(WORDS))


def narrow(first: Value, second: Value) -> Value:
    """Two registers of fp32 as one of bf16, rounded to the nearest, ties to even."""
    return simd.intrinsic("llvm.x86.avx512bf16.cvtne2ps2bf16.512", simd.shaped(I16, VALUES), second, first)


def widen(values: Value) -> list[Value]:
    return [(half.to(I32) << 16).view(F32) for half in values.split(2)]


def interleave(even: Value, odd: Value) -> Value:
    """Two steps of 32 sums, as their pairs."""
    return simd.shuffle(even, odd, [lane + side for lane in range(VALUES) for side in (0, VALUES)]).view(I32, VALUES)


def first_lanes(count: Value) -> Value:
    """A mask, as the bits of an integer."""
    return (count.constant(1) << simd.minimum(simd.maximum(count, 0), VALUES)) - 1


def load(address: Value, mask: Value) -> Value:
    """Zeros where the mask is clear, and that memory is not touched."""
    nothing = simd.zeros(address, I16, VALUES)
    return simd.intrinsic("llvm.masked.load.v32i16.p0", nothing.raw.type, *_access(address, mask), nothing)


def store(address: Value, values: Value, mask: Value) -> None:
    simd.intrinsic("llvm.masked.store.v32i16.p0", simd.VOID, values, *_access(address, mask))


def _access(address: Value, mask: Value) -> tuple[Value, Value, Value]:
    pointer = address.builder.inttoptr(address.raw, simd.shaped(I16, VALUES).as_pointer())
    return Value(address.builder, pointer), Value(address.builder, I32(1)), mask.to(I32).view(I1, VALUES)
