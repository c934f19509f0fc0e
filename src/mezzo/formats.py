"""The ways to store an fp32 tensor. Each is a `Format`, whose encoder and decoder are plain PyTorch.

They define the bits that the fast kernels must read and write. A new format is one more value here, which the
reference kernel runs on any device as it is, and a case in `kernels.cpu.steps` and in `kernels.triton.formats`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Fields of an fp32 bit pattern. Patterns of one sign are ordered as their values are.
MAGNITUDE = 0x7FFFFFFF
SIGN = ~MAGNITUDE
INFINITY = 0x7F800000
NAN = 0x7FC00000

# The number of values that share their scales in an 8-bit format.
BLOCK = 128
# At this shift four codes remain to an octave. With fewer, rounding noise in a second moment would enlarge steps.
MAX_SHIFT = 5


class Part(NamedTuple):
    """One of the tensors that make up a format. It has `width` elements for every `span` values."""

    dtype: torch.dtype
    span: int = 1
    width: int = 1

    def numel(self, size: int) -> int:
        return -(-size // self.span) * self.width

    def nbytes(self, size: int) -> int:
        return self.numel(size) * self.dtype.itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Format:
    """A way to store a vector of fp32 values.

    Attributes:
        name: Names the kernels that are compiled for it.
        parts: The tensors that it stores.
        encode: From the values, and 16 random bits for each if it is stochastic, to what each part should hold.
            16-bit and 8-bit parts come as int32 bit patterns, for `copy_` to narrow.
        decode: From the parts to the values. A bf16 part may be given as its bit patterns.
        is_stochastic: Whether `encode` needs the random bits.
    """

    name: str
    parts: tuple[Part, ...]
    encode: Callable[..., Sequence[Tensor]] = dataclasses.field(repr=False)
    decode: Callable[..., Tensor] = dataclasses.field(repr=False)
    is_stochastic: bool = False

    def nbytes(self, size: int) -> int:
        """The bytes that `size` values take."""
        return sum(part.nbytes(size) for part in self.parts)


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


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def largest_code(signed: bool) -> int:
    return 0x7F if signed else 0xFF


def bf16_as_bits(tensor: Tensor) -> Tensor:
    """A bf16 tensor viewed as int16, and any other as it is."""
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


def _fp32_bits(values: Tensor) -> Tensor:
    # Rounding would turn some NaN patterns into infinity or zero.
    return torch.where(values.isnan(), NAN, values.view(torch.int32))


def _round(bits: Tensor, noise: Tensor, shift: Tensor | int) -> Tensor:
    """Drop the low `16 + shift` bits, and carry with a probability in proportion to them."""
    # Where more bits are dropped than the noise has, it is centred in the gap that it leaves.
    if isinstance(shift, Tensor) or shift:
        noise = ((2 * noise + 1) << shift) >> 1
    stays_finite = (bits & MAGNITUDE) < INFINITY - (0x10000 << shift)
    return torch.where(stays_finite, bits + noise, bits) >> (16 + shift)


def _encode_bf16(values: Tensor, noise: Tensor) -> tuple[Tensor]:
    return (_round(_fp32_bits(values), noise, 0),)


def _decode_bf16(rounded: Tensor) -> Tensor:
    return (bf16_as_bits(rounded).int() << 16).view(torch.float32)


def _encode_split(values: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest bf16, and the difference between the two bit patterns."""
    bits = _fp32_bits(values)
    weight = (bits + 0x8000) >> 16
    return weight, bits - (weight << 16)


def _decode_split(weight: Tensor, remainder: Tensor) -> Tensor:
    bits = bf16_as_bits(weight).int() << 16
    # A stale negative remainder under a weight of zero would wrap round to NaN.
    magnitude = ((bits & MAGNITUDE) + remainder).clamp(min=0)
    return (magnitude | (bits & SIGN)).view(torch.float32)


def _encode_8bit(values: Tensor, noise: Tensor, *, signed: bool) -> tuple[Tensor, Tensor]:
    bits = _fp32_bits(values)
    magnitude = bits & MAGNITUDE
    scales = _choose_scales(magnitude, largest_code(signed))
    base, shift = _scales_of_each(bits, scales)
    code = _round(magnitude, noise, shift) - base
    if signed:
        return code.clamp(min=0) | ((bits >> 24) & 0x80), scales
    return torch.where(magnitude > 0, code.clamp(min=1), 0), scales


def _decode_8bit(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    base, shift = _scales_of_each(codes, scales.int())
    code = codes.int() & largest_code(signed)
    bits = torch.where(code > 0, (base + code) << (16 + shift), 0)
    if signed:
        bits = bits | ((codes.int() << 24) & SIGN)
    return bits.view(torch.float32)


def _scales_of_each(values: Tensor, scales: Tensor) -> Sequence[Tensor]:
    return scales.t().repeat_interleave(BLOCK, dim=1)[:, : values.size(0)].unbind()


def _choose_scales(magnitude: Tensor, codes: int) -> Tensor:
    # Zeros fill the last block without changing its extremes.
    blocks = F.pad(magnitude, (0, -magnitude.size(0) % BLOCK)).view(-1, BLOCK)
    # The extremes as bf16 bit patterns, rounded outwards.
    top = (blocks.amax(1) + 0xFFFF) >> 16
    bottom = torch.where(blocks > 0, blocks, MAGNITUDE).amin(1) >> 16
    shift = torch.zeros_like(top)
    for trial in range(MAX_SHIFT):
        shift = shift + (-(-top >> trial) - (bottom >> trial) >= codes)
    return torch.stack([(-(-top >> shift) - codes).clamp(min=0), shift], dim=1)


def _eight_bit(name: str, signed: bool) -> Format:
    parts = (Part(torch.uint8), Part(torch.int16, span=BLOCK, width=2))
    encode = partial(_encode_8bit, signed=signed)
    decode = partial(_decode_8bit, signed=signed)
    return Format(name, parts, encode, decode, is_stochastic=True)


FP32 = Format("fp32", (Part(torch.float32),), encode=lambda values: (values,), decode=lambda values: values)
BF16 = Format("bf16", (Part(torch.bfloat16),), _encode_bf16, _decode_bf16, is_stochastic=True)
SPLIT = Format("split", (Part(torch.bfloat16), Part(torch.int16)), _encode_split, _decode_split)
SIGNED = _eight_bit("signed", signed=True)
UNSIGNED = _eight_bit("unsigned", signed=False)
