"""Any optimiser on bf16 weights: its own step sees fp32 parameters, which are rounded back afterwards."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from mezzo._torch.tensors import holding
from mezzo.buckets import in_buckets
from mezzo.engine.optim import moments, weights
from mezzo.engine.records import memory_of
from mezzo.kernels import steps
from mezzo.policy import Policy

# Enough to keep the cost of a call small, and the fp32 copies to a few hundred megabytes.
_BATCH_ELEMENTS = 2**23
# Seeds the rounding. It is hidden during the step, since optimisers take an empty state for a new one.
COUNT = "rounding_step"


def batches(parameters: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    return in_buckets(parameters, Tensor.numel, _BATCH_ELEMENTS)


@contextmanager
def widened(
    optimizer: Optimizer,
    parameters: Sequence[Tensor],
    policy: Policy,
    key_of: Callable[[Tensor, int], steps.Key],
    grad_factor: float,
) -> Iterator[None]:
    with ExitStack() as stack:
        for parameter in parameters:
            stack.enter_context(_widened(optimizer, parameter, policy, key_of, grad_factor))
        yield


@contextmanager
def _widened(
    optimizer: Optimizer,
    parameter: Tensor,
    policy: Policy,
    key_of: Callable[[Tensor, int], steps.Key],
    grad_factor: float,
) -> Iterator[None]:
    grad = parameter.grad
    state = optimizer.state.get(parameter, {})
    count = state.pop(COUNT, 0) + 1
    moments.convert(state, parameter, torch.float32)
    if policy.remainder:
        weights.remainder_or_zeros(parameter)
    wide = weights.read(parameter)
    memory = memory_of(parameter)
    writes = memory.writes
    try:
        with holding(parameter, wide):
            parameter.grad = None if grad is None else grad.float() * grad_factor
            try:
                yield
            finally:
                wide = parameter.data
    finally:
        if memory.writes != writes:  # The optimiser steps through an alias that it took earlier.
            wide = weights.read(parameter)
        key = key_of(parameter, count)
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
