"""Packed matrices, as `reference.frozen` defines them: their values, and their product with a few rows.

A program walks along a few rows of the matrix. Each thread loads 16 bytes of codes from each, and decodes them in its
own registers. Sums have a fixed order, so a run repeats.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mezzo.kernels.reference import frozen as reference
from mezzo.kernels.triton.table import ALIGNMENT, launching_on, widen_bf16

# R rows of the matrix, T threads, V values in a thread's 16 bytes, W words of all threads.

# A matrix of 4096 rows gives 1024 programs, and each input that a thread loads serves four of them.
_ROWS = tl.constexpr(4)
_WARPS = 2
_THREADS = tl.constexpr(32 * _WARPS)
_OPTIONS = {"num_warps": _WARPS, "enable_fp_fusion": True, "sanitize_overflow": False}
_BLOCK = tl.constexpr(reference.BLOCK)
# The levels plus 128, four to a word.
_LEVELS_0, _LEVELS_4, _LEVELS_8, _LEVELS_12 = (
    tl.constexpr(int.from_bytes([level + 128 for level in reference.LEVELS[first : first + 4]], "little", signed=True))
    for first in range(0, 16, 4)
)
_SIGN_BITS = tl.constexpr(0x80808080 - 2**32)
# With a byte as its low bits, this is the float 2**23 plus that byte. A GPU's own conversion is far slower.
_LARGE_BITS = tl.constexpr(0x4B000000)
_LARGE_PLUS_128 = tl.constexpr(2.0**23 + 128)
_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)


def unpack(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Fill a contiguous matrix. The codes and scales may be some of the columns of a wider one."""
    rows, columns = values.shape
    with launching_on(values.device):
        unpack_rows[(-(-rows // _ROWS.value),)](values, *_matrix(codes, scales), rows, columns, **_OPTIONS)


def linear(results: Tensor, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> None:
    """Fill `results`. It, the inputs and the bias are contiguous."""
    rows = codes.size(0)
    count = results.numel() // rows
    with launching_on(inputs.device):
        linear_of_few_rows[(count * -(-rows // _ROWS.value),)](
            results, inputs, bias, count, *_matrix(codes, scales), rows, inputs.size(-1), **_OPTIONS
        )


def _matrix(codes: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, int, int]:
    """The kernels read codes as words, which a GPU loads only from aligned addresses."""
    if codes.data_ptr() % ALIGNMENT.value or codes.stride(0) % ALIGNMENT.value or codes.stride(1) != 1:
        codes = codes.clone(memory_format=torch.contiguous_format)
    if scales.stride(1) != 1:
        scales = scales.clone(memory_format=torch.contiguous_format)
    return codes, scales, codes.stride(0), scales.stride(0)


# Told that the scales are aligned, the compiler would load eight in one thread, and hand them out in shared memory.
@triton.jit(do_not_specialize=["scales", "scale_stride", "rows"])
def unpack_rows(
    values: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    V: tl.constexpr = 16 if codes.dtype.element_ty == tl.int8 else 32
    rows_R = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    read_R = tl.minimum(rows_R, rows - 1)
    start = 0
    while start < columns:
        levels_RTV = _levels(codes + read_R * code_stride, start, columns, V)
        wide_RTV = levels_RTV * _scales(scales + read_R * scale_stride, start, columns, V)[:, :, None]
        places = (tl.multiple_of(start, _THREADS * V) + tl.arange(0, _THREADS * V))[None, :]
        exists = (rows_R[:, None] < rows) & (places < columns)
        _write(values + rows_R[:, None] * columns + places, exists, wide_RTV.reshape(_ROWS, _THREADS * V))
        start += _THREADS * V


@triton.jit(do_not_specialize=["count", "scales", "scale_stride", "rows"])
def linear_of_few_rows(
    results: tl.tensor,
    inputs: tl.tensor,
    bias: tl.tensor | None,
    count: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    code_stride: tl.tensor,
    scale_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    V: tl.constexpr = 16 if codes.dtype.element_ty == tl.int8 else 32
    # Programs that read the same codes are neighbours, so that the cache serves all but one.
    example = (tl.program_id(0) % count).to(tl.int64)
    rows_R = (tl.program_id(0) // count).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    read_R = tl.minimum(rows_R, rows - 1)
    sums_RT = tl.zeros([_ROWS, _THREADS], tl.float32)
    start = 0
    while start < columns:
        levels_RTV = _levels(codes + read_R * code_stride, start, columns, V)
        scales_RT = _scales(scales + read_R * scale_stride, start, columns, V)
        firsts_T = tl.multiple_of(start, _THREADS * V) + tl.arange(0, _THREADS) * V
        inputs_TV = _inputs(inputs + example * columns, firsts_T, columns, V)
        sums_RT += tl.sum(levels_RTV * inputs_TV[None, :, :], 2) * scales_RT
        start += _THREADS * V
    sums_R = tl.sum(sums_RT, 1)
    if bias is not None:
        sums_R += _widened(tl.load(bias + read_R))
    _write(results + example * rows + rows_R, rows_R < rows, sums_R)


@triton.jit
def _scales(rows_R: tl.tensor, start: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """That of each thread's values, from pointers to the rows."""
    firsts = (start + tl.arange(0, _THREADS) * V)[None, :]
    # Given two axes, Triton 3.6 would deal the rows out to other threads than those that hold their codes.
    pointers = (rows_R[:, None] + firsts // _BLOCK).reshape(_ROWS * _THREADS)
    exists = (firsts < columns).broadcast_to(_ROWS, _THREADS).reshape(_ROWS * _THREADS)
    return _widened(tl.load(pointers, exists, other=0.0)).reshape(_ROWS, _THREADS)


@triton.jit
def _levels(rows_R: tl.tensor, start: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """The numbers that the scales multiply, in the columns' order, from pointers to the rows."""
    places_W = start // V * 4 + tl.arange(0, 4 * _THREADS)
    end = (columns + V - 1) // V * 4
    pointers_RW = rows_R.to(tl.pointer_type(tl.int32))[:, None] + places_W[None, :]
    words_RW = tl.load(pointers_RW, places_W[None, :] < end)  # Beyond the end, the scale is zero.
    if V == 16:
        levels = _bytes_less_128(words_RW ^ _SIGN_BITS)
    else:
        looked_up = tl.join(_look_up(words_RW), _look_up(words_RW >> 16)).reshape(_ROWS, 8 * _THREADS)
        # The low halves of a block's bytes come before the high ones.
        levels = _bytes_less_128(looked_up).reshape(_ROWS, _THREADS, 16, 2).permute(0, 1, 3, 2)
    return levels.reshape(_ROWS, _THREADS, V)


@triton.jit
def _look_up(codes: tl.tensor) -> tl.tensor:
    """The four lowest codes of each word, as a byte each. The table is in registers, so nothing is loaded."""
    among_eight = codes & 0x7777
    low = _pick_bytes(_LEVELS_0, _LEVELS_4, among_eight)
    high = _pick_bytes(_LEVELS_8, _LEVELS_12, among_eight)
    return _pick_bytes(low, high, (codes >> 1) & 0x4444 | 0x3210)


@triton.jit
def _bytes_less_128(words: tl.tensor) -> tl.tensor:
    """As floats, in memory's order, along two new axes."""
    even = tl.join(_pick_bytes(_LARGE_BITS, words, 0x3004), _pick_bytes(_LARGE_BITS, words, 0x3006))
    odd = tl.join(_pick_bytes(_LARGE_BITS, words, 0x3005), _pick_bytes(_LARGE_BITS, words, 0x3007))
    return tl.join(even, odd).to(tl.float32, bitcast=True) - _LARGE_PLUS_128


@triton.jit
def _pick_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Four of the eight bytes of two words, by the lowest four hex digits of `choices`. NVIDIA's `prmt` does that."""
    if _HAS_PTX:
        operands = [tl.cast(low, tl.int32), tl.cast(high, tl.int32), tl.cast(choices, tl.int32)]
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        picked = 0
        for place in tl.static_range(4):
            choice = (choices >> (4 * place)) & 7
            picked |= ((tl.where(choice < 4, low, high) >> (8 * (choice & 3))) & 0xFF) << (8 * place)
    return picked


@triton.jit
def _inputs(row: tl.tensor, firsts_T: tl.tensor, columns: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Each thread's run of inputs, 16 bytes at a time. One longer load would be dealt out to other threads."""
    if V * row.dtype.element_ty.primitive_bitwidth == 128:
        places_TV = firsts_T[:, None] + tl.arange(0, V)[None, :]
        inputs_TV = _widened(tl.load(row + places_TV, places_TV < columns, other=0.0))
    else:
        halves = tl.join(_inputs(row, firsts_T, columns, V // 2), _inputs(row, firsts_T + V // 2, columns, V // 2))
        inputs_TV = halves.permute(0, 2, 1).reshape(_THREADS, V)
    return inputs_TV


@triton.jit
def _widened(values: tl.tensor) -> tl.tensor:
    return widen_bf16(values.to(tl.int16, bitcast=True)) if values.dtype == tl.bfloat16 else values.to(tl.float32)


@triton.jit
def _write(pointers: tl.tensor, mask: tl.tensor, values: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.bfloat16:
        # A GPU's NaN has every low bit set, and the carry would make it a zero.
        bits = tl.minimum(values.to(tl.int32, bitcast=True), 0x7FC00000)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        narrow = nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        narrow = values.to(pointers.dtype.element_ty)
    tl.store(pointers, narrow, mask)
