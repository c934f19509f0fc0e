"""Putting parameters and optimiser state on the device, in the policy's format."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo.kernels.operands import HALF
from mezzo.policy import Policy


def stored_dtype(parameter: Tensor, policy: Policy, kept: bool = False) -> torch.dtype:
    """The dtype in which `policy` holds `parameter`."""
    # Quantised weights are frozen subclasses or integers, and float64 is the user's own choice.
    ordinary = type(parameter) in (nn.Parameter, Tensor) or (parameter.requires_grad and type(parameter.data) is Tensor)
    if parameter.dtype not in HALF or not ordinary:
        return parameter.dtype
    if kept:
        return torch.float32
    # A frozen weight takes no updates, so widening it only helps products that run in fp32.
    return policy.weights if parameter.requires_grad or policy.compute is torch.float32 else parameter.dtype


def store(
    parameters: Iterable[Tensor],
    policy: Policy,
    device: torch.device,
    kept: frozenset[nn.Parameter] = frozenset(),
) -> None:
    """Convert in place, so that optimisers, hooks and tied modules keep the objects that they hold."""
    for parameter in parameters:
        dtype = stored_dtype(parameter, policy, parameter in kept)
        if dtype is not parameter.dtype or parameter.device != device:
            grad, parameter.grad = parameter.grad, None
            parameter.data = parameter.data.to(device, dtype)
            parameter.grad = None if grad is None else grad.to(device, dtype)


def follow_parameters(optimizer: Optimizer) -> None:
    """Bring state that the optimiser already holds to each parameter's device and dtype."""
    for parameter, state in optimizer.state.items():
        for name, value in state.items() if isinstance(parameter, Tensor) else ():
            if isinstance(value, Tensor) and name != "step":
                state[name] = value.to(parameter.device, parameter.dtype if value.dtype in HALF else value.dtype)
