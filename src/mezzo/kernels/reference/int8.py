"""Block-scaled int8: a code for each value, and a bf16 scale for each 32 of them. This defines the kernels' bits.

A block's scale is its largest magnitude, cut to bf16, and the code `c` stands for `c / 127` of that. So zero is exact,
and nothing decodes to more than went in. The spare code -128 is for a positive value that would round to zero:
`x > 0`, which is ReLU's mask, holds for the decoded value too. A block with an inf or a NaN decodes to NaN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.formats import MAGNITUDE, Format, Part, bf16_as_bits

BLOCK = 32
LARGEST_CODE = 127
SLIGHT_CODE = -128
# The share of a code's step that the spare code stands for.
SLIGHT = 2.0**-8
# As a bf16 bit pattern, 2**-100. Above it the scale's reciprocal is finite, and no decoded value is subnormal in fp32.
LEAST_SCALE = 0x0D80
INFINITE_SCALE = 0x7F80
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a vector."""
    blocks = F.pad(values.float(), (0, -len(values) % BLOCK)).view(-1, BLOCK)
    # Bit patterns are ordered as magnitudes are, with NaN above infinity.
    top = ((blocks.view(torch.int32) & MAGNITUDE).amax(1, keepdim=True) >> 16).clamp(LEAST_SCALE, INFINITE_SCALE)
    scales = (top << 16).view(torch.float32)
    codes = (blocks * (torch.full_like(scales, LARGEST_CODE) / scales)).round().clamp(-LARGEST_CODE, LARGEST_CODE)
    codes = torch.where((codes == 0) & (blocks > 0), SLIGHT_CODE, codes)
    codes = torch.where(top == INFINITE_SCALE, 0, codes)  # Zero times infinity is NaN.
    return codes.flatten()[: len(values)].to(torch.int8), top.flatten().to(torch.int16).view(torch.bfloat16)


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    steps = (bf16_as_bits(scales).int() << 16).view(torch.float32) * (1 / LARGEST_CODE)
    steps = steps.repeat_interleave(BLOCK)[: len(codes)]
    slight = (steps * SLIGHT).clamp(min=least_positive(dtype))
    return torch.where(codes == SLIGHT_CODE, slight, codes * steps).to(dtype)


def least_positive(dtype: torch.dtype) -> float:
    """What the spare code must reach, to stay above zero in this dtype."""
    return 2.0**-24 if dtype is torch.float16 else 0.0


INT8 = Format("int8", (Part(torch.int8), Part(torch.bfloat16, span=BLOCK)), encode, decode)
