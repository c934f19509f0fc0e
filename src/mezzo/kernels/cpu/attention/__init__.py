"""Scaled dot-product attention in bf16, for x86 CPUs from AVX2 on.

`reference` defines the result, `eligibility` says when the kernel runs, and `operators` ties it to autograd
and `torch.compile`. `decoding` does both for the kernel of a few queries, which takes fp16 too. The other modules
need numba, and load with the first call.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.compiler import surely
from mezzo.kernels.cpu.attention.decoding import decode
from mezzo.kernels.cpu.attention.eligibility import applies, dropout_as_in_fp32, supported
from mezzo.kernels.cpu.attention.operators import attend
from mezzo.kernels.cpu.eligibility import is_plain
from mezzo.kernels.cpu.matmul import MOST_UNROUTED

__all__ = ["applies", "attempt", "attempt_few_queries", "attend", "decode", "dropout_as_in_fp32", "supported"]


def attempt(is_native: bool, query: Tensor, key: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """`scaled_dot_product_attention`, or None to leave it to the device's native kernel, or else to widen it."""
    if is_plain(query) and key.ndim > 1 and surely(query.numel() * key.size(-2) <= MOST_UNROUTED):
        return F.scaled_dot_product_attention(query, key, *args, **kwargs)
    result = attempt_few_queries(is_native, query, key, *args, **kwargs)
    if result is None and applies(query, key, *args, **kwargs):
        return attend(query, key, *args, **kwargs)
    return result


def attempt_few_queries(is_native: bool, *args: Any, **kwargs: Any) -> Tensor | None:
    """With native bf16 but no AMX, PyTorch's kernel takes about ten times as long for one query."""
    return decode(*args, **kwargs) if not is_native or supported() else None
