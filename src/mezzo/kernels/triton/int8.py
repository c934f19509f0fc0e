"""Block-scaled int8, as `reference.int8` defines it. A program takes a tile whose rows are blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mezzo import formats
from mezzo.kernels.reference import int8
from mezzo.kernels.triton.table import OPTIONS, WARPS, launching_on, widen_bf16

_ROWS = tl.constexpr(64)
_BLOCK = tl.constexpr(int8.BLOCK)
_MAGNITUDE = tl.constexpr(formats.MAGNITUDE)
_LARGEST_CODE = tl.constexpr(int8.LARGEST_CODE)
_STEP = tl.constexpr(1 / int8.LARGEST_CODE)
_SLIGHT_CODE = tl.constexpr(int8.SLIGHT_CODE)
_SLIGHT = tl.constexpr(int8.SLIGHT)
_LEAST_SCALE = tl.constexpr(int8.LEAST_SCALE)
_INFINITE_SCALE = tl.constexpr(int8.INFINITE_SCALE)
_LEAST_FP16 = tl.constexpr(int8.least_positive(torch.float16))
# A number that is added to this is rounded to an integer, which is then the sum's low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_ROUNDER_BITS = tl.constexpr(0x4B400000)


def encode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    _launch(encode_tile, values, codes, scales)


def decode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    _launch(decode_tile, values, codes, scales)


def _launch(kernel: triton.JITFunction, values: Tensor, codes: Tensor, scales: Tensor) -> None:
    tiles = -(-scales.numel() // _ROWS.value)
    operands = formats.bf16_as_bits(values), codes, formats.bf16_as_bits(scales)
    with launching_on(values.device):
        kernel[(tiles,)](*operands, values.numel(), num_warps=WARPS, **OPTIONS)


@triton.jit
def _tile() -> tl.tuple:
    """The numbers of this program's blocks, and the places of their values."""
    blocks = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    return blocks, blocks[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]


@triton.jit
def encode_tile(values: tl.tensor, codes: tl.tensor, scales: tl.tensor, size: tl.tensor) -> None:
    blocks, places = _tile()
    stored = tl.load(values + places, places < size, other=0)
    wide = widen_bf16(stored) if stored.dtype == tl.int16 else stored.to(tl.float32)
    top = tl.max(wide.to(tl.int32, bitcast=True) & _MAGNITUDE, axis=1) >> 16
    top = tl.minimum(tl.maximum(top, _LEAST_SCALE), _INFINITE_SCALE)
    factor = tl.div_rn(tl.full([_ROWS], _LARGEST_CODE, tl.float32), widen_bf16(top))
    rounded = (wide * factor[:, None] + _ROUNDER).to(tl.int32, bitcast=True) - _ROUNDER_BITS
    rounded = tl.minimum(tl.maximum(rounded, -_LARGEST_CODE), _LARGEST_CODE)
    rounded = tl.where((rounded == 0) & (wide > 0), _SLIGHT_CODE, rounded)
    rounded = tl.where(top[:, None] == _INFINITE_SCALE, 0, rounded)
    tl.store(codes + places, rounded.to(tl.int8), places < size)
    tl.store(scales + blocks, top.to(tl.int16), blocks * _BLOCK < size)


@triton.jit
def decode_tile(values: tl.tensor, codes: tl.tensor, scales: tl.tensor, size: tl.tensor) -> None:
    blocks, places = _tile()
    steps = widen_bf16(tl.load(scales + blocks, blocks * _BLOCK < size, other=0))[:, None] * _STEP
    numbers = tl.load(codes + places, places < size, other=0)
    slight = steps * _SLIGHT
    if values.dtype.element_ty == tl.float16:
        slight = tl.maximum(slight, _LEAST_FP16)
    wide = tl.where(numbers == _SLIGHT_CODE, slight, numbers.to(tl.float32) * steps)
    if values.dtype.element_ty == tl.int16:
        bits = wide.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        tl.store(values + places, tl.where(wide != wide, 0x7FC0, nearest).to(tl.int16), places < size)
    else:
        tl.store(values + places, wide.to(values.dtype.element_ty), places < size)
