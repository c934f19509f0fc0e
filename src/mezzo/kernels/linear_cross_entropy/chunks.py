"""Each token's loss, and the gradients of a weighted sum of those, from one chunk of logits at a time.

A chunk's logits are overwritten by their gradient, which goes into both matmuls at once. So this takes the three
matmuls of the plain head, and no fourth. Nothing waits for the device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo import hardware
from mezzo._torch.tensors import inner_tensors
from mezzo.kernels.cpu import pages
from mezzo.kernels.linear_cross_entropy import softmax
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference.linear_cross_entropy import Options, is_native, linear

# N tokens, C those of a chunk, D width, V vocabulary.

SMALLEST_CHUNK = 2**20
"""In logits. Fewer would not repay the calls."""
_CHUNKS = 8
# Each chunk reads and writes the weight's whole gradient. With this many rows, a GPU's matmul hides that.
_MOST_ROWS = 1024
_FEWEST_ROWS = 128
_TILES = 16
# The logits' gradients lie within 1 of zero, and most are below fp16's smallest normal number, 6e-5.
_FP16_LIFT = 2.0**15


class Results(NamedTuple):
    losses_N: Tensor
    grad_hidden_ND: Tensor | None
    grad_weight_VD: Tensor | None
    grad_bias_V: Tensor | None


def sum_dtype(options: Options) -> torch.dtype:
    return torch.promote_types(options.dtype, torch.float32)


def weight_gradient_dtype(weight: Tensor, options: Options) -> torch.dtype:
    """bf16 has fp32's range, so it may be rounded before a loss scale arrives."""
    return weight.dtype if weight.dtype is torch.bfloat16 and options.dtype is not torch.float64 else sum_dtype(options)


def run(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_N: Tensor,
    shares_N: Tensor,
    options: Options,
    wanted: Sequence[bool],
) -> Results:
    """`shares_N` weigh the losses, and `wanted` says which of the three gradients to compute."""
    wide = sum_dtype(options)
    losses_N = hidden_ND.new_empty(len(hidden_ND), dtype=wide)
    grad_hidden_ND = hidden_ND.new_zeros(hidden_ND.shape, dtype=wide) if wanted[0] else None
    grad_weight = _WeightGradient(weight_VD, weight_gradient_dtype(weight_VD, options)) if wanted[1] else None
    grad_bias_V = hidden_ND.new_zeros(len(weight_VD), dtype=wide) if wanted[2] else None
    weight_VD = pages.cast(weight_VD, options.dtype)
    bias_V = None if bias_V is None else bias_V.to(options.dtype)
    shares_N = torch.where(targets_N == options.ignore_index, 0, shares_N * options.scale)
    unit = None
    if options.dtype is torch.float16 and any(wanted) and len(shares_N):
        unit = shares_N.abs().max().clamp(min=torch.finfo(wide).tiny * _FP16_LIFT) / _FP16_LIFT
        shares_N = shares_N / unit

    for rows in _slices(len(hidden_ND), _rows_in_chunk(len(hidden_ND), *weight_VD.shape)):
        hidden_CD = hidden_ND[rows].to(options.dtype)
        logits_CV = linear(hidden_CD, weight_VD, bias_V)
        shares_C = shares_N[rows] if any(wanted) else None
        losses_N[rows] = softmax.run(logits_CV, targets_N[rows], shares_C, options, grad_bias_V)
        if grad_hidden_ND is not None:
            for words in _tiles(weight_VD, options.dtype):
                _add_matmul(grad_hidden_ND[rows], logits_CV[:, words], weight_VD[words])
        if grad_weight is not None:
            grad_weight.add(logits_CV, hidden_CD)
        del logits_CV  # Before the next is made.

    for grad in (grad_hidden_ND, grad_bias_V):
        if grad is not None and unit is not None:
            grad.mul_(unit)
    return Results(losses_N, grad_hidden_ND, None if grad_weight is None else grad_weight.finish(unit), grad_bias_V)


def summarise(hidden_ND: Tensor, weight_VD: Tensor, bias_V: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """Each token's entropy, and its likeliest word."""
    entropies_N = hidden_ND.new_empty(len(hidden_ND), dtype=sum_dtype(options))
    choices_N = hidden_ND.new_empty(len(hidden_ND), dtype=torch.int64)
    weight_VD = pages.cast(weight_VD, options.dtype)
    bias_V = None if bias_V is None else bias_V.to(options.dtype)
    for rows in _slices(len(hidden_ND), _rows_in_chunk(len(hidden_ND), *weight_VD.shape)):
        logits_CV = linear(hidden_ND[rows].to(options.dtype), weight_VD, bias_V)
        softmax.summarise(logits_CV, options, entropies_N[rows], choices_N[rows])
        del logits_CV
    return entropies_N, choices_N


def _slices(total: int, most: int) -> list[slice]:
    """As few as hold it all, and of about one size."""
    size = -(-total // max(-(-total // max(most, 1)), 1))
    return [slice(start, min(start + size, total)) for start in range(0, total, max(size, 1))]


def _rows_in_chunk(tokens: int, words: int, width: int) -> int:
    """A wide head's gradient outweighs the chunk, which may then as well be larger."""
    rows = min(max(-(-tokens // _CHUNKS), width // 4, _FEWEST_ROWS), _MOST_ROWS)
    return max(rows, SMALLEST_CHUNK // words)


def _adds_in_place(like: Tensor, dtype: torch.dtype) -> bool:
    """Whether a matmul of this dtype can add straight to a sum in fp32."""
    if dtype not in HALF:
        return True
    return like.is_cuda and hardware.Format.of(dtype, False) in hardware.native_formats(like.device)


def _tiles(matrix_VD: Tensor, dtype: torch.dtype) -> list[slice]:
    """A matmul that needs copies takes the vocabulary in tiles, which keeps them small. A packed head needs them."""
    words, width = matrix_VD.shape
    fewest = SMALLEST_CHUNK // 8 // max(width, 1)
    is_whole = _adds_in_place(matrix_VD, dtype) and inner_tensors(matrix_VD) is None
    return _slices(words, words if is_whole else max(words // _TILES, fewest))


def _add_matmul(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype not in HALF:
        total.addmm_(left, right)
    elif _adds_in_place(left, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype is torch.bfloat16 and is_native(left):  # Each term is rounded once, and their sum never.
        total += linear(left, right.T)
    else:  # In fp16, the lifted terms would overflow.
        total.addmm_(left.float(), right.float())


class _WeightGradient:
    """Its sum in fp32. A bf16 gradient's own memory holds the first half of that, so the sum costs half as much."""

    def __init__(self, weight_VD: Tensor, dtype: torch.dtype) -> None:
        words, width = weight_VD.shape
        self._result_VD = pages.empty(weight_VD, weight_VD.shape, dtype).zero_()
        self._sums = [self._result_VD]
        if dtype in HALF:
            half = words // 2
            first = self._result_VD[: 2 * half].view(half, 2 * width).view(torch.float32)
            self._sums = [first, pages.empty(weight_VD, (words - half, width), torch.float32).zero_()]

    def add(self, grad_logits_CV: Tensor, hidden_CD: Tensor) -> None:
        parts = grad_logits_CV.split([len(total) for total in self._sums], dim=1)
        for total, part in zip(self._sums, parts, strict=True):
            for words in _tiles(total, hidden_CD.dtype):
                _add_matmul(total[words], part[:, words].T, hidden_CD)

    def finish(self, unit: Tensor | None) -> Tensor:
        for total in self._sums if unit is not None else ():
            total.mul_(unit)  # type: ignore[arg-type]
        if len(self._sums) > 1:
            first, second = self._sums
            # In this order, each tile is written over sums that have been read.
            for words in _slices(len(first), max(len(first) // 4, 1)):
                self._result_VD[words] = first[words].to(self._result_VD.dtype)
            self._result_VD[len(first) :] = second
        return self._result_VD
