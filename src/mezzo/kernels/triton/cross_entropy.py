"""The cross-entropy of each row of logits, and their gradient in their place. One launch, and no copy in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mezzo.kernels.reference.linear_cross_entropy import Options
from mezzo.kernels.triton.table import launching_on, widen_bf16

# C tokens, V vocabulary.

_WARPS = 16
_TILE = tl.constexpr(8 * 32 * _WARPS)
# Below any logit, but finite, so that a tile of masked words gives no `-inf - -inf`.
_LOWEST = tl.constexpr(-3e38)


def run(logits_CV: Tensor, targets_C: Tensor, shares_C: Tensor | None, options: Options) -> Tensor:
    """Return the losses. With `shares_C`, overwrite the logits, which are contiguous, by their gradient."""
    counted_C = targets_C != options.ignore_index
    # The kernel only compares the targets with its columns. This refuses one that is out of range.
    picked_C1 = logits_CV.gather(1, torch.where(counted_C, targets_C, 0)[:, None]).float()
    losses_C = logits_CV.new_empty(len(logits_CV), dtype=torch.float32)
    with launching_on(logits_CV.device):
        cross_entropy_of_each_row[(len(logits_CV),)](
            logits_CV.view(torch.int16) if logits_CV.dtype is torch.bfloat16 else logits_CV,
            targets_C.contiguous(),
            picked_C1,
            losses_C if shares_C is None else shares_C.contiguous(),
            losses_C,
            logits_CV.shape[1],
            float(options.scale),
            float(options.soft_cap or 1),
            float(options.label_smoothing),
            HAS_CAP=options.soft_cap is not None,
            HAS_SMOOTHING=options.label_smoothing != 0,
            HAS_GRADIENT=shares_C is not None,
            num_warps=_WARPS,
            enable_fp_fusion=True,
        )
    return torch.where(counted_C, losses_C, 0)


@triton.jit
def cross_entropy_of_each_row(
    logits: tl.tensor,
    targets: tl.tensor,
    picked: tl.tensor,
    shares: tl.tensor,
    losses: tl.tensor,
    words: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    smoothing: tl.tensor,
    HAS_CAP: tl.constexpr,
    HAS_SMOOTHING: tl.constexpr,
    HAS_GRADIENT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    first = logits + row.to(tl.int64) * words
    highest = tl.full([], _LOWEST, tl.float32)
    exponentials = tl.zeros([_TILE], tl.float32)
    sums = tl.zeros([_TILE], tl.float32)
    start = 0
    while start < words:
        columns = tl.multiple_of(start, _TILE) + tl.arange(0, _TILE)
        values = _transformed(_read(first + columns, columns < words), scale, cap, HAS_CAP)
        if HAS_SMOOTHING:
            sums += tl.where(columns < words, values, 0)
        values = tl.where(columns < words, values, -float("inf"))
        higher = tl.maximum(highest, tl.max(values))
        exponentials = exponentials * tl.exp(highest - higher) + tl.exp(values - higher)
        highest = higher
        start += _TILE
    total = tl.sum(exponentials)
    expected = _transformed(tl.load(picked + row), scale, cap, HAS_CAP)
    if HAS_SMOOTHING:
        expected = expected * (1 - smoothing) + tl.sum(sums) * (smoothing / words)
    tl.store(losses + row, highest - expected + tl.log(total))

    if HAS_GRADIENT:
        target = tl.load(targets + row)
        share = tl.load(shares + row)
        start = 0
        while start < words:
            columns = tl.multiple_of(start, _TILE) + tl.arange(0, _TILE)
            values = _transformed(_read(first + columns, columns < words), scale, cap, HAS_CAP)
            grads = tl.exp(values - highest) * (1 / total) - tl.where(columns == target, 1 - smoothing, 0)
            if HAS_SMOOTHING:
                grads -= smoothing / words
            if HAS_CAP:
                grads *= 1 - (values / cap) * (values / cap)
            _write(first + columns, columns < words, grads * share)
            start += _TILE


@triton.jit
def _transformed(values: tl.tensor, scale: tl.tensor, cap: tl.tensor, HAS_CAP: tl.constexpr) -> tl.tensor:
    values *= scale
    if HAS_CAP:
        values = cap - 2 * cap / (tl.exp(values * (2 / cap)) + 1)
    return values


@triton.jit
def _read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, other=0)
    return widen_bf16(values) if values.dtype == tl.int16 else values.to(tl.float32)


@triton.jit
def _write(pointers: tl.tensor, mask: tl.tensor, values: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.int16:
        bits = values.to(tl.int32, bitcast=True)
        nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        # A GPU's NaN has every low bit set, and the carry would make it a zero.
        tl.store(pointers, tl.where(values == values, nearest, 0x7FC0).to(tl.int16), mask)
    else:
        tl.store(pointers, values.to(pointers.dtype.element_ty), mask)
