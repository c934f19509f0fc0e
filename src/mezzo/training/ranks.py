"""What an updater does so that the groups of all ranks make one group."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mezzo.distributed import arrivals, replicas
from mezzo.distributed.ddp import Reducer
from mezzo.distributed.world import World
from mezzo.errors import UsageError
from mezzo.shards import Shard, shard_of, shards_of
from mezzo.training.group import Group


class _Tally(NamedTuple):
    """Of all ranks, counting the present call."""

    largest: float
    total: float
    calls: float
    any_weight: bool
    all_weights: bool
    all_graphs: bool


class Ranks:
    """Sharded gradients are reduced in every backward pass, so no rank holds a whole one. The others, in the last."""

    def __init__(self, world: World, sharding: bool, dtype: torch.dtype, models: Iterable[nn.Module]) -> None:
        self.world, self.sharding, self._dtype, self._owners = world, sharding, dtype, replicas.Owners(models)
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
    ) -> None:
        """Run `backward` among whatever it has to send and receive."""
        if self._reducer and self._reducer.is_mid_round:  # An error cut it short.
            self._reducer = None
        has_graph = isinstance(loss, Tensor) and loss.requires_grad
        tally = self._count(group, weight, has_graph) if last or self.sharding else None
        self._final = tally if last else None
        if tally and self.sharding:
            self._add_sharded(group, weight, shards_of(parameters), backward, tally(), alone)
            return
        with ExitStack() as stack:
            if tally and weight > 0 and (reducer := self._reducer_for(parameters)):
                # The tally is not awaited until there is something to send, so no rank waits on another's forward.
                stack.enter_context(reducer.overlapping(lambda: _common_unit(group, tally())))
            if weight > 0 or has_graph:
                backward()

    def _add_sharded(
        self,
        group: Group,
        weight: float,
        shards: Sequence[Shard],
        backward: Callable[[], None],
        tally: _Tally,
        alone: bool,
    ) -> None:
        if not tally.any_weight:
            return
        if not tally.all_graphs:
            raise UsageError(
                "Under FSDP every rank takes part in every backward pass, but one rank's loss depends on no weight. "
                "Compute it from the model there too, and pass weight=0 if the batch is not to count."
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
            max(float(group.largest), weight), float(group.total) + weight, group.calls + calls, weight, has_graph
        )

        @functools.cache
        def tally() -> _Tally:
            largest, totals, counts, weights, graphs = gathered()
            return _Tally(max(largest), math.fsum(totals), max(counts), any(weights), all(weights), all(graphs))

        return tally

    def has_calls(self, group: Group) -> bool:
        """For `flush`: whether any rank has begun a group. One that has not still takes part in the step."""
        self._final = self._count(group, 0.0, has_graph=False, calls=0)
        return self._final().calls > 0

    def _reducer_for(self, parameters: Sequence[Tensor]) -> Reducer | None:
        whole = [parameter for parameter in parameters if parameter.requires_grad and shard_of(parameter) is None]
        if self._reducer is None or list(map(id, self._reducer.parameters)) != list(map(id, whole)):
            self._reducer = None  # Frees the old buckets first.
            self._reducer = Reducer(whole, self._dtype) if whole else None
        return self._reducer

    def close(self, group: Group, parameters: Sequence[Tensor]) -> None:
        """Turn this rank's group into the mean of all ranks' groups."""
        assert self._final is not None
        if (tally := self._final()).total:
            group.share(tally.largest)
            if reducer := self._reducer_for(parameters):
                self._reduce(reducer, group)
            replicas.share_new(parameters, self.world)
            replicas.merge_buffers(self._owners.of(parameters), float(group.total) / tally.total, self.world)
        group.total = tally.total / self.world.size

    def _reduce(self, reducer: Reducer, group: Group) -> None:
        means = reducer.finish(group.sums)
        left = {p: group.sums.pop(p) for p in reducer.parameters if p in group.sums}
        (left_on_each_rank,) = self.world.gather(len(left))
        if any(left_on_each_rank):
            for parameter, mean in replicas.average_by_hand(reducer.parameters, left, self.world).items():
                means[parameter] = means[parameter] + mean if parameter in means else mean
        group.sums |= means

    def showing_gradients(self, parameters: Sequence[Tensor]) -> AbstractContextManager[None]:
        return arrivals.showing(shards_of(parameters))

    def part_of_norm(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Those whose gradients this rank measures: its shards, and its share of what all ranks hold."""
        loads, own = [0] * self.world.size, []
        for parameter in parameters:
            if shard_of(parameter) is None:
                idlest = loads.index(min(loads))
                loads[idlest] += parameter.numel()
                if idlest != self.world.rank:
                    continue
            own.append(parameter)
        return own

    def combine(self, norm: float, loss_sum: float, scaled_in_forward: bool) -> tuple[float, float, bool]:
        norms, loss_sums, scaled = self.world.gather(norm, loss_sum, scaled_in_forward)
        return math.sqrt(sum(norm * norm for norm in norms)), sum(loss_sums), any(scaled)


def _common_unit(group: Group, tally: _Tally) -> float | None:
    """The factor from this rank's largest weight to the largest anywhere, or None if sending has to wait.

    A rank with no weight sends only after its backward, and messages must not cross a SyncBatchNorm's.
    """
    return float(group.largest) / tally.largest if tally.all_weights else None
