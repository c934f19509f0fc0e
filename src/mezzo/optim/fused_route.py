"""Adam, AdamW and SGD on bf16 weights, each in one pass over memory."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.optim import moments, weights
from mezzo.policy import Policy

Group = dict[str, Any]


def covers(optimizer: Optimizer) -> bool:
    """A subclass with a step of its own takes the general route."""
    return inspect.unwrap(type(optimizer).step) in (inspect.unwrap(Adam.step), inspect.unwrap(SGD.step))


def _moment_names(optimizer: Optimizer, group: Group) -> tuple[str, ...]:
    if isinstance(optimizer, SGD):
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _start_state(optimizer: Optimizer, group: Group, parameter: Tensor, policy: Policy) -> None:
    state = optimizer.state[parameter]
    if "step" not in state:
        # PyTorch's SGD keeps no count. One that has a buffer is past its first step.
        state["step"] = torch.tensor(float(state.get("momentum_buffer") is not None), device="cpu")
    for name in _moment_names(optimizer, group):
        if state.get(name) is None:
            moments.add_zeros(state, name, parameter, policy.moments)


def step(
    optimizer: Optimizer,
    group: Group,
    parameters: Sequence[Tensor],
    policy: Policy,
    key_of: Callable[[Tensor, int], steps.Key],
    grad_factor: float,
) -> None:
    if isinstance(optimizer, Adam) and any(p.grad is not None and p.grad.is_sparse for p in parameters):
        raise UsageError(f"{type(optimizer).__name__} takes no sparse gradients. Use SparseAdam or SGD for them.")
    slots = [_slot(optimizer, group, parameter, policy, key_of) for parameter in parameters]
    settings = {
        "lr": float(group["lr"]),
        "weight_decay": float(group["weight_decay"]),
        "maximize": group["maximize"],
        "grad_factor": grad_factor,
    }
    if isinstance(optimizer, SGD):
        steps.sgd(slots, **settings, **{name: group[name] for name in ("momentum", "dampening", "nesterov")})
    else:
        betas = float(group["betas"][0]), float(group["betas"][1])
        steps.adam(slots, **settings, betas=betas, eps=group["eps"], decoupled=group["decoupled_weight_decay"])
    for parameter, slot in zip(parameters, slots, strict=True):
        if slot.weight is not parameter:
            parameter.copy_(slot.weight)
        weights.set_remainder(parameter, slot.remainder)


def _slot(
    optimizer: Optimizer, group: Group, parameter: Tensor, policy: Policy, key_of: Callable[[Tensor, int], steps.Key]
) -> steps.Slot:
    """The kernels walk raw memory, so everything is made contiguous. For most parameters it already is."""
    _start_state(optimizer, group, parameter, policy)
    state, names, grad = optimizer.state[parameter], _moment_names(optimizer, group), parameter.grad
    assert grad is not None
    count = int(state["step"]) + 1
    state["step"] = torch.tensor(float(count), device="cpu")
    for name in names:
        state[name] = (state[name].to_dense() if state[name].is_sparse else state[name]).contiguous()
    return steps.Slot(
        weight=parameter.contiguous(),
        remainder=weights.remainder_of(parameter),
        grad=(grad.to_dense() if grad.is_sparse else grad).contiguous(),
        moments=tuple(moments.get(state, name) for name in names),
        key=key_of(parameter, count),
    )
