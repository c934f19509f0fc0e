"""Stepping parameters as their gradients arrive, so that the gradients never exist all at once.

Clipping needs the norm before the first of those steps. So with `clip_norm`, one backward pass only measures it, and
a second computes the same gradients again and steps on them.
"""

import collections
import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.optimizers import runs_users_code
from mezzo._torch.tensors import is_aliased, set_grad, sparse_values
from mezzo.engine import backward, gradients, step
from mezzo.engine.core import Engine
from mezzo.engine.guard import Check, Guard, Pending, found_inf
from mezzo.engine.loss_scale import FLOOR, RETREAT
from mezzo.engine.optim import borrowing
from mezzo.errors import MezzoError
from mezzo.kernels import steps
from mezzo.training import arguments, repeating, stepping
from mezzo.training.isolation import Isolation
from mezzo.training.repeating import Repeat
from mezzo.training.stepping import Step

Places = dict[Tensor, list[tuple[int, int]]]
"""The number of each optimiser that holds a parameter, and of its group there."""

# In two passes, gradients wait in a bucket until it has this share of them. So launches do not grow with depth.
_BUCKET_SHARE = 1 / 64


class Releaser:
    """Takes an updater's steps when its gradients are released."""

    def __init__(
        self,
        engine: Engine,
        guard: Guard,
        isolation: Isolation,
        optimizers: Sequence[Optimizer],
        clip_norm: float | None,
    ) -> None:
        self._engine = engine
        self._guard = guard
        self._isolation = isolation
        self._optimizers = optimizers
        self._clip_norm = clip_norm
        # How many parts each gradient came in last time: one for each reentrant checkpoint that shares its parameter.
        self._parts: Mapping[Tensor, int] = {}
        if clip_norm is not None:
            repeating.install()

    def __call__(self, loss: Tensor, weight: float | Tensor, retain_graph: bool) -> Step:
        if not isinstance(weight, Tensor) and weight == 0:
            self._guard.drop(self._guard.read(self._guard.measure(0.0)))
            return Step()
        with torch.enable_grad():
            loss = arguments.checked_loss(loss) * 1
        places: Places = {}
        for number, optimizer in enumerate(self._optimizers):
            for index, group in enumerate(optimizer.param_groups):
                for parameter in group["params"]:
                    places.setdefault(parameter, []).append((number, index))
        run = self._in_one_pass if self._clip_norm is None else self._in_two_passes
        return run(loss, weight, places, retain_graph)

    def _in_one_pass(self, loss: Tensor, weight: float | Tensor, places: Places, retain_graph: bool) -> Step:
        device = self._engine.device
        counts = (weight > 0) & (weight < math.inf) if isinstance(weight, Tensor) else None
        is_seen = any(map(runs_users_code, self._optimizers))
        norms: dict[Tensor, Tensor | float] = {}

        def step_if_finite(bucket: list[Tensor]) -> None:
            (parameter,) = bucket
            if parameter in norms:
                raise MezzoError(
                    "A shared parameter got its gradient in parts, and was stepped on the first. With "
                    "release_gradients=True, checkpoint with use_reentrant=False, or give a clip_norm."
                )
            norm = gradients.total_norm(gradients.of(bucket), device)
            norms[parameter] = norm if steps.counts_on_device(device) else norm.item()
            factor = _factor(norms[parameter], counts, is_seen)
            if factor is not None:
                _own_grad(parameter)
                self._step(bucket, places, factor)

        self._backward(loss, retain_graph, _Arrivals(list(places), step_if_finite), nullcontext())
        check = self._guard.read(self._guard.measure(_total(list(norms.values()))), weight, *norms.values())
        if not self._counts(check):
            return Step()
        known_norms = check.others[1:]
        stepped = any(map(math.isfinite, known_norms))
        stepping.check_progress(self._optimizers, check.norm, bool(norms))
        spoilt = {parameter for parameter, norm in zip(norms, known_norms, strict=True) if not math.isfinite(norm)}
        self._guard.conclude(check, (self._guard.labels(list(places))[p] for p in places if p in spoilt))
        return Step(stepped, not math.isfinite(check.norm), check.norm)

    def _in_two_passes(self, loss: Tensor, weight: float | Tensor, places: Places, retain_graph: bool) -> Step:
        parameters = list(places)
        size = int(_BUCKET_SHARE * sum(p.numel() for p in parameters if p.requires_grad))
        repeat = Repeat(loss, parameters, self._engine)
        check, suspects = self._measure(loss, weight, parameters, size, repeat)
        if not self._counts(check):
            return Step()
        stepped = math.isfinite(check.norm)
        if stepped:
            stepping.check_progress(self._optimizers, check.norm, bool(self._parts))
            factor = stepping.clip_factor(check.norm, self._clip_norm)
            is_shown = factor != 1 and stepping.shows_gradients(self._optimizers, parameters)
            take = functools.partial(self._step_clipped, places, factor, is_shown)
            self._backward(loss, retain_graph, _Arrivals(parameters, take, size, self._parts), repeat.last_pass())
        # Only now, since it moves the loss scale, which both passes must share.
        faulty = (self._guard.labels(parameters)[parameter] for parameter in suspects)
        self._guard.conclude(check, faulty, had_bad_batch=not math.isfinite(check.others[1]))
        return Step(stepped, not stepped, check.norm)

    def _measure(
        self, loss: Tensor, weight: float | Tensor, parameters: list[Tensor], size: int, repeat: Repeat
    ) -> tuple[Check, list[Tensor]]:
        """Return what the step's one wait shows, and the parameters whose gradients may not be finite."""
        norms: list[Tensor] = []
        buckets: list[list[Tensor]] = []

        def measure(bucket: list[Tensor]) -> None:
            buckets.append(bucket)
            norms.append(gradients.total_norm(gradients.of(bucket), self._engine.device))

        arrivals = _Arrivals(parameters, measure, size, self._parts)
        self._backward(loss, True, arrivals, repeat.early_pass())
        was_early = any(count > self._parts.get(parameter, 1) for parameter, count in arrivals.counts.items())
        self._parts = arrivals.counts
        if was_early:  # The norms of a gradient's parts do not give that of their sum.
            return self._measure(loss, weight, parameters, size, repeat)
        check = self._guard.read(self._guard.measure(_total(norms)), weight, loss.detach(), *norms)
        scale = self._engine.loss_scale
        if scale is not None and check.overflowed and not scale.has_stepped and scale.value > FLOOR:
            # The first steps would be skipped one after another while the scale came down.
            scale.value = max(scale.value / RETREAT, FLOOR)
            return self._measure(loss, weight, parameters, size, repeat)
        pairs = zip(buckets, check.others[2:], strict=True)
        return check, [max(bucket, key=Tensor.numel) for bucket, norm in pairs if not math.isfinite(norm)]

    def _step_clipped(self, places: Places, factor: float, is_shown: bool, bucket: list[Tensor]) -> None:
        for parameter in bucket:
            _own_grad(parameter)
        if self._engine.loss_scale is not None:
            # A GPU's sums vary in their last bits, so a value at the edge of fp16's range may overflow only this time.
            for grad in gradients.of(bucket):
                (sparse_values(grad) if grad.is_sparse else grad).nan_to_num_(0.0, 0.0, 0.0)
        if is_shown:
            stepping.multiply_shown(bucket, factor, self._engine.is_lean)
        self._step(bucket, places, 1.0 if is_shown else factor)

    def _step(self, bucket: list[Tensor], places: Places, factor: float | Pending) -> None:
        members = collections.defaultdict(list)
        for parameter in bucket:
            for place in places[parameter]:
                members[place].append(parameter)
        for (number, index), parameters in sorted(members.items()):
            optimizer = self._optimizers[number]
            with borrowing.only(optimizer, optimizer.param_groups[index], parameters), step.checked(factor):
                optimizer.step()

    def _backward(
        self, loss: Tensor, retain_graph: bool, arrivals: "_Arrivals", around: AbstractContextManager[Any]
    ) -> None:
        with self._isolation.around_backward(), around:
            arrivals.during(functools.partial(backward.run_unreduced, loss, self._engine, retain_graph))

    def _counts(self, check: Check) -> bool:
        """Whether the batch has any weight."""
        weight = check.others[0]
        if 0 < weight < math.inf:
            return True
        self._guard.drop(check)
        arguments.checked_weight(weight, self._engine.device)
        return False


class _Arrivals:
    """Hands whole gradients to `take`, in buckets of at least `size` elements, and then frees them."""

    def __init__(
        self,
        parameters: Sequence[Tensor],
        take: Callable[[list[Tensor]], None],
        size: int = 0,
        parts: Mapping[Tensor, int] | None = None,
    ) -> None:
        self._parameters = parameters
        self._take = take
        self._size = size
        self._parts = parts or {}
        self._bucket: dict[Tensor, None] = {}
        self._elements = 0
        # Each device's backward has a thread of its own, and a step hides the other parameters from its optimiser.
        self._turn = threading.RLock()
        self.counts: dict[Tensor, int] = {}

    def during(self, run: Callable[[], None]) -> None:
        with ExitStack() as stack:
            stack.callback(gradients.clear, self._parameters)
            for parameter in self._parameters:
                if parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(self._arrive))
            run()
            # Such as those that only an earlier, plain backward pass has reached.
            for parameter in self._parameters:
                if parameter.grad is not None and parameter not in self._bucket:
                    self.counts.setdefault(parameter, 1)
                    self._add(parameter)
            if self._bucket:
                self._flush()

    def _arrive(self, parameter: Tensor) -> None:
        with self._turn:
            if parameter.grad is not None:
                count = self.counts[parameter] = self.counts.get(parameter, 0) + 1
                if count >= self._parts.get(parameter, 1):
                    self._add(parameter)

    def _add(self, parameter: Tensor) -> None:
        self._bucket[parameter] = None
        self._elements += parameter.numel()
        if self._elements >= self._size:
            self._flush()

    @torch.no_grad()
    def _flush(self) -> None:
        bucket = list(self._bucket)
        self._bucket = {}
        self._elements = 0
        for parameter in bucket:
            if parameter.grad is not None and parameter.grad.is_sparse:
                set_grad(parameter, parameter.grad.coalesce())  # Repeated rows must add up before they are squared.
        self._take(bucket)
        gradients.clear(bucket)


def _own_grad(parameter: Tensor) -> None:
    """A step may write to it. That of `bias` in `x + bias[None]` is a view of one that backward has yet to use."""
    grad = parameter.grad
    if type(grad) is Tensor and is_aliased(sparse_values(grad) if grad.is_sparse else grad):
        set_grad(parameter, grad.clone())


def _total(norms: list[Any]) -> Tensor | float:
    if True not in [isinstance(norm, Tensor) for norm in norms]:
        return math.sqrt(sum(norm * norm for norm in norms))
    total: Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return total


def _factor(norm: Tensor | float, counts: Tensor | None, is_seen: bool) -> float | Pending | None:
    """None skips the step. One that `is_seen` by a hook must be known to be taken."""
    if not isinstance(norm, Tensor):
        return 1.0 if math.isfinite(norm) else None
    skips = found_inf(norm if counts is None else torch.where(counts, norm, math.nan))
    wait = functools.cache(lambda: None if skips.item() else 1.0)
    return wait() if is_seen else Pending(skips, 1.0, wait)
