"""Adam, AdamW and SGD on bf16 weights, and on the fp32 ones beside them, each in one pass over memory."""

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
            counter = state["step"] = torch.tensor(float(_count_in(state)), device="cpu")
        counters.append(counter)
    counts = [int(counter.item()) + 1 for counter in counters]
    # A Python number would be made into a tensor anew for each counter.
    torch._foreach_add_(counters, torch.tensor(1, device="cpu"), alpha=1)
    return counts


def _counters_on_device(states: Sequence[moments.State], parameters: Sequence[Tensor]) -> list[Tensor]:
    """As PyTorch's fused and capturable steps hold them. The kernel moves them, unless it skips."""
    counters = []
    for state, parameter in zip(states, parameters, strict=True):
        counter: Any = dict.get(state, "step")
        is_ready = type(counter) is Tensor and counter.dtype is torch.float32 and not counter.ndim
        if not (is_ready and counter.device == parameter.device):
            counter = state["step"] = parameter.new_full((), _count_in(state), dtype=torch.float32)
        counters.append(counter)
    return counters


def _count_in(state: moments.State) -> int:
    """PyTorch's SGD keeps no count. One that has a buffer is past its first step."""
    counter = dict.get(state, "step")
    return int(dict.get(state, "momentum_buffer") is not None if counter is None else counter)


def step(
    optimizer: Optimizer,
    group: Group,
    parameters: Sequence[Tensor],
    policy: Policy,
    keys_of: Callable[[Sequence[Tensor], bool], list[steps.Key]],
    grad_factor: float | Tensor,
    found_inf: float | Tensor = 0.0,
) -> None:
    """`parameters` are all bf16, or all fp32."""
    grads = gradients.of(parameters)
    if isinstance(optimizer, Adam) and True in [grad.is_sparse for grad in grads]:
        raise UsageError(f"{type(optimizer).__name__} takes no sparse gradients. Use SparseAdam or SGD for them.")
    states = [optimizer.state[parameter] for parameter in parameters]
    on_device = steps.counts_on_device(parameters[0].device)
    counts = _counters_on_device(states, parameters) if on_device else _advance(states)
    keys = keys_of(parameters, on_device)
    is_wide = parameters[0].dtype is torch.float32
    if not (policy.remainder or is_wide):
        weights.round_remainders(parameters, keys)
    # The kernels walk raw memory, so everything is made dense and contiguous. For most parameters it already is.
    dense = [parameter.contiguous() for parameter in parameters]
    grads = [grad if grad.is_contiguous() else grad.to_dense().contiguous() for grad in grads]
    remainders = weights.remainders_or_zeros(parameters) if policy.remainder and not is_wide else []
    dense_remainders = [remainder.contiguous() for remainder in remainders]
    dtype = torch.float32 if is_wide else policy.moments
    by_name = [moments.ready(states, name, parameters, dtype) for name in _moment_names(optimizer, group)]
    by_parameter = zip(*by_name, strict=True) if by_name else repeat(())
    slots = map(steps.Slot, dense, dense_remainders or repeat(None), grads, by_parameter, keys, counts)
    settings = {
        "lr": group["lr"],
        "weight_decay": group["weight_decay"],
        "maximize": group["maximize"],
        "grad_factor": grad_factor,
        "found_inf": found_inf,
    }
    if isinstance(optimizer, SGD):
        steps.sgd(slots, **settings, **{name: group[name] for name in ("momentum", "dampening", "nesterov")})
    else:
        steps.adam(slots, **settings, betas=group["betas"], eps=group["eps"], decoupled=group["decoupled_weight_decay"])
    for original, stepped in zip([*parameters, *remainders], dense + dense_remainders, strict=True):
        if stepped is not original:
            original.copy_(stepped)
    weights.mark_stepped(parameters)
