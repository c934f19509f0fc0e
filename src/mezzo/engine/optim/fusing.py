"""Turning on PyTorch's fused optimiser step where the user left the choice open and it gives the same result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, Optimizer

from mezzo import hardware
from mezzo._torch.optimizers import pending_found_inf
from mezzo.engine.optim.borrowing import is_adam_or_sgd
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES
from mezzo.kernels.operands import in_memory_order


def choose(optimizer: Optimizer) -> list[int]:
    """Fuse the groups that allow it, and return their indices."""
    if not isinstance(optimizer, (Adam, SGD, Adagrad)):
        return []
    chosen = [index for index, group in enumerate(optimizer.param_groups) if _can_fuse(optimizer, group)]
    for index in chosen:
        optimizer.param_groups[index]["fused"] = True
    return chosen


@contextmanager
def stepping(optimizer: Optimizer, chosen: Sequence[int], has_closure: bool) -> Iterator[None]:
    """Fuse this step only if the kernels can take the gradients that have arrived."""
    is_unseen = has_closure and not isinstance(optimizer, Adam)  # The closure will make them.
    for index in chosen:
        group = optimizer.param_groups[index]
        group["fused"] = not is_unseen and _ready_group(optimizer, group)
    yield
    # A fused step leaves version counters alone, so backward on an older graph would use the new weights.
    fused = [p for group in optimizer.param_groups if group.get("fused") for p in group["params"]]
    torch.autograd.graph.increment_version([parameter for parameter in fused if parameter.grad is not None])


def skips_itself(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether PyTorch's step, as it is now set, changes nothing when the device says to skip."""
    if not is_adam_or_sgd(optimizer) or pending_found_inf(optimizer) is not None:
        return False
    for group in optimizer.param_groups:
        stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
        # A skipped first step would leave state behind, and SGD's would be uninitialised memory.
        has_state = group.get("momentum") == 0 or all(map(optimizer.state.get, stepped))
        # A kernel on the CPU would read the decision before PyTorch's non-blocking copy of it had arrived.
        if not (group.get("fused") and has_state and {parameter.device for parameter in stepped} <= {device}):
            return False
    return True


def _can_fuse(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    if group.get("fused", False) is not None or group.get("foreach") is not None or group.get("differentiable"):
        return False
    lr = group["lr"]
    # A CUDA graph needs its rate in a tensor, which the fused kernel reads if it is fp32.
    is_read = isinstance(optimizer, Adam) and isinstance(lr, Tensor) and lr.is_cuda and lr.dtype is torch.float32
    if any(isinstance(value, Tensor) for value in (None if is_read else lr, *group.get("betas", ()))):
        return False
    devices = ("cpu",) if isinstance(optimizer, Adagrad) else ("cpu", "cuda", "mps")
    return all(
        type(p) is nn.Parameter and hardware.routes_of(p.device) in devices and p.is_floating_point() and _is_dense(p)
        for p in group["params"]
    )


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and in_memory_order(tensor).is_contiguous()


def _ready_group(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
    grads = [parameter.grad for parameter in stepped]
    states = [optimizer.state.get(parameter, {}) for parameter in stepped]
    # Fused SGD starts every momentum at once, so it fails on a parameter that was unused at first.
    has_late_starter = len({state.get("momentum_buffer") is None for state in states}) > 1
    if has_late_starter or True in [grad.is_sparse for grad in grads]:
        return False
    if _are_alike([*stepped, *grads, *[value for state in states for value in state.values()]]):
        return True
    if not all(map(_is_dense, stepped)):  # Since `prepare`, one has been cut down to a view with gaps.
        return False
    for parameter, state in zip(stepped, states, strict=True):
        device = parameter.device
        for tensor in (parameter, parameter.grad, *state.values()):
            if not (isinstance(tensor, Tensor) and tensor.is_contiguous() and tensor.device == device):
                match_layout(parameter, state)
                break
    return True


def _are_alike(values: Sequence[Any]) -> bool:
    """Whether all are contiguous tensors on one device, as they nearly always are."""
    are_plain = set(map(type, values)).issubset(PLAIN_TYPES)
    return are_plain and all(map(Tensor.is_contiguous, values)) and len(set(map(Tensor.get_device, values))) == 1


def match_layout(parameter: Tensor, state: dict[str, Any]) -> None:
    # The CPU kernels walk raw memory, and silently pair the wrong elements if the layouts differ.
    strides = parameter.stride()
    if parameter.grad is not None and parameter.grad.stride() != strides:
        parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    for name, value in state.items():
        if name == "step":  # The fused kernels read the count on the device.
            state[name] = torch.as_tensor(value, dtype=torch.float32, device=parameter.device)
        elif isinstance(value, Tensor) and value.stride() != strides and value.shape == parameter.shape:
            state[name] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
