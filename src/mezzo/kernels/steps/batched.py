"""The reference's arithmetic on many parameters at once, in plain PyTorch, for a device with no kernel or no Triton.

Small parameters are concatenated and large ones are sliced, into buckets of whole blocks. So the launches follow the
number of values and not of parameters, and the temporaries are bounded.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mezzo._torch.tensors import concatenate_flat, copy_from_flat
from mezzo.buckets import in_buckets
from mezzo.formats import BLOCK, Part
from mezzo.kernels.operands import upload
from mezzo.kernels.reference.steps import RULES, operands_of, scramble
from mezzo.kernels.steps import plain
from mezzo.kernels.steps.work import Work

# 4M values: an op on them takes a GPU about as long as its launch takes Python.
BUCKET_BLOCKS = 2**15
# One word of noise serves two values.
_WORDS_PER_BLOCK = BLOCK // 2


class _Slice(NamedTuple):
    """Some blocks of the parameter in one row of the work."""

    row: int
    first_block: int
    blocks: int
    tensors: Sequence[Tensor]


@torch.no_grad()
def run(work: Work) -> None:
    seeds, coefficients, is_taken = plain.begin(work)
    for bucket in in_buckets(_slices(work), operator.attrgetter("blocks"), BUCKET_BLOCKS):
        _run_bucket(work, bucket, *_for_each_block(bucket, seeds, coefficients), is_taken)


def _slices(work: Work) -> list[_Slice]:
    widths = [part.numel(BLOCK) for part in work.variant.parts]
    slices = []
    for row, tensors in enumerate(work.tensors):
        blocks = -(-tensors[work.variant.full_part].numel() // BLOCK)
        if blocks > BUCKET_BLOCKS:
            cuts = [t.view(-1).split(BUCKET_BLOCKS * width) for t, width in zip(tensors, widths, strict=True)]
            for first, cut in zip(range(0, blocks, BUCKET_BLOCKS), zip(*cuts, strict=True), strict=True):
                slices.append(_Slice(row, first, min(BUCKET_BLOCKS, blocks - first), cut))
        elif blocks:
            slices.append(_Slice(row, 0, blocks, tensors))
    return slices


def _run_bucket(
    work: Work, bucket: Sequence[_Slice], seeds: Tensor, coefficients: Tensor, is_taken: Tensor | None
) -> None:
    variant = work.variant
    columns = zip(*[member.tensors for member in bucket], strict=True)
    padded = [_padded(column, part) for column, part in zip(columns, variant.parts, strict=True)]
    flats = [tensors[0] if len(tensors) == 1 else concatenate_flat(tensors) for tensors in padded]

    source, *targets = operands_of(variant.formats, flats)
    values = [operand.read().view(-1, BLOCK) for operand in (source, *targets)]
    values = list(RULES[variant.rule](torch, coefficients[:, :, None].unbind(1), *values))
    for target, own_seeds in zip(targets, seeds.unbind(1), strict=True):
        target.write(values.pop(0).view(-1), _noise(own_seeds) if target.stored.is_stochastic else None, is_taken)

    for tensors, flat in list(zip(padded, flats, strict=True))[variant.source_parts :]:
        if len(tensors) > 1:
            copy_from_flat(tensors, flat)


def _padded(column: Sequence[Tensor], part: Part) -> list[Tensor]:
    """The tensors, each followed by the zeros that fill its last block. A step keeps zeros out of a block's scales."""
    width = part.numel(BLOCK)
    gaps = [-tensor.numel() % width for tensor in column]
    if not any(gaps):
        return list(column)
    zeros = iter(column[0].new_zeros(sum(gaps)).split([gap for gap in gaps if gap]))
    padded: list[Tensor] = []
    for tensor, gap in zip(column, gaps, strict=True):
        padded += (tensor, next(zeros)) if gap else (tensor,)
    return padded


def _for_each_block(bucket: Sequence[_Slice], seeds: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """The seeds and the coefficients, with a row for each block of the bucket."""
    rows, first_blocks, blocks = np.array([member[:3] for member in bucket]).T
    # `scramble` begins by adding its first seed to the counter, so that seed can turn a place in the bucket into the
    # place in the parameter. Both sums wrap.
    shifts = (first_blocks - (blocks.cumsum() - blocks)) * _WORDS_PER_BLOCK
    table = upload(np.stack([rows, shifts, blocks], axis=1), seeds.device)
    owners = table[torch.repeat_interleave(table[:, 2].contiguous(), output_size=int(blocks.sum()))]
    seeds = seeds[owners[:, 0]]
    seeds[:, :, 0].add_(owners[:, 1:2].int())
    return seeds, coefficients[owners[:, 0]]


def _noise(seeds: Tensor) -> Tensor:
    """The reference's noise, from two seeds for each block."""
    counters = torch.arange(len(seeds) * _WORDS_PER_BLOCK, dtype=torch.int32, device=seeds.device)
    words: Tensor = scramble(counters.view(-1, _WORDS_PER_BLOCK), seeds[:, :1], seeds[:, 1:])
    return words.view(torch.int16).view(-1).int() & 0xFFFF
