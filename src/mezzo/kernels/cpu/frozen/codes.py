"""Emitted code that reads a packed matrix: a block in the order of its columns, or a register of codes in any order."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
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
    """The blocks that fill one register. A lane belongs to the same block in all of their vectors.

    A dot product may take its terms in any order, so the inputs are shuffled once, and the many weights never.
    """

    blocks: int
    columns: list[list[int]]
    """For each value of each vector."""
    decode: Callable[[Value], list[Value]]
    """From the register of codes to vectors of fp32 or of bf16 pairs, which are yet to be scaled."""
    unit: float = 1
    """What a decoded 1 stands for. The inputs are multiplied by it."""

    def read_scales(self, address: Value) -> Value:
        width = simd.vector_width()
        scales = simd.load(address, I16, self.blocks)
        order = [index for lane in range(width) for index in (self.blocks, lane * self.blocks // width)]
        return simd.shuffle(scales, simd.zeros(address, I16, self.blocks), order).view(F32, width)


def group(bits: int, in_pairs: bool) -> Group:
    """`in_pairs` allows AVX-512 bf16, which halves the work in 4 bits."""
    lanes = range(simd.vector_width())
    blocks = len(lanes) // bits
    if bits == 8:
        return Group(blocks, [[4 * lane + byte for lane in lanes] for byte in range(4)], _convert_bytes, 2.0**-24)
    if in_pairs:
        columns = [[_column(2 * word + place // 2, place % 2) for word in range(32)] for place in range(4)]
        return Group(blocks, columns, _permute_pairs)
    if len(lanes) == 16:
        columns = [[_column(4 * lane + place // 2, place % 2) for lane in lanes] for place in range(8)]
        return Group(blocks, columns, _permute_levels)
    starts = [(first, side) for side in (0, 1) for first in (0, 1, 8, 9)]
    columns = [[_column(first + lane // 4 * 16 + lane % 4 * 2, side) for lane in lanes] for first, side in starts]
    return Group(blocks, columns, _shuffle_levels)


def _column(byte: int, side: int) -> int:
    """Of the 4-bit code in the low or the high half of a byte."""
    return byte // _HALF_BLOCK * BLOCK + side * _HALF_BLOCK + byte % _HALF_BLOCK


def _convert_bytes(words: Value) -> list[Value]:
    """One shuffle moves a code to the top of its lane, where it needs no extension of its sign."""
    size = 4 * simd.vector_width()
    codes = words.view(I8, size)
    orders = [[index - 3 + byte if index % 4 == 3 else size for index in range(size)] for byte in range(4)]
    return [
        _as_floats(simd.shuffle(codes, simd.zeros(codes, I8, size), order).view(I32, size // 4)) for order in orders
    ]


def _permute_pairs(words: Value) -> list[Value]:
    """An int8 is exact in bf16. The permute reads 5 bits of an index, so the levels are there twice."""
    levels = _constants(words, I16, _bf16_levels(np.int16) * 2)
    name = "llvm.x86.avx512.permvar.hi.512"
    indices = [words.shift_unsigned(shift).view(I16, 32) for shift in range(0, 16, 4)]
    return [simd.intrinsic(name, levels.raw.type, levels, each) for each in indices]


def _bf16_levels(word: type) -> list[int]:
    """Their bits. NumPy is out of the reach of any mode that the first call runs under."""
    bits: list[int] = np.array(LEVELS, np.float32).view(np.int16)[1::2].copy().view(word).tolist()
    return bits


def _permute_levels(words: Value) -> list[Value]:
    """AVX-512 holds the levels in one register, and its permute reads only the low 4 bits of an index."""
    levels = _constants(words, F32, LEVELS)
    name = "llvm.x86.avx512.permvar.sf.512"
    return [simd.intrinsic(name, levels.raw.type, levels, words.shift_unsigned(shift)) for shift in range(0, 32, 4)]


def _shuffle_levels(words: Value) -> list[Value]:
    """AVX2 looks up only bytes. Two look-ups give a level in bf16, which holds all its bits."""
    vectors = []
    for indices in _nibbles(words.view(I8, 32)):
        low, high = (_look_up(_bf16_levels(np.int8)[byte::2], indices) for byte in (0, 1))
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
