"""Training steps in one precision, taken as a user's loop takes them, on a model's hollow twin."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo.distributed.joining import Strategy
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.memory.dry_run import DryRun
from mezzo.tools.memory.ledger import Ledger, Use
from mezzo.tools.memory.ranks import per_rank
from mezzo.tools.memory.report import Footprint
from mezzo.tools.memory.twin import hollow_twin


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss: Callable[[Any, int], Any]
    optimizer: Callable[[Iterator[nn.Parameter]], Optimizer] | None
    accumulate: int
    release_gradients: bool
    ema: bool
    strategy: Strategy
    ranks: int


class Rehearsal:
    def __init__(self, workload: Workload, policy: Policy, dry_run: DryRun) -> None:
        self._workload, self._dry_run = workload, dry_run
        self._ledger = dry_run.ledger = Ledger()
        self._rt = Runtime(policy, device="cpu", strategy="single")
        self._model = hollow_twin(workload.model, dry_run)
        self._update: Callable[[Tensor], object] | None = None
        self._micro_batches = min(workload.accumulate, 2)  # Later ones hold what the second does.
        self._has_stepped = False
        with dry_run:
            if workload.optimizer and policy.trains and any(p.requires_grad for p in self._model.parameters()):
                self._set_up_training(workload.optimizer(self._model.parameters()))
            else:
                self._rt.prepare(self._model.eval())
            self._ledger.label([*self._model.parameters(), *self._model.buffers()], Use.WEIGHTS)

    def _set_up_training(self, optimizer: Optimizer) -> None:
        rt, model, workload = self._rt, self._model, self._workload
        if not model.training:  # One that is already training may hold layers that were left out on purpose.
            model.train()
        rt.prepare(model, optimizer)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.register_post_accumulate_grad_hook(functools.partial(_label_gradient, self._ledger))
        self._ledger.default_use = Use.EMA
        average = rt.ema(model, decay=0.999) if workload.ema else None
        self._ledger.default_use = Use.TEMPORARIES
        self._update = rt.updater(
            optimizer, accumulate=self._micro_batches, ema=average, release_gradients=workload.release_gradients
        )

    def measure(self, batch_size: int) -> Footprint:
        """The footprint of any step but the first, which begins without the optimiser's state."""
        ledger = self._ledger
        with self._dry_run, torch.set_grad_enabled(self._update is not None):
            if self._update is not None and not self._has_stepped:
                self._step(batch_size)
                self._has_stepped = True
                ledger.relabel(Use.TEMPORARIES, Use.OPTIMIZER_STATE)
            ledger.forget_peaks()
            self._step(batch_size)
        most = {use.name.lower(): ledger.most[use] for use in Use if use is not Use.TEMPORARIES}
        alone, workload = Footprint(**most, peak=ledger.peak, trains=self._update is not None), self._workload
        return per_rank(alone, self._model, self._rt.policy, workload.strategy, workload.ranks, workload.accumulate > 1)

    def _step(self, batch_size: int) -> None:
        for _ in range(self._micro_batches if self._update else 1):
            self._ledger.default_use = Use.ACTIVATIONS
            with self._dry_run.forward(), self._rt.autocast():
                loss = self._workload.loss(self._model, batch_size)
            self._ledger.default_use = Use.TEMPORARIES
            if self._update is not None:
                self._update(loss)


def _label_gradient(ledger: Ledger, parameter: Tensor) -> None:
    """Not a method: the collector cannot free a cycle that runs through a tensor's hooks."""
    if parameter.grad is not None:
        ledger.label([parameter.grad], Use.GRADIENTS)
