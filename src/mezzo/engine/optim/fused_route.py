"""Adam, AdamW and SGD on bf16 weights, each in one pass over memory."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from mezzo.engine.optim import moments, weights
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.policy import Policy

Group = dict[str, Any]


def covers(optimizer: Optimizer) -> bool:
    """A subclass with a step of its own takes the general route."""
    return inspect.unwrap(type(optimizer).step) in (inspect.unwrap(Adam.step), inspect.unwrap(SGD.step))


def _moment_names(optimizer: Optimizer, group: Group) -> tuple[str, ...]:
    if isinstance(optimizer, SGD):
        return ("momentum_buffer",) if group["momentum"] else ()
    return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 3 if group["amsgrad"] else 2]


def _advance(state: moments.State) -> int:
    """Count one more step, on the CPU, where reading the count does not wait for the device."""
    counter = state.get("step")
    # PyTorch's SGD keeps no count. One that has a buffer is past its first step.
    count = 1 + int(state.get("momentum_buffer") is not None if counter is None else counter)
    if isinstance(counter, Tensor) and counter.is_cpu:
        counter.fill_(count)
    else:
        state["step"] = torch.tensor(float(count), device="cpu")
    return count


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
    names, states = _moment_names(optimizer, group), [optimizer.state[parameter] for parameter in parameters]
    slots = [
        _slot(parameter, state, names, policy, key_of(parameter, _advance(state)))
        for parameter, state in zip(parameters, states, strict=True)
    ]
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


def _slot(parameter: Tensor, state: moments.State, names: Sequence[str], policy: Policy, key: steps.Key) -> steps.Slot:
    """The kernels walk raw memory, so everything is made dense and contiguous. For most parameters it already is."""
    for name in names:
        if (moment := state.get(name)) is None:
            moments.add_zeros(state, name, parameter, policy.moments)
        elif not moment.is_contiguous():
            state[name] = moment.to_dense().contiguous()
    grad = parameter.grad
    assert grad is not None
    return steps.Slot(
        parameter.contiguous(),
        weights.remainder_or_zeros(parameter) if policy.remainder else None,
        grad if grad.is_contiguous() else grad.to_dense().contiguous(),
        tuple([moments.get(state, name) for name in names]),
        key,
    )
