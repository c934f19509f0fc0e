"""Frozen matrices in 8 and 4 bits. This defines what the kernels store and compute.

Each row is cut into blocks of 32 values, the last filled up with zeros, and each block has a bf16 scale. In 8 bits a
code is an int8 that multiplies the scale. In 4 bits it is an index into `LEVELS`, and a block is 16 uint8s, with its
first 16 codes in their low halves.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.kernels.operands import upload

BLOCK = 32
CODE_DTYPES = {8: torch.int8, 4: torch.uint8}
LARGEST_CODE = 127
# The levels with the least squared error, by Lloyd's algorithm, on blocks from Student's t with 5 degrees of freedom.
LEVELS = (-127, -81, -62, -46, -34, -24, -15, -7, 0, 8, 16, 26, 37, 50, 68, 89)
# A block's scale is its extreme value over one of these, which put that value near an outermost level. Those levels are
# among them, so that values which were unpacked find their scale again.
DIVISORS = {8: tuple(range(120, LARGEST_CODE + 1)), 4: (*range(-142, -111, 3), *range(-93, -74, 3), *range(80, 102, 3))}
# A block that stays below this is stored as zeros, so that no scale is subnormal.
LEAST_PEAK = 2.0**-100
# So many values are packed at a time, since the search holds several fp32 copies of them.
CHUNK = 2**20

Search = Callable[[Tensor, int], tuple[Tensor, Tensor]]


def bits_of(codes: Tensor) -> int:
    return 8 if codes.dtype is torch.int8 else 4


def empty_parts(matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    *leading, columns = matrix.shape
    blocks = (columns + BLOCK - 1) // BLOCK
    codes = matrix.new_empty((*leading, blocks * BLOCK * bits // 8), dtype=CODE_DTYPES[bits])
    return codes, matrix.new_empty((*leading, blocks), dtype=torch.bfloat16)


def search(blocks: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """For fp32 rows of 32 values: an int8 code for each value, and the first scale with the least squared error.

    A block with an inf or a NaN gets a scale of NaN, so that all of it reads as NaN.
    """
    peak = blocks.abs().amax(1, keepdim=True)
    is_usable = (peak >= LEAST_PEAK) & (peak < torch.inf)
    blocks = blocks.where(is_usable, 0)
    # The 4-bit levels reach further below zero than above, so there the sign matters.
    extreme = peak if bits == 8 else peak.where(blocks.amax(1, keepdim=True) == peak, -peak)
    extreme = extreme.where(is_usable, 1)
    candidates = (extreme / blocks.new_tensor(DIVISORS[bits])).bfloat16().float()
    levels = blocks.new_tensor(LEVELS)
    midpoints = (levels[1:] + levels[:-1]) / 2
    errors = []
    for inverse in candidates.reciprocal().split(1, 1):
        steps = blocks * inverse
        misses = steps - (steps.round() if bits == 8 else levels[torch.bucketize(steps, midpoints)])
        errors.append(_sum_by_halves(misses * misses))
    relative = candidates / extreme  # The square of a scale itself could overflow.
    scales = candidates.gather(1, (torch.cat(errors, 1) * (relative * relative)).argmin(1, keepdim=True))
    steps = blocks * scales.reciprocal()
    codes = steps.round() if bits == 8 else torch.bucketize(steps, midpoints)
    scales = scales.where(is_usable, 0).bfloat16().masked_fill(~peak.isfinite(), torch.nan)
    return codes.to(torch.int8), scales.squeeze(1)


def _sum_by_halves(rows: Tensor) -> Tensor:
    """`sum` adds in an order that depends on the device, and two scales can be a rounding apart."""
    while rows.size(1) > 1:
        rows = torch.add(*rows.chunk(2, 1))
    return rows


def pack(matrix: Tensor, bits: int, search: Search = search) -> tuple[Tensor, Tensor]:
    """The codes and the scales, each with the leading axes of `matrix`. A block's depend on its own values alone."""
    parts = empty_parts(matrix, bits)
    if matrix.numel() == 0:
        return parts
    for rows, codes, scales in _chunks(matrix.detach(), *parts):
        padded = rows.new_empty((*rows.shape[:-1], scales.size(-1) * BLOCK), dtype=torch.float32)
        padded[..., : rows.size(-1)] = rows
        padded[..., rows.size(-1) :] = 0
        found_codes, found_scales = search(padded.view(-1, BLOCK), bits)
        if bits == 4:
            low, high = found_codes.view(torch.uint8).chunk(2, 1)
            found_codes = low | (high << 4)
        codes.copy_(found_codes.view_as(codes))
        scales.copy_(found_scales.view_as(scales))
    return parts


def _chunks(values: Tensor, *parts: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of whole rows. To flatten the leading axes would copy all of a transposed stack."""
    if values.ndim == 1 or values.numel() <= CHUNK:
        yield values, *parts
    elif len(values) == 1:
        yield from _chunks(values[0], *(part[0] for part in parts))
    else:
        length = max(1, CHUNK // values[0].numel())
        for chunk in zip(*(tensor.split(length) for tensor in (values, *parts)), strict=True):
            yield from _chunks(*chunk)


def unpack(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    blocks: Tensor = codes.unflatten(-1, (scales.size(-1), -1))
    if bits_of(codes) == 4:
        blocks = upload(np.array(LEVELS, np.int8), codes.device)[torch.cat([blocks & 0xF, blocks >> 4], -1).int()]
    return (blocks.float() * scales.float().unsqueeze(-1)).flatten(-2)[..., :columns].to(dtype).contiguous()


def linear(inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with the matrix, summed in fp32. A fast route may first round the matrix to the inputs' dtype."""
    matrix = unpack(codes, scales, inputs.size(-1), torch.float32)
    return F.linear(inputs.float(), matrix, None if bias is None else bias.float()).to(inputs.dtype)


def matmul(inputs: Tensor, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    """`inputs @ matrix`, which is the derivative of `linear`."""
    return (inputs.float() @ unpack(codes, scales, columns, torch.float32)).to(inputs.dtype)
