"""What every step of an updater has in common, whether its gradients are kept or released."""

import dataclasses
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.optimizers import runs_users_code
from mezzo._torch.tensors import set_grad
from mezzo.engine import gradients, lost_parameters
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.records import peek
from mezzo.errors import warn
from mezzo.kernels.operands import HALF, widen

# That of `clip_grad_norm_`.
CLIP_EPSILON = 1e-6


@dataclasses.dataclass(frozen=True)
class Step:
    """What one call of an updater did.

    Attributes:
        stepped: The optimiser moved.
        skipped: A group was dropped because its gradient was not finite. With released gradients and no clipping,
            some of it was.
        grad_norm: The norm of the group's gradient before clipping, or None if no group with any weight ended.
    """

    stepped: bool = False
    skipped: bool = False
    grad_norm: float | None = None


def clip_factor(norm: float, clip_norm: float | None) -> float:
    return 1.0 if clip_norm is None else min(1.0, clip_norm / (norm + CLIP_EPSILON))


def check_progress(optimizers: Sequence[Optimizer], norm: float, has_gradients: bool) -> None:
    for optimizer in optimizers if norm == 0 else ():
        lost_parameters.check_idle(optimizer)
    if not has_gradients:
        warn(
            "The loss reached none of this optimiser's parameters. Build the optimiser from the model that "
            "computes the loss."
        )


def shows_gradients(optimizers: Sequence[Optimizer], parameters: Sequence[Tensor]) -> bool:
    """Whether a hook or a second optimiser reads them too, so that a step cannot multiply them as it goes."""
    is_shared = len(parameters) < sum(len(parameters_of(optimizer)) for optimizer in optimizers)
    return is_shared or any(map(runs_users_code, optimizers))


def multiply_shown(parameters: Sequence[Tensor], factor: float, is_lean: bool) -> None:
    for parameter in parameters if is_lean else ():
        _widen_grad(parameter)
    gradients.multiply(gradients.of(parameters), factor)


def _widen_grad(parameter: Tensor) -> None:
    """Scaling it in 16 bits would round it again."""
    grad = parameter.grad
    if grad is not None and parameter.dtype in HALF:
        sync = peek(parameter).sync
        if sync is None or not sync.is_foreign:  # Or a hook's `p.grad = p.grad * mask` would be refused.
            parameter.grad_dtype = None
        set_grad(parameter, widen(grad))
