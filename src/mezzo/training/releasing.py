"""Stepping each parameter as its gradient arrives, so that the gradients never exist all at once."""

import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.optimizers import runs_users_code
from mezzo.engine import gradients, step
from mezzo.engine.guard import Pending, found_inf
from mezzo.engine.optim import borrowing
from mezzo.errors import MezzoError
from mezzo.kernels import steps

Norms = dict[Tensor, Tensor | float]


def total_norm(norms: Norms) -> Tensor | float:
    values: list[Any] = list(norms.values())
    if True not in [isinstance(value, Tensor) for value in values]:
        return math.sqrt(sum(value * value for value in values))
    norm: Tensor = torch.linalg.vector_norm(torch.stack(values))
    return norm


def backward(
    run: Callable[[], None], optimizers: Sequence[Optimizer], device: torch.device, counts: Tensor | None
) -> Norms:
    """Return the norm of each gradient. If only the device knows whether the batch `counts`, it says so."""
    norms: Norms = {}
    is_seen = any(map(runs_users_code, optimizers))
    owners: dict[Tensor, list[tuple[Optimizer, dict[str, Any]]]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                owners.setdefault(parameter, []).append((optimizer, group))

    @torch.no_grad()
    def arrive(parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        if parameter in norms:
            raise MezzoError(
                "A shared parameter got its gradient in parts, and was stepped on the first. With "
                "release_gradients=True, checkpoint with use_reentrant=False."
            )
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
        norm = gradients.total_norm([parameter.grad], device)
        norms[parameter] = norm if steps.counts_on_device(device) else norm.item()
        factor = _factor(norms[parameter], counts, is_seen)
        if factor is not None:
            for optimizer, group in owners[parameter]:
                with borrowing.only(optimizer, group, [parameter]), step.checked(factor):
                    optimizer.step()
        parameter.grad = None

    # Each device's backward has a thread of its own, and a step hides the other parameters from its optimiser.
    turn = threading.RLock()

    def arrive_in_turn(parameter: Tensor) -> None:
        with turn:
            arrive(parameter)

    hooks = [p.register_post_accumulate_grad_hook(arrive_in_turn) for p in owners if p.requires_grad]
    try:
        run()
        for parameter in owners:  # Only an earlier, plain backward pass has reached those that still have a gradient.
            arrive(parameter)
    finally:
        gradients.clear(owners)
        for hook in hooks:
            hook.remove()
    return norms


def _factor(norm: Tensor | float, counts: Tensor | None, is_seen: bool) -> float | Pending | None:
    """None skips the step. One that `is_seen` by a hook must be known to be taken."""
    if not isinstance(norm, Tensor):
        return 1.0 if math.isfinite(norm) else None
    skips = found_inf(norm if counts is None else torch.where(counts, norm, math.nan))
    wait = functools.cache(lambda: None if skips.item() else 1.0)
    return wait() if is_seen else Pending(skips, 1.0, wait)
