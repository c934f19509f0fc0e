"""The updater: backward on every call, and the optimiser step when a group is complete."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.compiler import never_traced
from mezzo.distributed.optimizers import local_parameter, localised
from mezzo.engine import gradients
from mezzo.engine.loss_scale import LossScale
from mezzo.engine.optim import lean
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.optim.storage import loses_updates
from mezzo.engine.region import updating
from mezzo.engine.rules import Rules
from mezzo.engine.statistics import RunningStatistics
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF, widen
from mezzo.names import parameter_names, unique_labels
from mezzo.policy import Policy
from mezzo.training import arguments, releasing, resuming
from mezzo.training.average import Average
from mezzo.training.group import Group
from mezzo.training.ranks import Ranks
from mezzo.training.skips import Skips


@dataclasses.dataclass(frozen=True)
class Step:
    """What one call of an updater did."""

    stepped: bool = False
    """The optimiser moved."""
    skipped: bool = False
    """A group was dropped because its gradient was not finite. With released gradients, some of it was."""
    grad_norm: float | None = None
    """The norm of the group's gradient before clipping, or None if no group with any weight ended."""


class Updater:
    """Call it with each micro-batch's loss. Make one with `Runtime.updater`."""

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedulers: Sequence[Any],
        averages: Sequence[Average],
        *,
        accumulate: int,
        clip_norm: float | None,
        before_step: Callable[[], object] | None,
        release_gradients: bool,
        policy: Policy,
        device: torch.device,
        models: Iterable[nn.Module],
        statistics: RunningStatistics,
        ranks: Ranks | None,
    ) -> None:
        arguments.check_optimizers(optimizers)
        arguments.check_schedulers(schedulers, optimizers)
        arguments.check_settings(accumulate, clip_norm, before_step)
        arguments.check_averages(averages)
        if release_gradients:
            arguments.check_release(optimizers, accumulate, clip_norm, before_step, alone=ranks is None)
        for optimizer in optimizers:
            lean.check(optimizer, policy)
            if policy.weights in HALF and lean.of(optimizer) is None:
                lean.adopt(optimizer, policy)  # Its own step would round most updates away.
        self._optimizers, self._schedulers, self._averages = optimizers, schedulers, averages
        self._release_gradients = release_gradients
        self._accumulate, self._clip_norm, self._before_step = accumulate, clip_norm, before_step
        self._policy, self._device, self._models = policy, device, models
        self._rules = Rules(device, policy.compute, policy.tf32)
        self._skips = Skips(LossScale() if policy.scale_loss else None)
        self._group = Group()
        self._statistics, self._ranks = statistics, ranks
        statistics.remember()
        self._check_parameters(self._parameters())

    @never_traced
    def __call__(self, loss: Tensor, weight: float | Tensor = 1, retain_graph: bool = False) -> Step:
        """Add the gradient of `loss`, a mean over `weight` items, and step if that completes a group."""
        with self._updating() as parameters:
            self._check_parameters(parameters)
            weight = arguments.checked_weight(weight, self._device)
            if self._release_gradients:
                return self._release(loss, arguments.checked_weight(float(weight), self._device), retain_graph)
            if self._ranks:
                weight = float(arguments.checked_weight(float(weight), self._device))
                backward = functools.partial(self._backward, loss, weight, parameters, retain_graph)
                alone, last = self._accumulate == 1, self._group.calls + 1 >= self._accumulate
                self._ranks.add(self._group, loss, weight, parameters, backward, alone=alone, last=last)
            elif isinstance(weight, Tensor) or weight > 0:
                self._backward(loss, weight, parameters, retain_graph)
            self._group.calls += 1
            return self._finish(parameters) if self._group.calls >= self._accumulate else Step()

    @never_traced
    def flush(self) -> Step:
        """Step on a group that is still short of `accumulate` calls. Without one, do nothing."""
        with self._updating() as parameters:
            begun = self._ranks.has_calls(self._group) if self._ranks else self._group.calls
            return self._finish(parameters) if begun else Step()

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
        """`torch.autograd.grad` under the loss scale. It builds a graph by default, as a penalty needs."""
        if self._ranks and self._ranks.sharding:
            raise UsageError("FSDP frees weights that a second derivative needs. Use strategy='ddp' for update.grad.")
        scale = self._skips.scale
        self._group.scaled_in_forward = True
        with updating(self._rules):
            scaled = [widen(output) * scale for output in arguments.as_list(outputs)]
            found = torch.autograd.grad(scaled, inputs, grad_outputs, create_graph=create_graph, **options)
            return tuple(grad if grad is None else widen(grad) / scale for grad in found)

    def _parameters(self) -> list[Tensor]:
        found = dict.fromkeys(p for optimizer in self._optimizers for p in parameters_of(optimizer))
        return list(map(local_parameter, found) if self._ranks else found)

    @contextmanager
    def _updating(self) -> Iterator[list[Tensor]]:
        for average in self._averages:
            average.check_not_applied()
        with updating(self._rules):
            yield self._parameters()

    def _check_parameters(self, parameters: Sequence[Tensor]) -> None:
        for parameter in parameters:
            if loses_updates(parameter, self._policy):
                raise UsageError(
                    f"The parameter {self._labels()[parameter]} is trainable but stored in {parameter.dtype}, "
                    "which would round its updates away. Call rt.prepare(model, optimizer) after unfreezing or "
                    "adding it."
                )

    def _labels(self) -> dict[Tensor, str]:
        return unique_labels(self._parameters(), parameter_names(self._models))

    @torch.enable_grad()
    def _backward(self, loss: Tensor, weight: float | Tensor, parameters: Sequence[Tensor], retain: bool) -> None:
        loss, alone = arguments.checked_loss(loss), self._accumulate == 1
        try:
            if isinstance(weight, Tensor) or weight > 0:
                self._group.add(loss, weight, self._skips.scale, parameters, retain, alone)
            else:
                self._group.add_nothing(loss, parameters, retain, alone)
        except BaseException:
            self._group = Group()  # Part of this gradient is in the sums, and cannot be taken out again.
            raise

    def _finish(self, parameters: Sequence[Tensor]) -> Step:
        group, self._group = self._group, Group()
        try:
            if self._ranks:
                self._ranks.close(group, parameters)
            group.coalesce()
            group.attach(parameters)
            return self._apply(group, parameters)
        finally:
            gradients.clear(parameters)

    def _apply(self, group: Group, parameters: Sequence[Tensor]) -> Step:
        # Where it can, unscaling waits for the clipping factor, so that one pass over the gradients does both.
        factor = group.unit() / self._skips.scale
        if self._before_step is not None or isinstance(factor, Tensor):
            gradients.multiply(_gradients(parameters), factor)
            factor = 1.0
        unedited = None
        if self._before_step is not None and (isinstance(group.total, Tensor) or group.total > 0):
            unedited = self._own_norm(parameters)
            with self._ranks.showing_gradients(parameters) if self._ranks else nullcontext():
                self._before_step()

        grads, buffers, own_norm = _gradients(parameters), self._statistics.buffers(), self._own_norm(parameters)
        if unedited is not None:  # Clamping turns inf into a number, and must not hide an overflow.
            own_norm = torch.where(unedited.isfinite(), own_norm, unedited)
        norm, statistics_norm, loss_sum, total = _read(
            self._device,
            own_norm,
            gradients.total_norm((buffer.live for buffer in buffers), self._device),
            group.loss_sum,
            group.total,
        )
        if self._ranks:
            norm, loss_sum, group.scaled_in_forward = self._ranks.combine(norm, loss_sum, group.scaled_in_forward)
        norm *= factor
        self._statistics.settle(buffers, statistics_norm, dropped=not (total > 0 and math.isfinite(norm)))
        if not 0 <= total < math.inf:
            raise arguments.bad_weight(total)
        if total == 0:
            return Step()
        if not math.isfinite(norm):
            faulty = (self._labels()[p] for p in parameters if p.grad is not None and not gradients.is_finite(p.grad))
            self._skips.count_skip(faulty, scale_to_blame=math.isfinite(loss_sum) or group.scaled_in_forward)
            return Step(skipped=True, grad_norm=norm)

        if not grads:
            warnings.warn(
                "The loss reached none of this optimiser's parameters. Build the optimiser from the model that "
                "computes the loss.",
                stacklevel=4,
            )
        if self._clip_norm is not None:
            factor *= min(1.0, self._clip_norm / (norm + 1e-6))  # The epsilon of clip_grad_norm_.
        self._step_optimizers(grads, factor)
        self._follow_step()
        self._skips.count_success()
        return Step(stepped=True, grad_norm=norm)

    def _own_norm(self, parameters: Sequence[Tensor]) -> Tensor:
        counted = self._ranks.part_of_norm(parameters) if self._ranks else parameters
        return gradients.total_norm(_gradients(counted), self._device)

    def _step_optimizers(self, grads: Sequence[Tensor], factor: float) -> None:
        if self._policy.weights not in HALF:
            gradients.multiply(grads, factor)
        for optimizer in self._optimizers:
            with lean.scaling_gradients(optimizer, factor), localised(optimizer) if self._ranks else nullcontext():
                optimizer.step()

    def _release(self, loss: Tensor, weight: float | Tensor, retain_graph: bool) -> Step:
        group, self._group, released = self._group, Group(), releasing.Released()
        if weight > 0:
            with torch.enable_grad():
                released = releasing.backward(
                    arguments.checked_loss(loss), self._skips.scale, self._optimizers, retain_graph
                )
        skipped, buffers = not math.isfinite(released.norm), self._statistics.buffers()
        statistics_norm = gradients.total_norm((buffer.live for buffer in buffers), self._device).item()
        self._statistics.settle(buffers, statistics_norm, dropped=skipped or not released.stepped)
        if released.stepped:
            self._follow_step()
        if skipped:
            faulty = (self._labels()[p] for p in self._parameters() if released.is_faulty(p))
            self._skips.count_skip(faulty, scale_to_blame=bool(loss.isfinite()) or group.scaled_in_forward)
        elif released.stepped:
            self._skips.count_success()
        return Step(released.stepped, skipped, released.norm if weight > 0 else None)

    def _follow_step(self) -> None:
        for scheduler in self._schedulers:
            scheduler.step()
        for average in self._averages:
            average.update()

    def state_dict(self) -> dict[str, Any]:
        """The schedulers, the averages, the loss scale, a half-finished group and the random state."""
        return resuming.capture(self._parts())

    def for_other_ranks(self, saved: Sequence[dict[str, Any]], rank: int) -> dict[str, Any]:
        """This rank's state, from that of another number of ranks. `rt.load` calls it."""
        return resuming.for_other_ranks(saved, rank)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skips, self._group = resuming.restore(self._parts(), state)

    def _parts(self) -> resuming.Parts:
        return resuming.Parts(
            schedulers=self._schedulers,
            averages=self._averages,
            statistics=self._statistics,
            skips=self._skips,
            group=self._group,
            labels=self._labels(),
            accumulate=self._accumulate,
            sharded=self._ranks is not None and self._ranks.sharding and self._ranks.world.size > 1,
            device=self._device,
        )


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _read(device: torch.device, *numbers: float | Tensor) -> list[float]:
    """Bring all of a step's numbers to the host at once, which is its only wait for the device."""
    tensors = [number.to(device, torch.float32) for number in numbers if isinstance(number, Tensor)]
    values = iter(torch.stack(tensors).tolist())
    return [next(values) if isinstance(number, Tensor) else number for number in numbers]
