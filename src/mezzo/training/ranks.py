"""What an updater does so that the groups of all ranks make one group."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mezzo.distributed import arrivals, replicas, syncs
from mezzo.distributed.ddp import Reducer, reducer_for
from mezzo.distributed.steps import RankSteps
from mezzo.engine.records import peek_all
from mezzo.engine.shards import Shard, shard_of, shards_of
from mezzo.errors import UsageError
from mezzo.training.group import Group


class _Tally(NamedTuple):
    """Of all ranks, counting the present call."""

    largest: float
    total: float
    calls: float
    any_weight: bool
    all_weights: bool
    all_graphs: bool
    any_plain: bool


class Ranks:
    """Sharded gradients are reduced in every backward pass, so no rank holds a whole one. The others, in the last."""

    def __init__(self, steps: RankSteps, sharding: bool, dtype: torch.dtype) -> None:
        self.steps = steps
        self.world = steps.world
        self.sharding = sharding
        self._dtype = dtype
        self._reducer: Reducer | None = None
        self._final: Callable[[], _Tally] | None = None

    def add(
        self,
        group: Group,
        loss: Any,
        weight: float,
        parameters: Sequence[Tensor],
        backward: Callable[[], None],
        *,
        alone: bool,
        last: bool,
        overlap: bool,
    ) -> None:
        """Run `backward` among whatever it has to send and receive."""
        has_graph = isinstance(loss, Tensor) and loss.requires_grad
        in_step = self.sharding or any(sync.is_foreign for sync in syncs.of(parameters))
        tally = self._count(group, weight, has_graph) if last or in_step else None
        self._final = tally if last else None
        if last:
            self._ready_reducer(parameters)
        if tally and in_step:
            self._add_in_step(group, weight, shards_of(parameters), backward, tally(), alone)
            return
        with ExitStack() as stack:
            if tally and weight > 0 and self._reducer and overlap:
                # The tally is not awaited until there is something to send, so no rank waits on another's forward.
                stack.enter_context(self._reducer.overlapping(lambda: _common_factor(group, tally())))
            if weight > 0 or has_graph:
                backward()

    def _add_in_step(
        self,
        group: Group,
        weight: float,
        shards: Sequence[Shard],
        backward: Callable[[], None],
        tally: _Tally,
        alone: bool,
    ) -> None:
        """FSDP, or the user's own DDP, adds the ranks' gradients in this pass, so they must be weighed alike now."""
        if not tally.any_weight:
            return
        if not tally.all_graphs:
            raise UsageError(
                "Under FSDP, or a DDP of your own, every rank takes part in every backward pass, but one rank's loss "
                "depends on no weight. Compute it from the model there too, and pass weight=0 if it is not to count."
            )
        group.share(tally.largest)
        had = set(group.sums)
        with arrivals.receiving(shards, muted=weight == 0, alone=alone):
            backward()
        for shard in arrivals.unreached(shards, self.world):
            if shard.local not in had:
                group.sums.pop(shard.local, None)

    def _count(self, group: Group, weight: float, has_graph: bool, calls: int = 1) -> Callable[[], _Tally]:
        gathered = self.world.start_gathering(
            max(float(group.largest), weight),
            float(group.total) + weight,
            group.calls + calls,
            weight,
            has_graph,
            bool(group.plain),
        )

        @functools.cache
        def tally() -> _Tally:
            largest, totals, counts, weights, graphs, plain = gathered()
            total = math.fsum(totals)
            return _Tally(max(largest), total, max(counts), any(weights), all(weights), all(graphs), any(plain))

        return tally

    def has_calls(self, group: Group, parameters: Sequence[Tensor]) -> bool:
        """For `flush`: whether any rank has begun a group. One that has not still takes part in the step."""
        self._final = self._count(group, 0.0, has_graph=False, calls=0)
        self._ready_reducer(parameters)
        return self._final().calls > 0

    def _ready_reducer(self, parameters: Sequence[Tensor]) -> None:
        replicated = [
            parameter
            for parameter, record in zip(parameters, peek_all(parameters), strict=True)
            if parameter.requires_grad and record.shard is None and not (record.sync and record.sync.is_foreign)
        ]
        self._reducer = reducer_for(replicated, self._dtype, self._reducer)

    def close(self, group: Group, parameters: Sequence[Tensor]) -> None:
        """Turn this rank's group into the mean of all ranks' groups."""
        assert self._final is not None
        tally = self._final()
        if tally.total:
            group.share(tally.largest)
            if self._reducer:
                group.sums |= self._reducer.finish(group.sums, self.world)
            if tally.any_plain:  # It may have been made under `no_sync`. If not, it is its own mean.
                replicated = [parameter for parameter in parameters if shard_of(parameter) is None]
                group.plain |= replicas.average_by_hand(replicated, group.plain, self.world)
            self.steps.share_new(parameters)
            self.steps.merge_buffers(parameters, float(group.total) / tally.total)
        group.total = tally.total / self.world.size


def _common_factor(group: Group, tally: _Tally) -> float | None:
    """The factor from this rank's largest weight to the largest anywhere, or None if sending has to wait.

    A rank with no weight sends only after its backward, and messages must not cross a SyncBatchNorm's.
    """
    return float(group.largest) / tally.largest if tally.all_weights else None
