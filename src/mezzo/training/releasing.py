"""Stepping parameters as their gradients arrive, so that the gradients never exist all at once.

Clipping needs the norm before the first of those steps. So with `clip_norm`, one backward pass only measures it, and
a second computes the same gradients again and steps on them.
"""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch import compiler
from mezzo._torch.autograd import Graph, graph_of, has_checkpoints
from mezzo._torch.optimizers import runs_users_code
from mezzo._torch.tensors import is_aliased, set_grad, sparse_values
from mezzo.engine import backward, gradients, step
from mezzo.engine.core import Engine
from mezzo.engine.guard import SKIP_LIMIT, Check, Guard, Pending, found_inf
from mezzo.engine.loss_scale import FLOOR, RETREAT
from mezzo.engine.optim import borrowing
from mezzo.errors import MezzoError
from mezzo.kernels import steps
from mezzo.training import arguments, arriving, repeating, stepping
from mezzo.training.arriving import Arrivals, LateReads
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
        self._late: set[Tensor] = set()
        self._inspected: set[int] = set()
        if clip_norm is not None:
            repeating.expect(engine)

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

    def _inspect(self, graph: Graph, parameters: Sequence[Tensor]) -> bool:
        """It reads every saved tensor, which is too slow for each step. A graph is known by its size.

        Returns whether to watch the next pass too. Compiled code would run uncompiled if it were watched.
        """
        self._inspected.add(len(graph.nodes))
        self._late |= arriving.needed_late(graph, parameters)
        arriving.warn_if_compiled_whole(graph, parameters)
        return has_checkpoints(graph) and not compiler.is_in_use()

    def _in_one_pass(self, loss: Tensor, weight: float | Tensor, places: Places, retain_graph: bool) -> Step:
        is_watched = not self._inspected and self._inspect(graph_of([loss]), list(places))
        reads = LateReads() if is_watched else None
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

        arrivals = Arrivals(list(places), step_if_finite, self._late, reads=reads)
        self._backward(loss, retain_graph, arrivals, nullcontext())
        if reads is not None and reads.found:
            self._late |= reads.found
            names = ", ".join(sorted(self._guard.labels(list(places))[parameter] for parameter in reads.found))
            raise MezzoError(
                f"An activation checkpoint read {names:.200} after its step, so this step's gradients were wrong. With "
                "release_gradients=True, pass the checkpoint `weight.detach().clone()`, or give a clip_norm."
            )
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
        if self._guard.skips_in_a_row + 1 >= SKIP_LIMIT:
            size = 0  # One more skip is an error, which names a parameter.
        graph = graph_of([loss])
        is_watched = len(graph.nodes) not in self._inspected and self._inspect(graph, parameters)
        repeat = Repeat(graph, parameters, self._engine)
        check, suspects = self._measure(loss, weight, parameters, size, repeat, is_watched)
        if not self._counts(check):
            return Step()
        stepped = math.isfinite(check.norm)
        if stepped:
            stepping.check_progress(self._optimizers, check.norm, bool(self._parts))
            factor = stepping.clip_factor(check.norm, self._clip_norm)
            is_shown = factor != 1 and stepping.shows_gradients(self._optimizers, parameters)
            take = functools.partial(self._step_clipped, places, factor, is_shown)
            arrivals = Arrivals(parameters, take, self._late, size, self._parts)
            self._backward(loss, retain_graph, arrivals, repeat.last_pass())
        # Only now, since it moves the loss scale, which both passes must share.
        faulty = (self._guard.labels(parameters)[p] for p in parameters if p in suspects)
        self._guard.conclude(check, faulty, had_bad_batch=not math.isfinite(check.others[1]))
        return Step(stepped, not stepped, check.norm)

    def _measure(
        self,
        loss: Tensor,
        weight: float | Tensor,
        parameters: list[Tensor],
        size: int,
        repeat: Repeat,
        is_watched: bool,
    ) -> tuple[Check, set[Tensor]]:
        """Return what the step's one wait shows, and the parameters whose gradients may not be finite."""
        norms: list[Tensor] = []
        buckets: list[list[Tensor]] = []

        def measure(bucket: list[Tensor]) -> None:
            buckets.append(bucket)
            norms.append(gradients.total_norm(gradients.of(bucket), self._engine.device))

        reads = LateReads() if is_watched else None
        arrivals = Arrivals(parameters, measure, self._late, size, self._parts, reads)
        self._backward(loss, True, arrivals, repeat.early_pass())
        changes = [number for _, number in repeat.hooks.changes]
        check = self._guard.read(self._guard.measure(_total(norms)), weight, loss.detach(), *norms, *changes)
        numbers = check.others[2:]
        repeat.hooks.learn(numbers[len(norms) :])
        # The norms of a gradient's parts do not give that of their sum.
        was_early = any(count > self._parts.get(parameter, 1) for parameter, count in arrivals.counts.items())
        self._parts = arrivals.counts
        if was_early or self._lower_first_scale(check):
            return self._measure(loss, weight, parameters, size, repeat, is_watched)
        if reads is not None:
            self._late |= reads.found
        pairs = zip(buckets, numbers, strict=False)
        return check, {parameter for bucket, norm in pairs if not math.isfinite(norm) for parameter in bucket}

    def _lower_first_scale(self, check: Check) -> bool:
        """The first steps in fp16 would otherwise be skipped one after another while the loss scale came down."""
        scale = self._engine.loss_scale
        if scale is None or scale.has_stepped or not check.overflowed or scale.value <= FLOOR:
            return False
        scale.value = max(scale.value / RETREAT, FLOOR)
        return True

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
        self, loss: Tensor, retain_graph: bool, arrivals: Arrivals, around: AbstractContextManager[Any]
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
