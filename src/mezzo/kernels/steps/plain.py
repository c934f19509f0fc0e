"""The reference on a whole work: one parameter at a time, on any device and on any subclass."""

import torch
from torch import Tensor

from mezzo.kernels.operands import upload
from mezzo.kernels.reference import steps as reference
from mezzo.kernels.steps.work import Work


@torch.no_grad()
def run(work: Work) -> None:
    seeds, coefficients, is_taken = begin(work)
    for tensors, own_seeds, own_coefficients in zip(work.tensors, seeds, coefficients, strict=True):
        if tensors[0].numel():
            reference.apply(work.variant.rule, work.variant.formats, tensors, own_seeds, own_coefficients, is_taken)


def begin(work: Work) -> tuple[Tensor, Tensor, Tensor | None]:
    """Move any counters. Return the seeds and the coefficients on the device, and whether the step is taken."""
    device = work.tensors[0][0].device
    seeds = upload(work.seeds, device)
    if work.counters is None:
        return seeds, upload(work.coefficients, device), None
    return reference.advance(*work.counters, seeds)
