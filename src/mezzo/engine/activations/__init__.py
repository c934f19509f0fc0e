"""Keeping what forward saves for backward in 8 bits: `Policy.activations`."""

from torch import Tensor

from mezzo._torch.compiler import is_tracing
from mezzo.engine.activations.eager import begin, pack_up_to

__all__ = ["after_matmul", "begin"]


def after_matmul(result: Tensor) -> Tensor:
    if not is_tracing():
        pack_up_to(result)
    return result
