"""The user's optimiser under several ranks. It lists the model's parameters, and for each step it sees their shards."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mezzo.distributed import replicas
from mezzo.distributed.arrivals import unreached
from mezzo.distributed.world import World
from mezzo.engine.optim import storage, weights
from mezzo.engine.optim.borrowing import parameters_of, steps_each_parameter_alone, takes_hooks
from mezzo.errors import UsageError, log
from mezzo.policy import Policy
from mezzo.shards import held, shard_of, shards_of

_HAND_STEPS = "_mezzo_hand_steps"
_NEED_WHOLE_TENSORS = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Muon)
# Those that are localised now. Any step meanwhile is theirs, or that of an optimiser which they wrap.
_driven: list[Optimizer] = []


def check_shardable(optimizer: Optimizer) -> None:
    kind = type(optimizer).__name__
    if isinstance(optimizer, _NEED_WHOLE_TENSORS):
        raise UsageError(
            f"{kind}'s step mixes the rows of a weight, and under FSDP a rank has only some of them. "
            "Use strategy='ddp', or an optimiser that works element by element, such as AdamW."
        )
    if not steps_each_parameter_alone(optimizer):
        log.warning("Under FSDP, %s sees only this rank's rows. That is exact if it works element by element.", kind)


def is_adopted(optimizer: Optimizer) -> bool:
    return _HAND_STEPS in vars(optimizer)


def adopt(optimizer: Optimizer, policy: Policy, world: World, models: Iterable[nn.Module]) -> None:
    for parameter in parameters_of(optimizer):
        if shard := shard_of(parameter):
            if storage.loses_updates(local_parameter(parameter), policy):
                raise UsageError(f"A weight was sharded frozen in {parameter.dtype}. Unfreeze it before rt.prepare.")
            state = optimizer.state.get(parameter, {})
            for name, value in state.items():
                if isinstance(value, Tensor) and value.shape == shard.whole.shape:
                    state[name] = shard.cut(value).clone()
    _rebind(optimizer, _shown)
    if not is_adopted(optimizer) and takes_hooks(optimizer):
        hand_steps = vars(optimizer)[_HAND_STEPS] = _HandSteps(world, models)
        handle = optimizer.register_step_pre_hook(hand_steps.before)
        vars(optimizer)["_optimizer_step_pre_hooks"].move_to_end(handle.id, last=False)
        optimizer.register_step_post_hook(hand_steps.after)


@functools.cache
def refuse_unprepared_steps() -> None:
    """An optimiser that mezzo has never seen would let replicas drift, or leave shards unmoved, without a word."""

    def check(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (_driven or is_adopted(optimizer)) and any(map(replicas.is_marked, parameters_of(optimizer))):
            raise UsageError(
                f"This {type(optimizer).__name__} would step on one rank's gradients alone. Give it to rt.prepare."
            )

    register_optimizer_step_pre_hook(check)


def local_parameter(parameter: Tensor) -> Tensor:
    """Its shard if it has one, frozen or not as the model's parameter now is."""
    shard = shard_of(parameter)
    return parameter if shard is None else shard.local.requires_grad_(shard.whole.requires_grad)


@contextmanager
def localised(optimizer: Optimizer) -> Iterator[None]:
    """Have the optimiser hold shards in place of sharded parameters. Its steps here take the gradients as reduced."""
    _rebind(optimizer, local_parameter)
    _driven.append(optimizer)
    try:
        yield
    finally:
        _driven.remove(optimizer)
        _rebind(optimizer, _shown)


def _shown(parameter: Tensor) -> Tensor:
    shard = shard_of(parameter)
    return parameter if shard is None else shard.whole


def _rebind(optimizer: Optimizer, replace: Callable[[Tensor], Tensor]) -> None:
    for group in optimizer.param_groups:
        for place, old in enumerate(group["params"]):
            if (new := replace(old)) is not old:
                group["params"][place] = new
                if old in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(old)


class _HandSteps:
    """Makes a plain `loss.backward(); optimizer.step()` a step on the mean gradient of all ranks."""

    def __init__(self, world: World, models: Iterable[nn.Module]) -> None:
        self._world, self._owners = world, replicas.Owners(models)

    def before(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if _driven:
            return
        if any((*args[1:], *kwargs.values())):
            raise UsageError("The gradients of step(closure) would not be shared among ranks. Call backward first.")
        replicas.share_new(parameters_of(optimizer), self._world)
        replicas.merge_buffers(self._owners.of(parameters_of(optimizer)), 1 / self._world.size, self._world)
        whole = [p for p in parameters_of(optimizer) if shard_of(p) is None and p.requires_grad]
        own = {p: p.grad for p in whole if p.grad is not None}
        for parameter, mean in replicas.average_by_hand(whole, own, self._world).items():
            weights.set_grad(parameter, mean)
        shards = shards_of(parameters_of(optimizer))
        for shard in unreached(shards, self._world):
            shard.whole.grad = None
        for shard in shards:
            weights.set_grad(shard.local, None if shard.whole.grad is None else held(shard.whole.grad))
        _rebind(optimizer, local_parameter)

    def after(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not _driven:
            _rebind(optimizer, _shown)
            for shard in shards_of(parameters_of(optimizer)):
                shard.local.grad = None
