"""Turning on PyTorch's fused optimiser step where the user left the choice open and it gives the same result."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, Optimizer

from mezzo.engine.optim.borrowing import parameters_of
from mezzo.kernels.operands import in_memory_order


def fuse(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, (Adam, SGD, Adagrad)):
        return
    chosen = [index for index, group in enumerate(optimizer.param_groups) if _can_fuse(optimizer, group)]
    for index in chosen:
        optimizer.param_groups[index]["fused"] = True
    if chosen:
        optimizer.register_step_pre_hook(functools.partial(_check_step, chosen))
    hooked = _count_writes in optimizer._optimizer_step_post_hooks.values()
    if not hooked and any(group.get("fused") for group in optimizer.param_groups):
        optimizer.register_step_post_hook(_count_writes)


def _count_writes(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """A fused step leaves version counters alone, so backward on an older graph would use the new weights."""
    torch.autograd.graph.increment_version([p for p in parameters_of(optimizer) if p.grad is not None])


def _can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if group.get("fused", False) is not None or group.get("foreach") is not None or group.get("differentiable"):
        return False
    if any(isinstance(value, Tensor) for value in (group["lr"], *group.get("betas", ()))):
        return False
    devices = ("cpu",) if isinstance(optimizer, Adagrad) else ("cpu", "cuda", "mps")
    return all(
        type(p) is nn.Parameter and p.device.type in devices and p.is_floating_point() and _is_dense(p)
        for p in group["params"]
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and in_memory_order(tensor).is_contiguous()


def _check_step(chosen: list[int], optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    """Fuse this step only if the kernels can take the gradients that actually arrived."""
    unseen = any((*args[1:], *kwargs.values())) and not isinstance(optimizer, Adam)  # A closure will make them.
    for index in chosen:
        group = optimizer.param_groups[index]
        stepped = [p for p in group["params"] if p.grad is not None]
        states = [optimizer.state.get(p, {}) for p in stepped]
        # Fused SGD starts every momentum at once, so it fails on a parameter that was unused at first.
        late_starter = len({state.get("momentum_buffer") is None for state in states}) > 1
        group["fused"] = not (unseen or late_starter or any(p.grad.is_sparse for p in stepped))
        if group["fused"]:
            for parameter, state in zip(stepped, states, strict=True):
                _match_layout(parameter, state)


def _match_layout(parameter: Tensor, state: dict[str, Any]) -> None:
    # The CPU kernels walk raw memory, and silently pair the wrong elements if the layouts differ.
    strides = parameter.stride()
    if parameter.grad is not None and parameter.grad.stride() != strides:
        parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    for name, value in state.items():
        if name == "step":  # The fused kernels read the count on the device.
            state[name] = torch.as_tensor(value, dtype=torch.float32, device=parameter.device)
        elif isinstance(value, Tensor) and value.stride() != strides and value.shape == parameter.shape:
            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
