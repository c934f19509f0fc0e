"""Taking the gradients that FSDP reduces during one backward pass into the shards' `.grad`."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from mezzo.distributed.world import World
from mezzo.engine.optim import weights
from mezzo.errors import UsageError
from mezzo.shards import Shard, held

_muted = threading.Event()  # Not thread-local: an accelerator's backward runs on a thread of its own.


def is_muted() -> bool:
    """Whether this rank's batch has no weight. It then sends zeros, since a mean over no items is NaN."""
    return _muted.is_set()


@contextmanager
def receiving(shards: Sequence[Shard], muted: bool, alone: bool) -> Iterator[None]:
    """If this pass is `alone` in its group, nothing more is added, so a gradient may take its weight's dtype."""
    with ExitStack() as stack:
        for shard in shards:
            shard.whole.grad, shard.reached = None, False
            if shard.whole.requires_grad:
                arrive = functools.partial(_arrive, shard, alone)
                stack.enter_context(shard.whole.register_post_accumulate_grad_hook(arrive))
        stack.callback(_muted.clear)
        if muted:
            _muted.set()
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
    gradient, whole.grad = held(whole.grad), None
    if shard.local.grad is not None:
        shard.local.grad.add_(gradient)
    else:
        # A copy, since a view would keep alive the fp32 buffer of its whole unit.
        weights.set_grad(shard.local, gradient.to(shard.local.dtype if alone else gradient.dtype, copy=True))


@contextmanager
def showing(shards: Sequence[Shard]) -> Iterator[None]:
    """Move the shards' gradients to the model's parameters for this block, where the user's code looks for them."""
    for shard in shards:
        shard.whole.grad = None if shard.local.grad is None else shard.spread(shard.local.grad)
    try:
        yield
    finally:
        for shard in shards:
            weights.set_grad(shard.local, None if shard.whole.grad is None else held(shard.whole.grad))
            shard.whole.grad = None
