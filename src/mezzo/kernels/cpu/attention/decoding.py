"""Which calls the kernel for a few queries takes, and the operator that shows it to dispatch modes and the compiler."""

import math

import torch
from torch import Tensor

from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import surely
from mezzo.kernels.cpu.attention.eligibility import fused_kernels_allowed, mask_fits, shapes_agree
from mezzo.kernels.cpu.attention.operators import empty_like
from mezzo.kernels.cpu.eligibility import has_vectors, is_plain, may_skip_dispatch
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference import attention as reference

# With fewer values in the keys, widening them costs too little to load numba for.
MIN_KEY_VALUES = 2**13
# Several come from drafted tokens, or heads that share keys. Each reads the keys anew, so more may not gain.
MOST_QUERIES = 4
# A head's values stay in registers, or nearly, and each size is compiled by itself.
_MOST_HEAD_SIZE = 256
_HEAD_SIZE_STEP = 8


def decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """`scaled_dot_product_attention` of a few queries with no backward, or None for any other call."""
    if is_transformed() or torch.is_grad_enabled() or dropout_p or is_causal or isinstance(scale, Tensor):
        return None
    if not _fit(query, key, value, attn_mask, enable_gqa) or surely(key.numel() < MIN_KEY_VALUES):
        return None
    if not (has_vectors() and fused_kernels_allowed()):
        return None
    run = _run if may_skip_dispatch(query, key, value, attn_mask) else torch.ops.mezzo.attention_of_few_queries.default
    result: Tensor = run(query, key, value, attn_mask, 1 / math.sqrt(query.size(3)) if scale is None else scale)
    return result


def _fit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, enable_gqa: bool) -> bool:
    dtype = query.dtype
    return (
        is_plain(query)
        and query.ndim == 4
        and surely(query.size(2) <= MOST_QUERIES)
        and query.size(3) <= _MOST_HEAD_SIZE
        and query.size(3) % _HEAD_SIZE_STEP == 0
        and dtype in HALF
        and all(is_plain(x) and x.dtype is dtype and x.ndim == 4 and x.stride(-1) == 1 for x in (query, key, value))
        and key.shape == value.shape
        and shapes_agree(query, key, value, enable_gqa)
        and (mask is None or (mask.dtype in (torch.bool, dtype) and mask_fits(mask, query, key)))
    )


def _empty(query: Tensor, *_: object) -> Tensor:
    return empty_like(query)


def _run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    from mezzo.kernels.cpu.attention import few_queries

    output = _empty(query)
    few_queries.run(output, query, key, value, mask, scale)
    return output


def _check_and_run(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """The kernel works on bare addresses. The reference takes the rest."""
    if _fit(query, key, value, mask, enable_gqa=True):
        return _run(query, key, value, mask, scale)
    return _empty(query).copy_(reference.attention(query, key, value, mask, None, 0.0, False, scale))


define(
    "attention_of_few_queries(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale) -> Tensor",
    _check_and_run,
    _empty,
)
