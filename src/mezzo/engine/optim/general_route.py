"""Any optimiser on bf16 weights: its own step sees fp32 parameters, which are rounded back afterwards."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.tensors import holding
from mezzo.buckets import in_buckets
from mezzo.engine.optim import borrowing, moments, weights
from mezzo.engine.records import memory_of
from mezzo.kernels import steps
from mezzo.kernels.cpu import pages
from mezzo.kernels.operands import HALF
from mezzo.policy import UINT4, Policy

# Enough to keep the cost of a call small, and the fp32 copies to a few hundred megabytes.
_BATCH_ELEMENTS = 2**23
# Tells a state that has been cleared from one that is always empty. It is hidden during the step, since optimisers
# take an empty state for a new one.
COUNT = "rounding_step"


def policy_for(optimizer: Optimizer, policy: Policy) -> Policy:
    """With wider moments, where the optimiser cannot learn from the preset's."""
    if isinstance(optimizer, torch.optim.RMSprop) and any(group["centered"] for group in optimizer.param_groups):
        # It takes the root of a difference between two moments, which rounding them would make negative.
        return dataclasses.replace(policy, moments=torch.float32)
    if policy.moments is UINT4 and not borrowing.is_adam_or_sgd(optimizer):
        # Muon raises weak directions to the size of strong ones, and with them the noise of 4 bits. Adam's fused pass
        # bounds the step that such noise can cause, and an optimiser's own step does not.
        return dataclasses.replace(policy, moments=torch.uint8)
    return policy


def place_statistics(optimizer: Optimizer, parameter: Tensor, state: moments.State) -> None:
    """Put the state that has a shape of its own, such as Adafactor's factors, where an fp32 step needs it."""
    for name, value in moments.held(state).items():
        is_plain = type(value) is Tensor and name not in moments.SCALARS
        if is_plain and (value.shape != parameter.shape or name in moments.FACTORS):
            # Steps or a load on plain bf16 weights have narrowed it. An unknown optimiser may mean it to be narrow.
            widens = value.dtype in HALF and parameter.dtype is not torch.float16
            widens = widens and borrowing.steps_each_parameter_alone(optimizer)
            state[name] = value.to(parameter.device, torch.float32 if widens else value.dtype)


def batches(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    return in_buckets(parameters, Tensor.numel, _BATCH_ELEMENTS)


class Trimmer:
    """On a CPU, state that a step allocates among its temporaries keeps malloc from using their memory again.

    Those holes would add up to an fp32 copy of the model, so they go back to the system after each bucket's worth.
    """

    def __init__(self) -> None:
        self._elements = 0

    @contextmanager
    def watching(self, optimizer: Optimizer, parameters: Sequence[Tensor]) -> Iterator[None]:
        before = {p: moments.held(optimizer.state.get(p, {})) for p in parameters if p.is_cpu}
        yield
        for parameter, earlier in before.items():
            state = dict.items(optimizer.state.get(parameter, {}))
            if any(isinstance(value, Tensor) and value is not earlier.get(name) for name, value in state):
                self._elements += parameter.numel()

    def trim(self) -> None:
        if self._elements > _BATCH_ELEMENTS // 2:  # A bucket is seldom full.
            pages.trim_heap()
            self._elements = 0


@contextmanager
def widened(
    optimizer: Optimizer,
    parameters: Sequence[Tensor],
    policy: Policy,
    key_of: Callable[[Tensor], steps.Key],
    grad_factor: float,
) -> Iterator[Callable[..., Any]]:
    """The block gets `evaluate(closure, ...)`, which calls a closure on the weights as they are stored."""

    def evaluate(closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as inner:
            for as_stored in narrowers:
                inner.enter_context(as_stored())
            return closure(*args, **kwargs)

    with ExitStack() as stack:
        narrowers = [stack.enter_context(_widened(optimizer, p, policy, key_of, grad_factor)) for p in parameters]
        yield evaluate


@contextmanager
def _widened(
    optimizer: Optimizer,
    parameter: Tensor,
    policy: Policy,
    key_of: Callable[[Tensor], steps.Key],
    grad_factor: float,
) -> Iterator[Callable[[], AbstractContextManager[None]]]:
    grad = parameter.grad
    state = optimizer.state.get(parameter, {})
    count = state.pop(COUNT, 0) + 1
    moments.convert(state, parameter, torch.float32)
    if policy.remainder:
        weights.remainder_or_zeros(parameter)
    wide = weights.read(parameter)
    memory = memory_of(parameter)
    writes = memory.writes

    @contextmanager
    def as_stored() -> Iterator[None]:
        nonlocal writes
        value = parameter.data
        wide_grad = parameter.grad
        swap()
        try:
            if memory.writes == writes:
                weights.write(parameter, value)
                writes = memory.writes
            parameter.grad = None if wide_grad is None else wide_grad.to(parameter.dtype)
            yield
        finally:
            new_grad = parameter.grad
            swap()
            parameter.grad = None if new_grad is None else new_grad.float()

    try:
        with holding(parameter, wide) as swap:
            parameter.grad = None if grad is None else grad.to(torch.float32, copy=True).mul_(grad_factor)
            try:
                yield as_stored
            finally:
                wide = parameter.data
    finally:
        if memory.writes != writes:  # The optimiser steps through an alias that it took earlier.
            wide = weights.read(parameter)
        key = key_of(parameter)
        if not policy.remainder:
            wide = steps.round_stochastically(wide, key, 0)
            weights.set_remainder(parameter, None)
        weights.write(parameter, wide)
        state = optimizer.state[parameter]
        moments.convert(state, parameter, policy.moments, key)
        state[COUNT] = count


def forget_count(state: moments.State) -> None:
    """For an optimiser that is going back to fp32 weights."""
    state.pop(COUNT, None)
