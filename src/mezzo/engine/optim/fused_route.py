"""Adam, AdamW and SGD on bf16 weights, each in one pass over memory."""

import inspect
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer

from mezzo.engine import gradients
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


def _advance(states: Sequence[moments.State]) -> list[int]:
    """Count one more step in each, on the CPU, where reading the count does not wait for the device."""
    counters = []
    for state in states:
        counter = dict.get(state, "step")  # A subclass's own `get` would be a Python call.
        if not (isinstance(counter, Tensor) and counter.is_cpu):
            # PyTorch's SGD keeps no count. One that has a buffer is past its first step.
            count = int(dict.get(state, "momentum_buffer") is not None if counter is None else counter)
            counter = state["step"] = torch.tensor(float(count), device="cpu")
        counters.append(counter)
    counts = [int(counter.item()) + 1 for counter in counters]
    # A Python number would be made into a tensor anew for each counter.
    torch._foreach_add_(counters, torch.tensor(1, device="cpu"), alpha=1)
    return counts


def step(
    optimizer: Optimizer,
    group: Group,
    parameters: Sequence[Tensor],
    policy: Policy,
    keys_of: Callable[[Sequence[Tensor], Sequence[int]], list[steps.Key]],
    grad_factor: float,
) -> None:
    grads = gradients.of(parameters)
    if isinstance(optimizer, Adam) and True in [grad.is_sparse for grad in grads]:
        raise UsageError(f"{type(optimizer).__name__} takes no sparse gradients. Use SparseAdam or SGD for them.")
    states = [optimizer.state[parameter] for parameter in parameters]
    keys = keys_of(parameters, _advance(states))
    if not policy.remainder:
        weights.round_remainders(parameters, keys)
    # The kernels walk raw memory, so everything is made dense and contiguous. For most parameters it already is.
    dense = [parameter.contiguous() for parameter in parameters]
    grads = [grad if grad.is_contiguous() else grad.to_dense().contiguous() for grad in grads]
    remainders = weights.remainders_or_zeros(parameters) if policy.remainder else []
    dense_remainders = [remainder.contiguous() for remainder in remainders]
    by_name = [moments.ready(states, name, parameters, policy.moments) for name in _moment_names(optimizer, group)]
    by_parameter = zip(*by_name, strict=True) if by_name else repeat(())
    slots = map(steps.Slot, dense, dense_remainders or repeat(None), grads, by_parameter, keys)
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
    for original, stepped in zip([*parameters, *remainders], dense + dense_remainders, strict=True):
        if stepped is not original:
            original.copy_(stepped)
    weights.mark_stepped(parameters)
