"""Stepping each parameter as its gradient arrives, so that the gradients never exist all at once."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo.engine import gradients, step
from mezzo.engine.optim import borrowing
from mezzo.errors import MezzoError


@dataclasses.dataclass
class Released:
    """What one backward pass did."""

    norms: dict[Tensor, float] = dataclasses.field(default_factory=dict)

    @property
    def norm(self) -> float:
        return math.sqrt(sum(norm * norm for norm in self.norms.values()))

    @property
    def stepped(self) -> bool:
        return any(map(math.isfinite, self.norms.values()))

    def is_faulty(self, parameter: Tensor) -> bool:
        return not math.isfinite(self.norms.get(parameter, 0.0))


def backward(run: Callable[[], None], optimizers: Sequence[Optimizer]) -> Released:
    released = Released()
    owners: dict[Tensor, list[tuple[Optimizer, dict[str, Any]]]] = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                owners.setdefault(parameter, []).append((optimizer, group))

    @torch.no_grad()
    def arrive(parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        if parameter in released.norms:
            raise MezzoError(
                "A shared parameter got its gradient in parts, and was stepped on the first. With "
                "release_gradients=True, checkpoint with use_reentrant=False."
            )
        if parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()
        released.norms[parameter] = gradients.total_norm([parameter.grad], parameter.device).item()
        for optimizer, group in () if released.is_faulty(parameter) else owners[parameter]:
            with borrowing.only(optimizer, group, [parameter]), step.checked():
                optimizer.step()
        parameter.grad = None

    hooks = [p.register_post_accumulate_grad_hook(arrive) for p in owners if p.requires_grad]
    try:
        run()
        for parameter in owners:  # Only an earlier, plain backward pass has reached those that still have a gradient.
            arrive(parameter)
    finally:
        gradients.clear(owners)
        for hook in hooks:
            hook.remove()
    return released
