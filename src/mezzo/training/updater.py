"""The updater: backward on every call, and the optimiser step when a group is complete."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.compiler import never_traced
from mezzo._torch.optimizers import runs_users_code
from mezzo.distributed import arrivals
from mezzo.distributed.steps import local_parameter
from mezzo.engine import backward, gradients, step
from mezzo.engine.core import Engine
from mezzo.engine.guard import Guard, Measured, Pending, found_inf
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.optim.storage import loses_updates
from mezzo.engine.region import outside_regions
from mezzo.engine.shards import shards_of
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.kernels.operands import HALF, widen
from mezzo.training import arguments, resuming, stepping
from mezzo.training.average import Average
from mezzo.training.group import Group
from mezzo.training.isolation import Isolation
from mezzo.training.ranks import Ranks
from mezzo.training.releasing import Releaser
from mezzo.training.stepping import CLIP_EPSILON, Step


class Updater:
    """Call it with each micro-batch's loss. Make one with `Runtime.updater`."""

    def __init__(
        self,
        engine: Engine,
        ranks: Ranks | None,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any] = (),
        averages: Sequence[Average] = (),
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        before_step: Callable[[], object] | None = None,
        release_gradients: bool = False,
    ) -> None:
        arguments.check_optimizers(optimizers)
        arguments.check_schedulers(schedulers, optimizers)
        arguments.check_settings(accumulate, clip_norm, before_step)
        arguments.check_averages(averages)
        if release_gradients:
            arguments.check_release(optimizers, accumulate, before_step, alone=ranks is None)
        self._engine = engine
        self._ranks = ranks
        self._optimizers = optimizers
        self._schedulers = schedulers
        self._averages = averages
        self._accumulate = accumulate
        self._clip_norm = clip_norm
        self._before_step = before_step
        self._guard = Guard(engine)
        self._group = Group()
        for optimizer in optimizers:
            record = step.record_in(optimizer)
            if record is None or record.engine is not engine:
                step.adopt(optimizer, engine)
        self._isolation = Isolation(optimizers, engine.models)
        self._release = None
        if release_gradients:
            self._release = Releaser(engine, self._guard, self._isolation, optimizers, clip_norm)
        engine.statistics.remember()
        self._check_parameters(self._parameters())

    @never_traced
    def __call__(self, loss: Tensor, weight: float | Tensor = 1, retain_graph: bool = False) -> Step:
        """Add the gradient of one micro-batch, and step if that completes a group.

        Args:
            loss: A mean over `weight` items. Do not divide it by `accumulate`.
            weight: How much the batch counts, such as its number of tokens. It may be a tensor on the device.
            retain_graph: As for `backward`.

        Returns:
            Whether the optimiser stepped or skipped, and the gradient's norm.

        Example:
            >>> rt = mezzo.Runtime("bf16", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> update = rt.updater(torch.optim.AdamW(model.parameters()), accumulate=2)
            >>> [update(model(torch.ones(rows, 4)).mean(), weight=rows).stepped for rows in (8, 3)]
            [False, True]
        """
        device = self._engine.device
        with self._updating() as parameters:
            self._check_parameters(parameters)
            weight = arguments.checked_weight(weight, device)
            if self._ranks or (self._release and not steps.counts_on_device(device)):
                weight = arguments.checked_weight(float(weight), device)
            if self._release:
                return self._follow(self._release(loss, weight, retain_graph))
            self._take_plain(parameters)
            add = functools.partial(self._add, loss, weight, parameters, retain_graph)
            is_last = self._group.calls + 1 >= self._accumulate
            if self._ranks:
                scale = self._engine.loss_scale
                overlap = scale is None or scale.has_stepped  # Until then a pass may be repeated.
                alone = self._accumulate == 1
                self._ranks.add(
                    self._group, loss, float(weight), parameters, add, alone=alone, last=is_last, overlap=overlap
                )
            elif isinstance(weight, Tensor) or weight > 0:
                add()
            elif isinstance(loss, Tensor) and loss.numel() == 1:
                self._group.loss_sum = self._group.loss_sum + loss.detach().reshape(()).float()
            self._group.calls += 1
            return self._finish(parameters) if is_last else Step()

    @never_traced
    def flush(self) -> Step:
        """Step on a group that is still short of `accumulate` calls. Without one, do nothing.

        Returns:
            What a call that ends a group returns.

        Example:
            >>> rt = mezzo.Runtime("bf16", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> update = rt.updater(torch.optim.AdamW(model.parameters()), accumulate=8)
            >>> update(model(torch.ones(4)).mean()).stepped, update.flush().stepped
            (False, True)
        """
        with self._updating() as parameters:
            if self._ranks or self._group.calls:
                self._take_plain(parameters)
            has_begun = self._ranks.has_calls(self._group, parameters) if self._ranks else self._group.calls
            return self._finish(parameters) if has_begun else Step()

    @never_traced
    def grad(
        self,
        outputs: Tensor | Sequence[Tensor],
        inputs: Tensor | Sequence[Tensor],
        grad_outputs: Tensor | Sequence[Tensor] | None = None,
        *,
        create_graph: bool = True,
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """`torch.autograd.grad`, with results in fp32.

        Args:
            outputs: What to differentiate.
            inputs: With respect to what.
            grad_outputs: As for `torch.autograd.grad`.
            create_graph: True by default, as a gradient penalty needs.
            **options: The others of `torch.autograd.grad`.

        Returns:
            A gradient for each input.

        Example:
            >>> rt = mezzo.Runtime("fp16", "cpu")
            >>> critic = rt.prepare(torch.nn.Linear(4, 1))
            >>> update = rt.updater(torch.optim.Adam(critic.parameters()))
            >>> x = torch.randn(8, 4, requires_grad=True)
            >>> (slope,) = update.grad(critic(x).sum(), x)
            >>> update(slope.square().mean()).stepped
            True
        """
        if self._ranks and self._ranks.sharding:
            raise UsageError("FSDP frees weights that a second derivative needs. Use strategy='ddp' for update.grad.")
        found = torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=create_graph, **options)
        return tuple(grad if grad is None else widen(grad) for grad in found)

    def _parameters(self) -> list[Tensor]:
        found = dict.fromkeys([p for optimizer in self._optimizers for p in parameters_of(optimizer)])
        return list(map(local_parameter, found) if self._ranks else found)

    @contextmanager
    def _updating(self) -> Iterator[list[Tensor]]:
        for average in self._averages:
            average.check_not_applied()
        self._isolation.claim()
        with outside_regions():
            yield self._parameters()

    def _take_plain(self, parameters: Sequence[Tensor]) -> None:
        if self._ranks:
            arrivals.hide(shards_of(parameters))
        self._group.take_plain(parameters)

    def _backward(self, loss: Tensor, retain_graph: bool) -> None:
        with self._isolation.around_backward():
            backward.run_unreduced(loss, self._engine, retain_graph)

    def _check_parameters(self, parameters: Sequence[Tensor]) -> None:
        policy = self._engine.policy
        for parameter in parameters:
            if parameter.dtype in HALF and parameter.dtype is not policy.weights and loses_updates(parameter, policy):
                raise UsageError(
                    f"The parameter {self._guard.labels(parameters)[parameter]} is trainable but stored in "
                    f"{parameter.dtype}, which would round its updates away. Call rt.prepare(model, optimizer) after "
                    "unfreezing or adding it."
                )

    @torch.enable_grad()
    def _add(self, loss: Tensor, weight: float | Tensor, parameters: Sequence[Tensor], retain_graph: bool) -> None:
        loss = arguments.checked_loss(loss)
        run = functools.partial(self._backward, retain_graph=retain_graph)
        try:
            if isinstance(weight, Tensor) or weight > 0:
                self._group.add(loss, weight, parameters, run, alone=self._accumulate == 1)
            else:
                self._group.add_nothing(loss, parameters, run, alone=self._accumulate == 1)
        except BaseException:
            self._group = Group()  # Part of this gradient is in the sums, and cannot be taken out again.
            raise

    def _finish(self, parameters: Sequence[Tensor]) -> Step:
        group = self._group
        self._group = Group()
        try:
            if self._ranks:
                self._ranks.close(group, parameters)
            if group.plain:
                group.join_plain()
            group.coalesce()
            group.attach(parameters)
            return self._step(group, parameters)
        finally:
            gradients.clear(parameters)

    def _step(self, group: Group, parameters: Sequence[Tensor]) -> Step:
        # Where it can, the mean's factor waits for that of clipping, so that one pass over the gradients does both.
        factor = 1.0 if group.plain else group.mean_factor()
        if self._before_step is not None or isinstance(factor, Tensor):
            gradients.multiply(gradients.of(parameters), factor)
            factor = 1.0
        own_norm = self._guard.own_norm(parameters)
        if self._before_step is not None and (isinstance(group.total, Tensor) or group.total > 0):
            with arrivals.showing(shards_of(parameters)):
                self._before_step()
            # Clamping turns inf into a number, and must not hide it.
            own_norm = torch.where(own_norm.isfinite(), self._guard.own_norm(parameters), own_norm)

        measured = self._guard.measure(own_norm)
        decide = functools.cache(functools.partial(self._decide, measured, group, parameters, factor))
        if steps.counts_on_device(self._engine.device) and not stepping.shows_gradients(self._optimizers, parameters):
            self._apply(self._pending(measured, group, factor, lambda: decide()[1]))
        elif (known := decide()[1]) is not None:
            self._apply_known(parameters, known)
        return self._follow(decide()[0])

    def _pending(self, measured: Measured, group: Group, factor: float, wait: Callable[[], float | None]) -> Pending:
        """What `_decide` will find, worked out on the device."""
        norm: Any = measured.norm
        total = group.total
        if isinstance(total, Tensor):
            norm = torch.where((total > 0) & (total < math.inf), norm, math.nan)
        elif not 0 < total < math.inf:
            norm = norm * math.nan
        if self._clip_norm is None:
            return Pending(found_inf(norm), factor, wait)
        clipping = (self._clip_norm / (norm.double() * factor + CLIP_EPSILON)).clamp_(max=1.0)
        return Pending(found_inf(norm), (clipping * factor).float(), wait)

    def _decide(
        self, measured: Measured, group: Group, parameters: Sequence[Tensor], factor: float
    ) -> tuple[Step, float | None]:
        """Wait for the device. Return what becomes of the group, and the gradients' factor if it steps."""
        check = self._guard.read(measured, group.total, group.loss_sum)
        total, loss_sum = check.others
        if not 0 < total < math.inf:
            self._guard.drop(check)
            if total != 0:
                raise arguments.bad_weight(total)
            self._group.plain = group.plain
            return Step(), None
        norm = check.norm * factor
        self._guard.conclude(check, self._guard.faulty(parameters), had_bad_batch=not math.isfinite(loss_sum))
        if not math.isfinite(norm):
            return Step(skipped=True, grad_norm=norm), None

        stepping.check_progress(self._optimizers, check.norm, bool(gradients.of(parameters)))
        return Step(stepped=True, grad_norm=norm), factor * stepping.clip_factor(norm, self._clip_norm)

    def _apply_known(self, parameters: Sequence[Tensor], factor: float) -> None:
        if factor != 1 and stepping.shows_gradients(self._optimizers, parameters):
            stepping.multiply_shown(parameters, factor, self._engine.is_lean)
            factor = 1.0
        if not (self._ranks and any(map(runs_users_code, self._optimizers))):
            self._apply(factor)
            return
        for optimizer in self._optimizers:
            with arrivals.showing(shards_of(parameters)), step.checked(around=self._ranks.steps.on_shards):
                optimizer.step()

    def _apply(self, factor: float | Pending) -> None:
        for optimizer in self._optimizers:
            with step.checked(factor), step.localised(optimizer, self._engine):
                optimizer.step()

    def _follow(self, result: Step) -> Step:
        if result.stepped:
            for scheduler in self._schedulers:
                scheduler.step()
            for average in self._averages:
                average.update()
        return result

    def state_dict(self) -> dict[str, Any]:
        """What a run needs to resume, beside its models and optimisers. `rt.save` calls this.

        Returns:
            The schedulers, the averages, the loss scale, a half-finished group and the random state.

        Example:
            >>> rt = mezzo.Runtime("bf16", "cpu")
            >>> update = rt.updater(torch.optim.AdamW(rt.prepare(torch.nn.Linear(4, 1)).parameters()))
            >>> torch.save(update.state_dict(), "update.pt")
        """
        return resuming.capture(self._parts())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned.

        Args:
            state: From an updater with the same schedulers and averages, under any precision.

        Example:
            >>> rt = mezzo.Runtime("bf16", "cpu")
            >>> update = rt.updater(torch.optim.AdamW(rt.prepare(torch.nn.Linear(4, 1)).parameters()))
            >>> update.load_state_dict(update.state_dict())
        """
        self._group = resuming.restore(self._parts(), state)

    def for_other_ranks(self, saved: Sequence[dict[str, Any]], rank: int) -> dict[str, Any]:
        """This rank's state, from that of another number of ranks. `rt.load` calls it."""
        return resuming.for_other_ranks(saved, rank)

    def _parts(self) -> resuming.Parts:
        return resuming.Parts(
            schedulers=self._schedulers,
            averages=self._averages,
            engine=self._engine,
            guard=self._guard,
            group=self._group,
            labels=self._guard.labels(self._parameters()),
            accumulate=self._accumulate,
            sharded=self._ranks is not None and self._ranks.sharding and self._ranks.world.size > 1,
        )
