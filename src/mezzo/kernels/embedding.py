"""A 16-bit embedding whose gradient adds up in fp32. `F.embedding` defines the result.

The CPU's own backward adds each token's gradient to its row in 16 bits, so a frequent token's sum stops growing.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.kernels.operands import HALF


def look_up(tokens: Tensor, weight: Tensor, **options: Any) -> Tensor:
    trains = weight.dtype in HALF and weight.is_cpu and weight.requires_grad and torch.is_grad_enabled()
    ordinary = type(tokens) is Tensor and type(weight) in (Tensor, nn.Parameter) and not tokens.is_nested
    if not (trains and ordinary) or options.get("scale_grad_by_freq") or torch._C._are_functorch_transforms_active():
        return F.embedding(tokens, weight, **options)
    rows, places = tokens.unique(return_inverse=True)
    return F.embedding(places, F.embedding(rows, weight, **options).float()).to(weight.dtype)
