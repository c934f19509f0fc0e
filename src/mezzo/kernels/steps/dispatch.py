"""Check a step's tensors, and send them to a kernel, to the batched route or to the reference."""

from collections.abc import Callable, Iterable

import torch

from mezzo.errors import UsageError
from mezzo.kernels import triton
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES
from mezzo.kernels.steps import batched, checks, plain
from mezzo.kernels.steps.work import Work


def run(works: Iterable[Work]) -> None:
    """Nothing is written unless every tensor passes the checks."""
    works = list(works)
    for work in works:
        _check(work)
    routes = list(map(_route, works))
    for work, route in zip(works, routes, strict=True):
        route(work)
        # Autograd and caches of weights learn of a write from the version, which the kernel does not move.
        first_target = work.variant.source_parts
        torch.autograd.graph.increment_version([part for tensors in work.tensors for part in tensors[first_target:]])


def _check(work: Work) -> None:
    """The kernel works on bare addresses, so a wrong tensor would not fail but overwrite stray memory."""
    device = work.tensors[0][0].device
    if work.counters is not None:
        for counters, dtype in ((work.counters.steps, torch.float32), (work.counters.draws, torch.int32)):
            if False in [c.dtype is dtype and c.device == device and c.ndim == 0 for c in counters]:
                raise UsageError(f"A step's count must be one {dtype} number on {device}.")
    full = work.variant.full_part
    sizes = [tensors[full].numel() for tensors in work.tensors]
    for (dtype, span, width), column in zip(work.variant.parts, zip(*work.tensors, strict=True), strict=True):
        for tensor, size in zip(column, sizes, strict=True):
            needed = -(-size // span) * width
            if not (tensor.dtype is dtype and tensor.numel() == needed and tensor.device == device):
                raise UsageError(
                    f"Expected {needed} values of {dtype} on {device}, but got {tensor.numel()} of {tensor.dtype} on "
                    f"{tensor.device}. A weight, its gradient and its optimiser state must match."
                )
            if not tensor.is_contiguous():
                shape = tuple(tensor.shape)
                raise UsageError(f"A tensor of shape {shape} is not contiguous. Call `.contiguous()` on it.")


def _route(work: Work) -> Callable[[Work], None]:
    first = work.tensors[0][0]
    types = {type(tensor) for tensors in work.tensors for tensor in tensors}
    if first.is_meta or not types.issubset(PLAIN_TYPES):
        return plain.run
    if triton.is_usable(first.device):
        from mezzo.kernels.triton import steps as triton_steps

        checks.require(checks.compare, triton_steps.run, work.variant, first.device)
        return triton_steps.run
    if first.is_cpu and work.counters is None:
        from mezzo.kernels.cpu import steps as cpu_steps

        return cpu_steps.run
    return batched.run
