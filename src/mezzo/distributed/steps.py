"""The user's optimiser under several ranks. It lists the model's parameters, and for each step it sees their shards."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.tracing import EagerDispatchMode
from mezzo.distributed import arrivals, replicas, syncs
from mezzo.distributed.world import World
from mezzo.engine.core import Engine
from mezzo.engine.optim import moments, storage
from mezzo.engine.optim.borrowing import mixes_rows, parameters_of, steps_each_parameter_alone
from mezzo.engine.records import peek
from mezzo.engine.shards import shard_of, shards_of
from mezzo.errors import UsageError
from mezzo.kernels.operands import Args, Kwargs, tensors_in

_REDUCTIONS = ("sum", "mean", "var", "std", "max", "min", "amax", "amin", "median", "norm", "linalg_vector_norm")
_MIXING_OPS = {*_REDUCTIONS, "_foreach_norm", "dot", "mv", "mm", "bmm", "addmm", "baddbmm", "topk", "sort"}


def _needs_whole_tensors(optimizer: Optimizer) -> UsageError:
    return UsageError(
        f"{type(optimizer).__name__}'s step mixes the rows of a weight, and under FSDP a rank has only some of them. "
        "Use strategy='ddp', or an optimiser that works element by element, such as AdamW."
    )


class _RefusingMixing(EagerDispatchMode):
    def __init__(self, optimizer: Optimizer) -> None:
        super().__init__()
        self._optimizer = optimizer

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        is_mixing = op.overloadpacket.__name__ in _MIXING_OPS
        if is_mixing and any(tensor.is_floating_point() and tensor.ndim for tensor in tensors_in(args, {})):
            raise _needs_whole_tensors(self._optimizer)
        return op(*args, **(kwargs or {}))


class RankSteps:
    """The engine's `Peers`."""

    def __init__(self, engine: Engine, world: World, is_sharding: bool) -> None:
        self.world = world
        self.gather = world.gather
        self.sum = world.sum
        self._policy = engine.policy
        self._is_sharding = is_sharding
        self._owners = replicas.Owners(engine.models)
        self._watched: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._localised: list[Optimizer] = []

    def check(self, optimizer: Optimizer) -> None:
        if self._is_sharding and mixes_rows(optimizer):
            raise _needs_whole_tensors(optimizer)

    def watched(self, optimizer: Optimizer, own_step: Callable[..., Any]) -> Callable[..., Any]:
        """What an optimiser from outside `torch.optim` does with a shard shows only in its first step."""
        if optimizer in self._watched or steps_each_parameter_alone(optimizer):
            return own_step

        def step(*args: Any, **kwargs: Any) -> Any:
            with _RefusingMixing(optimizer) if shards_of(parameters_of(optimizer)) else nullcontext():
                result = own_step(*args, **kwargs)
            self._watched.add(optimizer)
            return result

        return step

    def adopt(self, optimizer: Optimizer) -> None:
        self.check(optimizer)
        for parameter in parameters_of(optimizer):
            shard = shard_of(parameter)
            if shard is None:
                continue
            storage.refuse_sharded_frozen(local_parameter(parameter), self._policy)
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if name not in moments.SCALARS and isinstance(value, Tensor) and value.shape == shard.whole.shape:
                    state[name] = shard.cut(value).clone()
        self.share_new(parameters_of(optimizer))

    def share_new(self, parameters: Sequence[Tensor]) -> None:
        """Give rank 0's values to those that no `prepare` has seen, such as a group that was added to an optimiser."""
        new = [parameter for parameter in parameters if not peek(parameter).is_on_all_ranks]
        replicas.copy_from_rank_0(new, self.world)
        replicas.mark(new, shared=True)
        unsynced = [parameter for parameter in new if peek(parameter).sync is None]
        if unsynced:
            syncs.assign(unsynced, self.world, self._policy.reduce)
            peek(unsynced[0]).sync.is_unreduced = True  # type: ignore[union-attr]

    def merge_buffers(self, parameters: Sequence[Tensor], share: float) -> None:
        replicas.merge_buffers(self._owners.of(parameters), share, self.world)

    @contextmanager
    def localised(self, optimizer: Optimizer) -> Iterator[None]:
        # A wrapper shares its groups with the optimiser that it wraps, and must find them as it left them.
        is_outermost = not any(other.param_groups is optimizer.param_groups for other in self._localised)
        self._localised.append(optimizer)
        _rebind(optimizer, local_parameter)
        try:
            yield
        finally:
            self._localised.remove(optimizer)
            if is_outermost:
                _rebind(optimizer, _shown)

    @contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        parameters = parameters_of(optimizer)
        self.share_new(parameters)
        own = [sync for sync in syncs.of(parameters) if isinstance(sync, syncs.ModelSync)]
        # A rank may have had no batch, so they must agree on what is left to reduce.
        for sync, on_each_rank in zip(own, self.gather(*(sync.is_unreduced for sync in own)), strict=True):
            if any(on_each_rank):
                sync.reduce()
        if own:
            self.merge_buffers(parameters, 1 / self.world.size)
        with self.on_shards(optimizer):
            yield

    @contextmanager
    def on_shards(self, optimizer: Optimizer) -> Iterator[None]:
        shards = shards_of(parameters_of(optimizer))
        arrivals.hide(shards)
        try:
            with self.localised(optimizer):
                yield
        finally:
            arrivals.show(shards)

    def part_of_norm(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        """Its shards, and its share of what all ranks hold."""
        loads = [0] * self.world.size
        own = []
        for parameter in parameters:
            if shard_of(parameter) is None:
                idlest = loads.index(min(loads))
                loads[idlest] += parameter.numel()
                if idlest != self.world.rank:
                    continue
            own.append(parameter)
        return own


def local_parameter(parameter: Tensor) -> Tensor:
    """Its shard if it has one, frozen or not as the model's parameter now is."""
    shard = shard_of(parameter)
    return parameter if shard is None else shard.local.requires_grad_(shard.whole.requires_grad)


def _shown(parameter: Tensor) -> Tensor:
    shard = shard_of(parameter)
    return parameter if shard is None else shard.whole


def _rebind(optimizer: Optimizer, replace: Callable[[Tensor], Tensor]) -> None:
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            new = replace(old)
            if new is not old:
                group["params"][place] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)
