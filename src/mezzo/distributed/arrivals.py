"""Taking the gradients that FSDP reduces during one backward pass into the shards' `.grad`."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from mezzo._torch.tensors import set_grad
from mezzo.distributed.world import World
from mezzo.engine.shards import Shard, held
from mezzo.errors import UsageError


@contextmanager
def receiving(shards: Sequence[Shard], muted: bool, alone: bool) -> Iterator[None]:
    """If this pass is `alone` in its group, nothing more is added, so a gradient may take its weight's dtype."""
    with ExitStack() as stack:
        for shard in shards:
            shard.whole.grad = None
            shard.reached = False
            shard.is_muted = muted
            stack.callback(setattr, shard, "is_muted", False)
            if shard.whole.requires_grad:
                arrive = functools.partial(_arrive, shard, alone)
                stack.enter_context(shard.whole.register_post_accumulate_grad_hook(arrive))
        try:
            yield
        except RuntimeError as error:
            if "storage of size 0" not in str(error):
                raise
            raise UsageError(
                "Backward reached a weight that FSDP had freed. Return every part of the loss from its block's forward "
                "as a tensor, and take no second derivatives; or name other blocks, or use strategy='ddp'."
            ) from error


def unreached(shards: Sequence[Shard], world: World) -> list[Shard]:
    """Those for which every rank sent zeros. Stepping on them would let weight decay and momentum move the weight."""
    counts = world.sum(torch.tensor([0, *(shard.reached for shard in shards)], dtype=torch.int32)).tolist()[1:]
    for shard in shards:
        shard.reached = False
    return [shard for shard, count in zip(shards, counts, strict=True) if not count]


def _arrive(shard: Shard, alone: bool, whole: Tensor) -> None:
    assert whole.grad is not None
    gradient = held(whole.grad)
    whole.grad = None
    if shard.local.grad is not None:
        shard.local.grad.add_(gradient)
    else:
        # A copy, since a view would keep alive the fp32 buffer of its whole block.
        set_grad(shard.local, gradient.to(shard.local.dtype if alone else gradient.dtype, copy=True))


def show(shards: Sequence[Shard]) -> None:
    """Move the shards' gradients to the model's parameters, where the user's code looks for them."""
    for shard in shards:
        shard.whole.grad = None if shard.local.grad is None else shard.spread(shard.local.grad)
        shard.local.grad = None


def hide(shards: Sequence[Shard]) -> None:
    """Move them back, for a backward pass or a step."""
    for shard in shards:
        set_grad(shard.local, None if shard.whole.grad is None else held(shard.whole.grad))
        shard.whole.grad = None


@contextmanager
def showing(shards: Sequence[Shard]) -> Iterator[None]:
    show(shards)
    try:
        yield
    finally:
        hide(shards)
