"""What an optimiser keeps to itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

_OWN_FOLDERS = tuple(f"{Path(file).parent}{os.sep}" for file in (torch.__file__, __file__))


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not, though it may answer for the hooks of the one it wraps."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def runs_users_code(optimizer: Optimizer) -> bool:
    """Whether `step()` reaches a hook, a wrapper or a subclass's code."""
    own_hooks = (vars(optimizer).get(f"_optimizer_step_{when}_hooks") for when in ("pre", "post"))
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks or any(own_hooks):
        return True
    step: Any = optimizer.step
    while step is not None:
        if not (hasattr(step, "__code__") and step.__code__.co_filename.startswith(_OWN_FOLDERS)):
            return True
        step = getattr(step, "__wrapped__", None)
    return False


def has_load_pre_hook(optimizer: Optimizer, hook: Callable[..., Any]) -> bool:
    return hook in optimizer._optimizer_load_state_dict_pre_hooks.values()


def pending_grad_scale(optimizer: Optimizer) -> Tensor | None:
    """The factor that a `GradScaler` has left on the gradients, for a fused step to divide by."""
    scale: Tensor | None = vars(optimizer).get("grad_scale")
    return scale


def pending_found_inf(optimizer: Optimizer) -> Tensor | None:
    """What a `GradScaler` has found, if it has left the skipping of this step to a fused optimiser."""
    found: Tensor | None = vars(optimizer).get("found_inf")
    return found


@contextmanager
def scaling_on_device(optimizer: Optimizer, grad_factor: float | Tensor, found_inf: Tensor) -> Iterator[None]:
    """Have a fused step multiply its gradients, and skip itself, in the way that a `GradScaler` does."""
    grad_scale: Tensor | None
    if isinstance(grad_factor, Tensor):
        grad_scale = grad_factor.reciprocal()
    else:
        grad_scale = None if grad_factor == 1 else torch.full_like(found_inf, 1 / grad_factor)
    vars(optimizer).update(grad_scale=grad_scale, found_inf=found_inf)
    try:
        yield
    finally:
        del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
