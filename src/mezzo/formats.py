"""The ways in which fp32 values are stored."""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

# Parts of an fp32 bit pattern. Patterns of one sign are ordered as their values are.
MAGNITUDE = 0x7FFFFFFF
SIGN = ~MAGNITUDE
INFINITY = 0x7F800000
NAN = 0x7FC00000

BLOCK = 128
# At this shift four codes remain to an octave. With fewer, rounding noise in a second moment would enlarge steps.
MAX_SHIFT = 5


class Packed(NamedTuple):
    """A moment in 8 bits: uint8 codes, and an int16 pair `(base, shift)` for each 128 of them in row-major order.

    Code 0 is zero, and any other code `c` is the bf16 number with the bit pattern `(base + c) << shift`. In a signed
    moment, `c` is the low seven bits and the eighth is the sign.

    A block takes the least shift that spans its non-zero values. Every block's values thus lie on one fixed grid or a
    coarser part of it, so a slowly changing moment is seldom moved by rounding. A scale that followed the block's
    maximum would add noise at every step, and a second moment remembers a thousand of them.
    """

    codes: Tensor
    scales: Tensor


class Format(IntEnum):
    FP32 = 0
    # Rounded stochastically when written.
    BF16 = 1
    # The nearest bf16, and the difference between the two bit patterns.
    SPLIT = 2
    SIGNED = 3
    UNSIGNED = 4


class Part(NamedTuple):
    """One of the tensors that make up a format."""

    dtype: torch.dtype
    # Scales have two numbers for each block. Everything else has one for each value.
    is_scales: bool = False

    @property
    def block_bytes(self) -> int:
        return (2 if self.is_scales else BLOCK) * self.dtype.itemsize


_PACKED_PARTS = (Part(torch.uint8), Part(torch.int16, is_scales=True))
PARTS = {
    Format.FP32: (Part(torch.float32),),
    Format.BF16: (Part(torch.bfloat16),),
    Format.SPLIT: (Part(torch.bfloat16), Part(torch.int16)),
    Format.SIGNED: _PACKED_PARTS,
    Format.UNSIGNED: _PACKED_PARTS,
}
STOCHASTIC = frozenset({Format.BF16, Format.SIGNED, Format.UNSIGNED})


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def largest_code(signed: bool) -> int:
    return 0x7F if signed else 0xFF
