"""Taking the gradients that FSDP reduces during one backward pass into the pieces' `.grad`."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import ClassVar

from torch import Tensor

from mezzo.optim import weights
from mezzo.pieces import Piece, held


@dataclasses.dataclass
class Arrivals:
    muted: bool
    """This rank's batch has no weight. It sends zeros, since a mean over no items is NaN."""
    reached: set[Tensor] = dataclasses.field(default_factory=set)
    """The pieces for which this rank sent a real gradient."""

    # Not thread-local: an accelerator's backward runs on a thread of its own.
    current: ClassVar["Arrivals | None"] = None


@contextmanager
def receiving(pieces: Sequence[Piece], muted: bool, alone: bool) -> Iterator[Arrivals]:
    """If this pass is `alone` in its group, nothing more is added, so a gradient may take its weight's dtype."""
    with ExitStack() as hooks:
        for piece in pieces:
            piece.whole.grad = None
            if piece.whole.requires_grad:
                arrive = functools.partial(_arrive, piece, alone)
                hooks.enter_context(piece.whole.register_post_accumulate_grad_hook(arrive))
        Arrivals.current = Arrivals(muted)
        try:
            yield Arrivals.current
        finally:
            Arrivals.current = None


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
