"""Check a step's tensors, and send them to the CPU kernel, to the batched route or to the reference."""

from collections.abc import Iterable

import torch

from mezzo.errors import UsageError
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES
from mezzo.kernels.reference import steps as reference
from mezzo.kernels.steps import batched
from mezzo.kernels.steps.work import Work


def run(works: Iterable[Work]) -> None:
    """Nothing is written unless every tensor passes the checks."""
    works = list(works)
    for work in works:
        _check(work)
    for work in works:
        first = work.tensors[0][0]
        types = {type(tensor) for tensors in work.tensors for tensor in tensors}
        if first.is_meta or not types.issubset(PLAIN_TYPES):
            run_reference(work)
        elif first.is_cpu:
            from mezzo.kernels.cpu import steps as cpu_steps

            cpu_steps.run(work)
        else:
            batched.run(work)
        # Autograd and caches of weights learn of a write from the version, which the kernel does not move.
        first_target = work.variant.source_parts
        torch.autograd.graph.increment_version([part for tensors in work.tensors for part in tensors[first_target:]])


def _check(work: Work) -> None:
    """The kernel works on bare addresses, so a wrong tensor would not fail but overwrite stray memory."""
    device = work.tensors[0][0].device
    sizes = [tensors[0].numel() for tensors in work.tensors]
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


@torch.no_grad()
def run_reference(work: Work) -> None:
    """One whole parameter at a time, on any device and on any subclass."""
    for tensors, seeds, coefficients in zip(work.tensors, work.seeds, work.coefficients, strict=True):
        if tensors[0].numel():
            tables = [torch.tensor(table, device=tensors[0].device) for table in (seeds, coefficients)]
            reference.apply(work.variant.rule, work.variant.formats, tensors, *tables)
