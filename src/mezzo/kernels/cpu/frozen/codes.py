"""Emitted code that reads a packed matrix: a block in the order of its columns, or a register of codes in any order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mezzo.kernels.cpu import halves, simd
from mezzo.kernels.cpu.simd import F32, I8, I16, I32, Value
from mezzo.kernels.reference.frozen import BLOCK, LEVELS

_HALF_BLOCK = BLOCK // 2


class Matrix(NamedTuple):
    """Integers in Python, and emitted values inside a kernel. Codes and scales are contiguous."""

    codes: Any
    scales: Any
    blocks: Any
    """In each row."""

    def locate(self, bits: int, row: Value, block: Value) -> tuple[Value, Value]:
        """The addresses of a block's codes and of its scale."""
        index = row * self.blocks + block
        return self.codes + index * (BLOCK * bits // 8), self.scales + index * 2


class Group(NamedTuple):
    """Neighbouring blocks that are decoded at once. A lane belongs to the same block in all of their vectors.

    A dot product may take its terms in any order, so the inputs are shuffled once, and the many weights never.
    """

    blocks: int
    columns: list[list[int]]
    """For each lane of each vector."""
    decode: Callable[[Value], list[Value]]
    """From the codes' address to fp32 vectors, which are yet to be scaled."""

    def read_scales(self, address: Value) -> Value:
        scales = simd.load(address, I16, self.blocks)
        lanes = [index for column in self.columns[0] for index in (self.blocks, column // BLOCK)]
        return simd.shuffle(scales, simd.zeros(address, I16, self.blocks), lanes).view(F32, len(self.columns[0]))


def group(bits: int) -> Group:
    width = simd.vector_width()
    if bits == 8:
        return Group(1, [list(range(first, first + width)) for first in range(0, BLOCK, width)], _convert_bytes)
    if width == 16:
        columns = [[_column(4 * lane + place // 2, place % 2) for lane in range(width)] for place in range(8)]
        return Group(4, columns, _permute_levels)
    starts = [(first, side) for side in (0, 1) for first in (0, 1, 8, 9)]
    columns = [[_column(first + lane // 4 * 16 + lane % 4 * 2, side) for lane in range(8)] for first, side in starts]
    return Group(2, columns, _shuffle_levels)


def _column(byte: int, side: int) -> int:
    """Of the 4-bit code in the low or the high half of a byte."""
    return byte // _HALF_BLOCK * BLOCK + side * _HALF_BLOCK + byte % _HALF_BLOCK


def _convert_bytes(address: Value) -> list[Value]:
    width = simd.vector_width()
    return [_as_floats(simd.load(address + first, I8, width)) for first in range(0, BLOCK, width)]


def _permute_levels(address: Value) -> list[Value]:
    """AVX-512 holds the levels in one register, and its permute reads only the low 4 bits of an index."""
    words = simd.load(address, I32, 16)
    levels = _constants(address, F32, LEVELS)
    name = "llvm.x86.avx512.permvar.sf.512"
    return [simd.intrinsic(name, levels.raw.type, levels, words.shift_unsigned(shift)) for shift in range(0, 32, 4)]


def _shuffle_levels(address: Value) -> list[Value]:
    """AVX2 looks up only bytes. An int8 is exact in bf16, so two look-ups give all the bits of a level in fp32."""
    words = torch.tensor(LEVELS, dtype=torch.bfloat16, device="cpu").view(torch.int8).tolist()
    vectors = []
    for indices in _nibbles(simd.load(address, I8, 32)):
        low, high = (_look_up(words[byte::2], indices) for byte in (0, 1))
        for first in (0, 8):
            order = [half + first + byte + side for half in (0, 16) for byte in range(8) for side in (0, 32)]
            pairs = simd.shuffle(low, high, order).view(I32, 8)
            vectors += [(pairs << 16).view(F32), (pairs & -0x10000).view(F32)]
    return vectors


def read_block(bits: int, codes: Value, scale: Value) -> Value:
    """Its values in fp32, in which they are exact."""
    if bits == 8:
        numbers = simd.load(codes, I8, BLOCK)
    else:
        low, high = (_look_up(LEVELS, indices) for indices in _nibbles(simd.load(codes, I8, _HALF_BLOCK)))
        numbers = simd.shuffle(low, high, range(BLOCK))
    return _as_floats(numbers) * halves.widen(simd.load(scale, I16), torch.bfloat16)


def _nibbles(codes: Value) -> tuple[Value, Value]:
    return codes & 0xF, codes.shift_unsigned(4)


def _look_up(table: Sequence[int], indices: Value) -> Value:
    """Among 16 bytes, which each half of a register needs a copy of."""
    copies = 1 if indices.lanes == len(table) else 2
    name = "llvm.x86.ssse3.pshuf.b.128" if copies == 1 else "llvm.x86.avx2.pshuf.b"
    return simd.intrinsic(name, indices.raw.type, _constants(indices, I8, [*table] * copies), indices)


def _constants(beside: Value, element: simd.Type, numbers: Sequence[int]) -> Value:
    return Value(beside.builder, simd.shaped(element, len(numbers))([element(number) for number in numbers]))


def _as_floats(integers: Value) -> Value:
    return Value(integers.builder, integers.builder.sitofp(integers.raw, simd.shaped(F32, integers.lanes)))


def load_first(address: Value, dtype: torch.dtype, count: int, valid: Value) -> Value:
    """As `halves.load_first`, for fp32 too."""
    if dtype is torch.float32:
        return simd.load(simd.readable(address, 4 * count, valid * 4), F32, count)
    return halves.load_first(address, dtype, count, valid)


def store_first(address: Value, values: Value, dtype: torch.dtype, valid: Value) -> None:
    bits = values.view(I32) if dtype is torch.float32 else halves.narrow(values, dtype)
    simd.store_first(address, bits, valid * dtype.itemsize)
