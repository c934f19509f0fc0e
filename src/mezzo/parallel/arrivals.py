"""Taking the gradients that FSDP reduces during one backward pass into the pieces' `.grad`."""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.optim import weights
from mezzo.parallel.world import World
from mezzo.pieces import Piece, held

_muted = threading.Event()  # Not thread-local: an accelerator's backward runs on a thread of its own.


def is_muted() -> bool:
    """Whether this rank's batch has no weight. It then sends zeros, since a mean over no items is NaN."""
    return _muted.is_set()


@contextmanager
def receiving(pieces: Sequence[Piece], muted: bool, alone: bool) -> Iterator[None]:
    """If this pass is `alone` in its group, nothing more is added, so a gradient may take its weight's dtype."""
    with ExitStack() as stack:
        for piece in pieces:
            piece.whole.grad, piece.reached = None, False
            if piece.whole.requires_grad:
                arrive = functools.partial(_arrive, piece, alone)
                stack.enter_context(piece.whole.register_post_accumulate_grad_hook(arrive))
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


def unreached(pieces: Sequence[Piece], world: World) -> list[Piece]:
    """Those for which every rank sent zeros. Stepping on them would let weight decay and momentum move the weight."""
    counts = world.sum(torch.tensor([0, *(piece.reached for piece in pieces)], dtype=torch.int32)).tolist()[1:]
    for piece in pieces:
        piece.reached = False
    return [piece for piece, count in zip(pieces, counts, strict=True) if not count]


def _arrive(piece: Piece, alone: bool, whole: Tensor) -> None:
    assert whole.grad is not None
    gradient, whole.grad = held(whole.grad), None
    if piece.local.grad is not None:
        piece.local.grad.add_(gradient)
    else:
        # A copy, since a view would keep alive the fp32 buffer of its whole unit.
        weights.set_grad(piece.local, gradient.to(piece.local.dtype if alone else gradient.dtype, copy=True))


@contextmanager
def showing(pieces: Sequence[Piece]) -> Iterator[None]:
    """Move the pieces' gradients to the model's parameters for this block, where the user's code looks for them."""
    for piece in pieces:
        piece.whole.grad = None if piece.local.grad is None else piece.spread(piece.local.grad)
    try:
        yield
    finally:
        for piece in pieces:
            weights.set_grad(piece.local, None if piece.whole.grad is None else held(piece.whole.grad))
            piece.whole.grad = None
