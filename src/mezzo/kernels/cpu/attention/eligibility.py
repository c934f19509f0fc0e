"""Which calls the kernel takes: those that are valid, ordinary, and slower in PyTorch's own kernel."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from mezzo import hardware
from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import surely
from mezzo.kernels.cpu.eligibility import has_vectors, is_plain, multiplies_pairs

# The kernel works on 32 queries at once, so with few of them most of its work is on padding.
MIN_QUERIES = 16
# Below this many scores in all, the fixed cost of a call outweighs the gain.
MIN_SCORES = 2**15
# With no bf16 instructions, fp32 wins once a head's keys outgrow the cache. Skipping causal blocks delays that.
_MOST_KEY_VALUES = 2**16
_MOST_CAUSAL_KEY_VALUES = 2**18

_pairings: list[None] = []


def supported() -> bool:
    """Whether this CPU can run the kernel, and gains from it."""
    # PyTorch's kernel multiplies on AMX where there is one, which vector instructions cannot match.
    return has_vectors() and "amx_bf16" not in hardware.cpu_features()


@contextmanager
def dropout_as_in_fp32() -> Iterator[None]:
    """Leave dropout to PyTorch, for a run that is judged against fp32's on the same seed. The kernel's masks differ."""
    _pairings.append(None)
    try:
        yield
    finally:
        _pairings.pop()


def applies(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """Whether `attend` should replace `scaled_dot_product_attention` for these arguments."""
    return (
        supported()
        and not is_transformed()
        and fused_kernels_allowed()
        and all(is_plain(operand) and operand.dtype == torch.bfloat16 for operand in (query, key, value))
        and isinstance(is_causal, bool)
        and isinstance(enable_gqa, bool)
        and isinstance(dropout_p, int | float)
        and 0 <= dropout_p < 1
        and (scale is None or isinstance(scale, int | float))
        and shapes_agree(query, key, value, enable_gqa)
        # PyTorch refuses a mask together with `is_causal` on some of its routes.
        and (attn_mask is None or (not is_causal and mask_fits(attn_mask, query, key)))
        and _is_large_enough(query, key)
        and (not _pairings if dropout_p else _is_small_enough(key, is_causal))
    )


def fused_kernels_allowed() -> bool:
    """False where `sdpa_kernel` asks for another backend. Despite its name, the switch covers the CPU."""
    return bool(torch.backends.cuda.flash_sdp_enabled())


def shapes_agree(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    return (
        query.dim() in (3, 4)
        and query.dim() == key.dim()
        and key.shape[:-1] == value.shape[:-1]
        and query.shape[:-3] == key.shape[:-3]
        and query.size(-1) == key.size(-1)
        and (query.size(-3) % key.size(-3) == 0 if enable_gqa else query.size(-3) == key.size(-3))
    )


def mask_fits(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    scores_shape = (*query.shape[:-1], key.size(-2))
    return (
        is_plain(mask)
        and mask.dtype in (torch.bool, query.dtype, torch.float32)
        and not (mask.requires_grad and torch.is_grad_enabled())
        and 2 <= mask.dim() <= query.dim()
        and all(mask.size(axis) == 1 or mask.size(axis) == scores_shape[axis] for axis in range(-mask.dim(), 0))
    )


def _is_large_enough(query: Tensor, key: Tensor) -> bool:
    return not (surely(query.size(-2) < MIN_QUERIES) or surely(math.prod(query.shape[:-1]) * key.size(-2) < MIN_SCORES))


def _is_small_enough(key: Tensor, is_causal: bool) -> bool:
    most = _MOST_CAUSAL_KEY_VALUES if is_causal else _MOST_KEY_VALUES
    return multiplies_pairs() or not surely(key.size(-2) * key.size(-1) > most)
