"""The ways to store an fp32 tensor. Each is a `Format`, whose encoder and decoder are plain PyTorch.

They define the bits that the fast kernels must read and write. A new format is one more value here, which the
reference kernel runs on any device as it is, and a case in `kernels.cpu.formats` and in `kernels.triton.formats`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.policy import UINT4

# Fields of an fp32 bit pattern. Patterns of one sign are ordered as their values are.
MAGNITUDE = 0x7FFFFFFF
SIGN = ~MAGNITUDE
INFINITY = 0x7F800000
NAN = 0x7FC00000

# The number of values that share their scales in an 8-bit format.
BLOCK = 128
# At this shift four codes remain to an octave. With fewer, rounding noise in a second moment would enlarge steps.
MAX_SHIFT = 5

# The number of values that share a scale in a 4-bit format, whose few codes leave an outlier's neighbours little.
SMALL_BLOCK = 32
# From 16 codes to an octave, which leaves three bits beside the base, to one. A coarser grid would not be linear
# between its codes, and rounding to it would have a bias.
SMALL_SHIFTS = range(3, 8)
# A signed 4-bit value is 0, 1, 3, 6, 10, 15, 21 or 28 units. A unit has three significant bits, so bf16 holds each.
LARGEST_MULTIPLE = 28
UNIT_SHIFT = 5
# As bf16 patterns, 2**-100 and 2**123. Between them, neither a block's values nor the reciprocal of one overflows.
LEAST_UNIT = 27 << 7
LARGEST_UNIT = 250 << 7
# What would be minus zero.
NAN_CODE = 8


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
            Integer and bf16 parts come as int32 bit patterns, for `copy_` to narrow.
        decode: From the parts to the values. A bf16 part may be given as its bit patterns. With two values to a
            byte, an odd number of them comes back with a zero behind it.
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
    """A moment in 8 or 4 bits: uint8 codes, and int16 scales for each block of them in row-major order.

    In 8 bits, a block of 128 has the pair `(base, shift)`. Code 0 is zero, and any other code `c` is the bf16 number
    with the bit pattern `(base + c) << shift`. In a signed moment, `c` is the low seven bits and the eighth the sign.

    A block takes the least shift that spans its non-zero values. Every block's values thus lie on one fixed grid or a
    coarser part of it, so a slowly changing moment is seldom moved by rounding. A scale that followed the block's
    maximum would add noise at every step, and a second moment remembers a thousand of them.

    In 4 bits, the codes are flat, with the first of two in a byte's low half, and a block of 32 has one scale. An
    unsigned moment lies on the same grid, and its scale is `base << 3 | shift`.

    Seven codes on that grid would be an octave apart, which adds two fifths to the variance of the gradient. So a
    signed 4-bit code `c` is `c * (c + 1) / 2` units, and the scale is the unit's bf16 pattern. It follows the block's
    maximum, since a first moment soon forgets. Even gaps would drown the values beside an outlier in noise.
    """

    codes: Tensor
    scales: Tensor
    four_bit_shape: torch.Size | None = None
    """The moment's shape, if it has 4-bit codes. 8-bit codes have that shape themselves."""

    @property
    def parts(self) -> tuple[Tensor, Tensor]:
        return self.codes, self.scales

    @property
    def dtype(self) -> torch.dtype:
        return torch.uint8 if self.four_bit_shape is None else UINT4

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape if self.four_bit_shape is None else self.four_bit_shape


def packed_shapes(shape: Sequence[int], dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the codes and of the scales, for a moment of this shape."""
    size = math.prod(shape)
    codes, scales = PACKED_FORMATS[dtype][True].parts
    if dtype is UINT4:
        return (codes.numel(size),), (scales.numel(size),)
    return tuple(shape), (scales.numel(size) // scales.width, scales.width)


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
    scales = torch.stack(_choose_grid(_in_blocks(magnitude, BLOCK), largest_code(signed), range(MAX_SHIFT + 1)), dim=1)
    base, shift = _scales_of_each(bits, scales)
    if signed:
        return (_round(magnitude, noise, shift) - base).clamp(min=0) | ((bits >> 24) & 0x80), scales
    return _onto_grid(magnitude, noise, base, shift), scales


def _decode_8bit(codes: Tensor, scales: Tensor, *, signed: bool) -> Tensor:
    base, shift = _scales_of_each(codes, scales.int())
    bits = _from_grid(codes.int() & largest_code(signed), base, shift)
    if signed:
        bits = bits | ((codes.int() << 24) & SIGN)
    return bits.view(torch.float32)


def _scales_of_each(values: Tensor, scales: Tensor) -> Sequence[Tensor]:
    return scales.t().repeat_interleave(BLOCK, dim=1)[:, : values.size(0)].unbind()


def _in_blocks(values: Tensor, size: int) -> Tensor:
    # Zeros fill the last block without changing its extremes.
    return F.pad(values, (0, -values.size(0) % size)).view(-1, size)


def _choose_grid(magnitude: Tensor, codes: int, shifts: range) -> tuple[Tensor, Tensor]:
    """The base and the shift for each row."""
    # The extremes as bf16 bit patterns, rounded outwards.
    top = (magnitude.amax(1) + 0xFFFF) >> 16
    bottom = torch.where(magnitude > 0, magnitude, MAGNITUDE).amin(1) >> 16
    shift = torch.full_like(top, shifts[0])
    for trial in shifts[:-1]:
        shift = shift + (-(-top >> trial) - (bottom >> trial) >= codes)
    return (-(-top >> shift) - codes).clamp(min=0), shift


def _onto_grid(magnitude: Tensor, noise: Tensor, base: Tensor, shift: Tensor) -> Tensor:
    """A value below the grid is raised to it. A second moment of zero would make a step as large as `1 / eps`."""
    return torch.where(magnitude > 0, (_round(magnitude, noise, shift) - base).clamp(min=1), 0)


def _from_grid(code: Tensor, base: Tensor, shift: Tensor) -> Tensor:
    return torch.where(code > 0, (base + code) << (16 + shift), 0)


def _encode_unsigned4(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    magnitude = _in_blocks(_fp32_bits(values) & MAGNITUDE, SMALL_BLOCK)
    base, shift = _choose_grid(magnitude, 15, SMALL_SHIFTS)
    code = _onto_grid(magnitude, _in_blocks(noise, SMALL_BLOCK), base[:, None], shift[:, None])
    return _join_nibbles(code, values.size(0)), (base << 3) | shift


def _decode_unsigned4(codes: Tensor, scales: Tensor) -> Tensor:
    scales = scales.int()[:, None]
    bits = _from_grid(_split_nibbles(codes), scales >> 3, scales & 7)
    return bits.view(torch.float32).view(-1)[: 2 * codes.size(0)]


def _encode_signed4(values: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's share of the maximum and the unit are rounded apart, so their product has no bias."""
    bits = _in_blocks(values, SMALL_BLOCK).view(torch.int32)
    noise = _in_blocks(noise, SMALL_BLOCK)
    is_finite = (bits & MAGNITUDE) < INFINITY
    magnitude = torch.where(is_finite, bits & MAGNITUDE, 0).view(torch.float32)
    top = magnitude.amax(1, keepdim=True)
    # By a tensor, or PyTorch would multiply by the reciprocal, and a decoded block would not get its unit back.
    multiple = torch.full_like(top, LARGEST_MULTIPLE)
    # The low bits of the first value's noise have next to no part in its own rounding.
    unit = _round((top / multiple).view(torch.int32), (noise[:, :1] & 0xFF) << 8, UNIT_SHIFT) << UNIT_SHIFT
    unit = torch.where(unit < LEAST_UNIT, 0, unit.clamp(max=LARGEST_UNIT))
    twice_units = magnitude * torch.where(unit > 0, 2 * multiple / top, 0)
    # The number of gaps whose threshold the value passes, when the noise puts each as far into its gap.
    centred = (noise.float() + 0.5) * 2**-16 - 0.5
    code = ((centred * centred + twice_units).sqrt() - centred).int()
    code = torch.where(code > 0, code | ((bits >> 28) & 8), 0)
    return _join_nibbles(torch.where(is_finite, code, NAN_CODE), values.size(0)), unit.view(-1)


def _decode_signed4(codes: Tensor, scales: Tensor) -> Tensor:
    nibbles = _split_nibbles(codes)
    code = nibbles & 7
    magnitude = ((code * (code + 1)) >> 1).float() * _decode_bf16(scales)[:, None]
    bits = torch.where(nibbles == NAN_CODE, NAN, magnitude.view(torch.int32) | ((nibbles << 28) & SIGN))
    return bits.view(torch.float32).view(-1)[: 2 * codes.size(0)]


def _join_nibbles(nibbles: Tensor, size: int) -> Tensor:
    low, high = nibbles.view(-1, 2)[: (size + 1) // 2].unbind(1)
    return low | (high << 4)


def _split_nibbles(codes: Tensor) -> Tensor:
    """With a row for each block."""
    return _in_blocks(torch.stack([codes & 15, codes >> 4], dim=1).view(-1).int(), SMALL_BLOCK)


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
_FOUR_BIT_PARTS = (Part(torch.uint8, span=2), Part(torch.int16, span=SMALL_BLOCK))
SIGNED4 = Format("signed4", _FOUR_BIT_PARTS, _encode_signed4, _decode_signed4, is_stochastic=True)
UNSIGNED4 = Format("unsigned4", _FOUR_BIT_PARTS, _encode_unsigned4, _decode_unsigned4, is_stochastic=True)
# By the width of a code, and by whether the moment has a sign.
PACKED_FORMATS = {torch.uint8: {True: SIGNED, False: UNSIGNED}, UINT4: {True: SIGNED4, False: UNSIGNED4}}
