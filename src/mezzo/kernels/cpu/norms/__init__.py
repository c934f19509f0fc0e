"""The L2 norm of many 16-bit CPU tensors in one pass. PyTorch would first copy each to fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mezzo.kernels.cpu.eligibility import has_vectors, is_plain
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.operands import HALF, in_memory_order

MIN_ELEMENTS = 2**20


def attempt(tensors: Sequence[Tensor]) -> Tensor | None:
    """The norm over all of `tensors` in fp32, or None if they are better left to PyTorch's kernels."""
    if sum(map(Tensor.numel, tensors)) < MIN_ELEMENTS or not (has_vectors() and _fit(tensors)):
        return None
    norm: Tensor = torch.ops.mezzo.total_norm.default([tensor.detach() for tensor in tensors])
    return norm


def reference(tensors: Sequence[Tensor]) -> Tensor:
    return torch.stack([tensor.double().square().sum() for tensor in tensors]).sum().sqrt().float()


def _fit(tensors: Sequence[Tensor]) -> bool:
    dtype = tensors[0].dtype
    return dtype in HALF and all(is_plain(tensor) and tensor.dtype is dtype for tensor in tensors)


def _run(tensors: Sequence[Tensor]) -> Tensor:
    from mezzo.kernels.cpu.norms import kernel

    if not _fit(tensors):  # The doctor repeats ops in fp32.
        return reference(tensors)
    norm = kernel.run([in_memory_order(tensor).contiguous() for tensor in tensors])
    return tensors[0].new_tensor(norm, dtype=torch.float32)


define("total_norm(Tensor[] tensors) -> Tensor", _run, lambda tensors: tensors[0].new_empty((), dtype=torch.float32))
