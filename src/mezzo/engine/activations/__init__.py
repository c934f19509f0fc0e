"""Keeping what forward saves for backward in 8 bits: `Policy.activations`."""

from torch import Tensor

from mezzo._torch.compiler import is_tracing
from mezzo.engine.activations import compiled, eager
from mezzo.engine.activations.eager import begin

__all__ = ["after_matmul", "begin"]


def after_matmul(result: Tensor) -> Tensor:
    if not is_tracing():
        eager.pack_up_to(result)
    elif result.requires_grad:
        compiled.pack_later(eager.own_nodes())
    return result
