"""What an optimiser keeps to itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def takes_hooks(optimizer: Optimizer) -> bool:
    """A wrapper that skips `Optimizer.__init__` does not, though it may answer for the hooks of the one it wraps."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_load_pre_hook(optimizer: Optimizer, hook: Callable[..., Any]) -> bool:
    return hook in optimizer._optimizer_load_state_dict_pre_hooks.values()


def pending_grad_scale(optimizer: Optimizer) -> Tensor | None:
    """The factor that a `GradScaler` has left on the gradients, for a fused step to divide by."""
    scale: Tensor | None = vars(optimizer).get("grad_scale")
    return scale
