"""Frozen matrices in 8 and 4 bits. This defines what the kernels store and compute.

Each row is cut into blocks of 32 values, the last filled up with zeros, and each block has a bf16 scale. In 8 bits a
code is an int8 that multiplies the scale. In 4 bits it is an index into `LEVELS`, and a block is 16 uint8s, with its
first 16 codes in their low halves.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32
CODE_DTYPES = {8: torch.int8, 4: torch.uint8}
LARGEST_CODE = 127
# Closer together near zero, where most weights are.
LEVELS = (-127, -97, -75, -58, -43, -30, -18, -7, 0, 11, 23, 36, 50, 66, 85, 110)


def bits_of(codes: Tensor) -> int:
    return 8 if codes.dtype is torch.int8 else 4


def pack(matrix: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of finite values. Each has the leading axes of `matrix`."""
    blocks = F.pad(matrix.float(), (0, -matrix.size(-1) % BLOCK)).unflatten(-1, (-1, BLOCK))
    extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))
    scales = (extreme / -LARGEST_CODE).to(torch.bfloat16)
    steps = torch.where(scales == 0, 0, blocks / scales.float())
    if bits == 8:
        return steps.round().clamp(-LARGEST_CODE, LARGEST_CODE).to(torch.int8).flatten(-2), scales.squeeze(-1)
    levels = steps.new_tensor(LEVELS)
    low, high = torch.bucketize(steps, (levels[1:] + levels[:-1]) / 2).to(torch.uint8).chunk(2, -1)
    return (low | (high << 4)).flatten(-2), scales.squeeze(-1)


def unpack(codes: Tensor, scales: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    blocks = codes.unflatten(-1, (scales.size(-1), -1))
    if bits_of(codes) == 4:
        blocks = codes.new_tensor(LEVELS, dtype=torch.int8)[torch.cat([blocks & 0xF, blocks >> 4], -1).int()]
    return (blocks.float() * scales.float().unsqueeze(-1)).flatten(-2)[..., :columns].to(dtype).contiguous()


def linear(inputs: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` with the matrix, summed in fp32. A fast route may first round the matrix to the inputs' dtype."""
    matrix = unpack(codes, scales, inputs.size(-1), torch.float32)
    return F.linear(inputs.float(), matrix, None if bias is None else bias.float()).to(inputs.dtype)


def matmul(inputs: Tensor, codes: Tensor, scales: Tensor, columns: int) -> Tensor:
    """`inputs @ matrix`, which is the derivative of `linear`."""
    return (inputs.float() @ unpack(codes, scales, columns, torch.float32)).to(inputs.dtype)
