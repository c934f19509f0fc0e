"""Reducing a model's gradients over ranks in the user's own `backward()`, so that `.grad` is then the mean."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from mezzo._torch.tensors import set_grad
from mezzo.distributed import arrivals
from mezzo.distributed.ddp import Reducer, reducer_for
from mezzo.distributed.world import World
from mezzo.engine.records import GradientSync, peek_all, record_of
from mezzo.engine.shards import shard_of, shards_of
from mezzo.kernels.operands import widen

orders = itertools.count()


class ModelSync:
    """Of the parameters of one model. Ranks may reach different ones, but each pass must reach the same models."""

    is_foreign = False
    takes_fp32_sums = True

    def __init__(self, parameters: Sequence[Tensor], world: World, dtype: torch.dtype) -> None:
        self.order = next(orders)
        self.pauses = 0
        self.is_unreduced = False
        """`.grad` holds a part that is this rank's alone."""
        self._shards = shards_of(parameters)
        self.is_sharded = bool(self._shards)
        self._replicated = [parameter for parameter in parameters if shard_of(parameter) is None]
        self._world = world
        self._dtype = dtype
        self._reducer: Reducer | None = None

    @contextmanager
    def around_backward(self, *, reduce: bool, overlap: bool) -> Iterator[None]:
        if not reduce:
            yield
            return
        sums = {parameter for parameter in self._replicated if parameter.grad is not None}
        reducer = None if self.pauses else self._ready_reducer()
        with ExitStack() as stack:
            if self._shards:
                stack.enter_context(self._receiving_shards())
            if reducer is not None and overlap:
                stack.enter_context(reducer.overlapping(lambda: 1.0))
            self.is_unreduced = True
            yield
        if not self.pauses:
            self._finish(reducer, sums)

    @contextmanager
    def _receiving_shards(self) -> Iterator[None]:
        """They are reduced in every pass, paused or not, so that no rank holds a whole gradient."""
        arrivals.hide(self._shards)
        sums = {shard for shard in self._shards if shard.local.grad is not None}
        for shard in sums:
            set_grad(shard.local, widen(shard.local.grad))  # type: ignore[arg-type]
        try:
            with arrivals.receiving(self._shards, muted=False, alone=not sums):
                yield
            for shard in arrivals.unreached(self._shards, self._world):
                if shard not in sums:
                    shard.local.grad = None
        finally:
            arrivals.show(self._shards)

    def reduce(self) -> None:
        """For a step that follows passes which were all paused."""
        self._finish(self._ready_reducer(), sums=set(self._replicated))

    def _ready_reducer(self) -> Reducer | None:
        records = peek_all(self._replicated)
        trained = [
            p for p, record in zip(self._replicated, records, strict=True) if p.requires_grad and record.sync is self
        ]
        self._reducer = reducer_for(trained, self._dtype, self._reducer)
        return self._reducer

    def _finish(self, reducer: Reducer | None, sums: set[Tensor]) -> None:
        """A part that was reduced before is the same on all ranks, and so is its own mean."""
        self.is_unreduced = False
        if reducer is None:
            return
        own = {parameter: parameter.grad for parameter in reducer.parameters if parameter.grad is not None}
        for parameter in own:
            parameter.grad = None
        # Ranks must round alike, so one that has begun a sum keeps them all in fp32.
        (has_sums,) = self._world.gather(bool(sums))
        for parameter, mean in reducer.finish(own, self._world).items():
            if mean.dtype is not parameter.dtype and any(has_sums):
                parameter.grad_dtype = None
            # A copy, since the user may keep a gradient while the next pass overwrites its bucket.
            parameter.grad = mean.to(mean.dtype if any(has_sums) else parameter.dtype, copy=True)

    def accumulators(self) -> list[Tensor]:
        return [shard.local for shard in self._shards]

    def on_any_rank(self, condition: bool) -> bool:
        return any(self._world.gather(condition)[0]) if self._shards else condition


def assign(parameters: Sequence[Tensor], world: World | None, dtype: torch.dtype) -> None:
    """Give these parameters one sync. With no `world` they are this rank's alone."""
    sync = None if world is None else ModelSync(parameters, world, dtype)
    for parameter in parameters:
        record_of(parameter).sync = sync


def of(parameters: Iterable[Tensor]) -> list[GradientSync]:
    """In the order in which the ranks use them."""
    found = {record.sync for record in peek_all(parameters) if record.sync is not None}
    return sorted(found, key=lambda sync: sync.order)


@contextmanager
def paused(parameters: Iterable[Tensor]) -> Iterator[None]:
    syncs = of(parameters)
    with ExitStack() as stack:
        for sync in syncs:
            if isinstance(sync, ModelSync):
                sync.pauses += 1
                stack.callback(_resume, sync)
            else:
                stack.enter_context(sync.wrapper().no_sync())  # type: ignore[attr-defined]
        yield


def _resume(sync: ModelSync) -> None:
    sync.pauses -= 1
