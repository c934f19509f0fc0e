"""Check each piece of work, and send it to the CPU kernel or to the reference."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.formats import Part, count_blocks
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES
from mezzo.kernels.steps import devices
from mezzo.kernels.steps.work import Variant, Work


def run(works: Iterable[Work]) -> None:
    """Nothing is written unless all of the work is in order."""
    batches: defaultdict[tuple[Variant, torch.device, bool], list[Work]] = defaultdict(list)
    for work in works:
        is_plain = all(type(tensor) in PLAIN_TYPES for tensor in work.tensors)
        batches[work.variant, work.tensors[0].device, is_plain].append(work)
    for (variant, device, _), batch in batches.items():
        parts = variant.parts
        for work in batch:
            _check(work.tensors, parts, device)
    for (variant, device, is_plain), batch in batches.items():
        if is_plain and device.type == "cpu":
            from mezzo.kernels.cpu.steps import launch

            launch.run(variant, batch)
        else:
            devices.run(variant, batch, backend="inductor" if is_plain and devices.can_compile(device) else None)
        # Autograd and caches of weights learn of a write from the version, which the kernel does not move.
        first_target = variant.source_parts
        torch.autograd.graph.increment_version([tensor for work in batch for tensor in work.tensors[first_target:]])


def _check(tensors: Sequence[Tensor], parts: Sequence[Part], device: torch.device) -> None:
    """The kernel works on bare addresses, so a wrong tensor would not fail but overwrite stray memory."""
    size = tensors[0].numel()
    for tensor, (dtype, is_scales) in zip(tensors, parts, strict=True):
        needed = 2 * count_blocks(size) if is_scales else size
        if not (tensor.dtype is dtype and tensor.numel() == needed and tensor.device == device):
            raise UsageError(
                f"Expected {needed} values of {dtype} on {device}, but got {tensor.numel()} of {tensor.dtype} on "
                f"{tensor.device}. A weight, its gradient and its optimiser state must match."
            )
        if not tensor.is_contiguous():
            raise UsageError(f"A tensor of shape {tuple(tensor.shape)} is not contiguous. Call `.contiguous()` on it.")
