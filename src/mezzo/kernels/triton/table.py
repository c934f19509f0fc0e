"""How one launch reaches many tensors: a table on the device, with a row of int64 words for each.

A row starts with the number of its first chunk and its size. Each program takes one chunk of one row.
Loops over a chunk are `while` loops, since the interpreter of Triton 3.6 cannot take a `range` of a loaded number.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from mezzo import formats

BLOCK = tl.constexpr(formats.BLOCK)
# With four warps, each thread has eight neighbours, which is one 16-byte load of bf16.
WARPS = 4
TILE_BLOCKS = tl.constexpr(8)
TILE = tl.constexpr(8 * formats.BLOCK)
# Long enough to repay the search for the row, and short enough that a few million values fill a GPU.
CHUNK = tl.constexpr(128 * formats.BLOCK)
ALIGNMENT = tl.constexpr(16)
# Which operations are fused is a part of each rule. Integers wrap on purpose.
OPTIONS = {"enable_fp_fusion": False, "sanitize_overflow": False}

HEAD = [("first_chunk", np.int64), ("size", np.int64)]


def number_chunks(rows: NDArray[Any]) -> int:
    """Fill in the first chunks from the sizes, and return the number of programs."""
    counts = -(-rows["size"] // CHUNK.value)
    rows["first_chunk"] = counts.cumsum() - counts
    return int(counts.sum())


def launching_on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@triton.jit
def find_chunk(table: tl.tensor, count: tl.tensor, WORDS: tl.constexpr) -> tl.tuple:
    """This program's row, the place of its first value in that row's tensors, and its number of values."""
    chunk = tl.program_id(0)
    low = 0
    high = count
    while high - low > 1:  # Of rows that start at the same chunk, all but the last are empty.
        middle = (low + high) // 2
        is_reached = tl.load(table + middle * WORDS) <= chunk
        low = tl.where(is_reached, middle, low)
        high = tl.where(is_reached, high, middle)
    row = table + low * WORDS
    start = (chunk - tl.load(row)) * CHUNK
    return row, start, tl.minimum(tl.load(row + 1) - start, CHUNK).to(tl.int32)


@triton.jit
def pointer(address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """To the element `start`. Loads and stores are vectorised only if the compiler is told of the alignment."""
    first = (address + start * (DTYPE.primitive_bitwidth // 8)).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        first = tl.multiple_of(first, ALIGNMENT)
    return first


@triton.jit
def load(
    address: tl.tensor, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, DTYPE: tl.constexpr
) -> tl.tensor:
    """With no mask, the tile is whole and aligned."""
    if mask is None:
        values = tl.load(pointer(address, start, DTYPE, True) + places)
    else:
        values = tl.load(pointer(address, start, DTYPE, False) + places, mask, other=0)
    return values


@triton.jit
def store(address: tl.tensor, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, values: tl.tensor) -> None:
    tl.store(pointer(address, start, values.dtype, mask is None) + places, values, mask)


@triton.jit
def widen_bf16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
