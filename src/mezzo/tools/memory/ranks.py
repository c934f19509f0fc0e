"""From one process's footprint to that of each of several ranks. This is arithmetic, where the rest is rehearsal."""

import dataclasses
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import gathered_narrow, lay_out
from mezzo.policy import Policy
from mezzo.tools.memory.report import Footprint


def per_rank(
    alone: Footprint, model: nn.Module, policy: Policy, strategy: Strategy, ranks: int, accumulates: bool
) -> Footprint:
    """`model` is prepared under `policy`."""
    if strategy is Strategy.SINGLE:
        return alone
    trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad and alone.trains]
    if strategy is Strategy.DDP:
        # Without accumulation, a gradient is freed as soon as it is in its bucket.
        gradients = alone.gradients if accumulates else max((p.nbytes for p in trained), default=0)
        each = dataclasses.replace(alone, gradients=gradients, messages=_count(trained) * policy.reduce.itemsize)
    else:
        each = _sharded(alone, model, trained, policy, ranks, accumulates)
    passing = alone.peak - _held(alone) - (alone.cast_copies - each.cast_copies)
    return dataclasses.replace(each, peak=_held(each) + max(each.activations + each.cast_copies, passing))


def _sharded(
    alone: Footprint, model: nn.Module, trained: list[Tensor], policy: Policy, ranks: int, accumulates: bool
) -> Footprint:
    layout, narrow, learning = lay_out(model, None), gathered_narrow(model, policy), set(trained)

    def rows(p: Tensor) -> float:
        return math.ceil(len(p) / ranks) / len(p) if p in layout.shapes else 1

    def gathered(unit: list[Tensor]) -> int:
        return sum(p.numel() * (policy.compute if p in narrow else p.dtype).itemsize for p in unit)

    def reduced(unit: Iterable[Tensor]) -> int:
        return _count(p for p in unit if p in learning) * policy.reduce.itemsize

    share = sum(p.numel() * rows(p) for p in trained) / max(1, _count(trained))
    *blocks, own = layout.units.values()
    block = max(blocks, key=gathered, default=[])
    largest = max(block, own, key=gathered)
    # The model's own weights, a block and the next, a message in each direction, and the gradients that it is made of.
    messages = gathered(own) + 2 * gathered(block) + gathered(largest) + reduced([*own, *block, *largest])
    uncast = _count(p for p in model.parameters() if p.ndim > 1 and p.dtype is torch.float32 and p not in narrow)
    return dataclasses.replace(
        alone,
        weights=alone.weights - round(sum(p.nbytes * (1 - rows(p)) for p in model.parameters())),
        gradients=round(share * (reduced(trained) if accumulates else alone.gradients)),
        optimizer_state=round(share * alone.optimizer_state),
        ema=round(share * alone.ema),
        cast_copies=min(alone.cast_copies, uncast * policy.compute.itemsize),
        messages=messages + reduced(learning - layout.shapes.keys()),
    )


def _held(footprint: Footprint) -> int:
    return footprint.weights + footprint.gradients + footprint.optimizer_state + footprint.ema + footprint.messages


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
