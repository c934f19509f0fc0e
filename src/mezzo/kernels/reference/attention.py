"""Attention in plain PyTorch. It defines what the kernel computes, down to which weights are dropped."""

import math

import torch
from torch import Tensor

# B batch, H query heads, G key and value heads, L queries, S keys, E head size, V value size.

# Chris Wellons's "lowbias32" hash: a right shift and xor, before and after each multiplication.
HASH_SHIFTS = (16, 15, 16)
HASH_MULTIPLIERS = (0x7FEB352D, 0x846CA68B)
_WORD = 2**32


def attention(
    query_BHLE: Tensor,
    key_BGSE: Tensor,
    value_BGSV: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float,
) -> Tensor:
    """Attend in fp32 or wider, holding all scores at once. Differentiable any number of times."""
    wide = torch.promote_types(query_BHLE.dtype, torch.float32)
    group = query_BHLE.size(1) // key_BGSE.size(1)
    key_BHSE, value_BHSV = (x.to(wide).repeat_interleave(group, dim=1) for x in (key_BGSE, value_BGSV))
    with torch.autocast("cpu", enabled=False):
        scores_BHLS = query_BHLE.to(wide) @ key_BHSE.mT * scale
        if mask is not None:
            # Adding, unlike overwriting, lets a NaN show through the mask as it does in PyTorch.
            scores_BHLS = scores_BHLS + (mask.to(wide).log() if mask.dtype == torch.bool else mask)
        if is_causal:
            future_LS = scores_BHLS.new_ones(scores_BHLS.shape[2:], dtype=torch.bool).triu(1)
            scores_BHLS = scores_BHLS.masked_fill(future_LS, -math.inf)
        # A query that sees no key gets weights of zero, where softmax would give 0 / 0.
        blind_BHL1 = scores_BHLS.isneginf().all(-1, keepdim=True)
        weights_BHLS = scores_BHLS.masked_fill(blind_BHL1, 0).softmax(-1) * ~blind_BHL1
        if seed is not None:
            weights_BHLS = weights_BHLS * kept(weights_BHLS.shape, seed, dropout_p) / (1 - dropout_p)
        return (weights_BHLS @ value_BHSV).to(query_BHLE.dtype)


def draw_seed() -> Tensor:
    """Two 32-bit words from PyTorch's generator: one for the queries and one for the keys."""
    return torch.randint(_WORD, (2,), device="cpu")


def drop_threshold(dropout_p: float) -> int:
    """A weight is dropped when its 32 random bits are below this."""
    return int(dropout_p * _WORD)


def kept(shape: torch.Size, seed: Tensor, dropout_p: float) -> Tensor:
    """Which weights survive dropout. Each is a hash of its position, so that none needs to be stored."""
    queries_BHL1 = torch.arange(shape[:-1].numel(), device=seed.device).view(*shape[:-1], 1)
    keys_S = torch.arange(shape[-1], device=seed.device)
    return _hash(_hash(queries_BHL1 + seed[0]) ^ _hash(keys_S + seed[1])) >= drop_threshold(dropout_p)


def _hash(words: Tensor) -> Tensor:
    words = words % _WORD
    for shift, multiplier in zip(HASH_SHIFTS, HASH_MULTIPLIERS, strict=False):
        words = (words ^ (words >> shift)) * multiplier % _WORD
    return words ^ (words >> HASH_SHIFTS[-1])
