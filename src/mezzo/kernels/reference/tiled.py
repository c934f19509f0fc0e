"""The matmuls of a packed matrix by PyTorch's own kernels, on any device. Only a tile of it is ever unpacked.

Tiles divide the result and never a sum, so each value is rounded once.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo import hardware
from mezzo.kernels.operands import HALF, Op
from mezzo.kernels.reference import frozen
from mezzo.kernels.reference.frozen import BLOCK

TILE = 2**22


def unpack(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """The reference holds several fp32 copies of what it is given."""
    if scales.numel() * BLOCK <= TILE:
        return frozen.unpack(codes, scales, columns, dtype)
    values = codes.new_empty((*codes.shape[:-1], columns), dtype=dtype)
    tiles = (tensor.reshape(-1, tensor.size(-1)).split(_lines(columns)) for tensor in (values, codes, scales))
    for tile, *parts in zip(*tiles, strict=True):
        tile.copy_(frozen.unpack(parts[0], parts[1], columns, dtype))
    return values


def linear(unpack: Op, inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if -(-inputs.size(-1) // BLOCK) != scales.size(-1):
        raise RuntimeError(
            f"Inputs of {inputs.size(-1)} columns do not fit rows of {scales.size(-1)} blocks of {BLOCK}."
        )
    result = inputs.new_empty((*inputs.shape[:-1], codes.size(0)))
    inputs = _for_matmul(inputs)
    height = _lines(inputs.size(-1))
    for first in range(0, codes.size(0), height):
        rows = slice(first, first + height)
        tile = unpack(codes[rows], scales[rows], inputs.size(-1), inputs.dtype)
        result[..., rows] = F.linear(inputs, tile, None if bias is None else bias[rows].to(inputs.dtype))
    return result


def matmul(unpack: Op, inputs: Tensor, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    result = inputs.new_empty((*inputs.shape[:-1], columns))
    inputs = _for_matmul(inputs)
    blocks = _lines(codes.size(0) * BLOCK)
    tiles = result.split(blocks * BLOCK, -1), codes.split(blocks * BLOCK * frozen.bits_of(codes) // 8, -1)
    for tile, *parts in zip(*tiles, scales.split(blocks, -1), strict=True):
        tile.copy_(inputs @ unpack(*parts, tile.size(-1), inputs.dtype))
    return result


def _lines(length: int) -> int:
    return max(1, TILE // max(1, length))


def _for_matmul(inputs: Tensor) -> Tensor:
    """Without a unit for them, PyTorch's 16-bit matmuls are many times slower than those in fp32."""
    is_slow = inputs.dtype in HALF and hardware.Format.of(inputs.dtype, False) not in hardware.native_formats(
        inputs.device
    )
    return inputs.float() if is_slow else inputs
