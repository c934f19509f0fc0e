"""Lean weights that are written where no op is intercepted: in `forward`, a gradient hook or a compiled graph.

Such a weight is a state that the model keeps, as a momentum encoder's is. Every further small change would be lost, so
it becomes fp32.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import tagging
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.tensors import version
from mezzo.engine.optim import weights
from mezzo.engine.records import ParameterRecord, claim_again, narrow_records, peek_all, peek_memory
from mezzo.errors import log
from mezzo.kernels.operands import HALF


class Watch:
    """Looks for such writes before each call of a model, with no Python call for each weight."""

    marks = 0
    """How many `mark` has made, since a write through `.data` moves no version counter."""

    @leave_uncompiled
    def __init__(self, model: nn.Module) -> None:
        parameters = list(model.parameters())
        pairs = zip(parameters, peek_all(parameters), strict=True)
        self._weights = [parameter for parameter, record in pairs if record.version is not None]
        self._writes = -1

    @leave_uncompiled
    def check(self) -> None:
        writes = Watch.marks + sum(map(version, self._weights))
        if writes != self._writes:
            self._writes = writes
            widen_written()


def mark(owners: Iterable[ParameterRecord]) -> None:
    """For a write that was intercepted, but whose value had been computed in bf16."""
    Watch.marks += 1
    for owner in owners:
        owner.version = None if owner.version is None else -1


@contextmanager
def widening_unseen(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Around code that is known to write to these, as a compiled graph is."""
    before = [(memory, memory.writes) for memory in map(peek_memory, tensors)]
    yield
    mark(owner for memory, writes in before if memory.writes == writes for owner in memory.owners)
    widen_written()


@leave_uncompiled
def widen_written() -> None:
    for record in list(narrow_records):
        weight: Any = record.narrow
        if record.version is None or version(weight) == record.version:
            continue
        if is_fixed(record):
            weights.mark_written(weight)
            continue
        with tagging.suspended(), torch.inference_mode(False):
            weight.data = weights.read(weight)
            follow(weight)
        log.info(f"{record.rounded_as or 'A weight'} is written in place inside its model, so it is now fp32.")


def is_fixed(record: ParameterRecord) -> bool:
    """DDP would silently stop reducing a weight whose dtype had changed, and FSDP holds a shard's memory."""
    is_in_ddp = record.sync is not None and record.sync.is_foreign
    return record.narrow is not None and (record.shard is not None or (is_in_ddp and record.narrow.requires_grad))


def follow(parameter: Tensor) -> None:
    """Bring the record and the gradient in line with new memory."""
    grad = parameter.grad
    if grad is not None and grad.dtype in HALF and parameter.dtype is torch.float32:
        grad.data = grad.float()
    claim_again(parameter)
