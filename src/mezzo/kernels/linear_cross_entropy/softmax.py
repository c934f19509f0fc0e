"""From a chunk of logits to its losses, and to its gradient in the logits' own memory."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.kernels import triton
from mezzo.kernels.operands import widen
from mezzo.kernels.reference.linear_cross_entropy import Options
from mezzo.kernels.steps import checks

# C the tokens of a chunk, R those of a block within it, V vocabulary.

# PyTorch's ops need fp32 copies, so they take a chunk in blocks. A CPU's stay in its cache, and a GPU's are few.
_CPU_BLOCKS = 32
_GPU_BLOCKS = 4
_SMALLEST_BLOCK = 2**17


def run(
    logits_CV: Tensor, targets_C: Tensor, shares_C: Tensor | None, options: Options, grad_bias_V: Tensor | None
) -> Tensor:
    """Return the losses. With `shares_C` to weigh them, overwrite the logits, and add to the bias's gradient."""
    if not triton.is_usable(logits_CV.device) or logits_CV.dtype is torch.float64:
        return _in_blocks(logits_CV, targets_C, shares_C, options, grad_bias_V)
    from mezzo.kernels.triton import cross_entropy as kernel

    checks.require(_compare, kernel.run, logits_CV.dtype, logits_CV.device)
    losses_C = kernel.run(logits_CV, targets_C, shares_C, options)
    if grad_bias_V is not None:
        grad_bias_V += logits_CV.sum(0, dtype=torch.float32)
    return losses_C


def summarise(logits_CV: Tensor, options: Options, entropies_C: Tensor, choices_C: Tensor) -> None:
    for rows in _blocks(logits_CV):
        logs_RV = _transformed(logits_CV[rows], options).log_softmax(1)
        choices_C[rows] = logs_RV.max(1).indices
        entropies_C[rows] = -logs_RV.exp().mul_(logs_RV).nansum(1)  # A masked word gives 0 * -inf.


def _blocks(logits_CV: Tensor) -> list[slice]:
    count, words = logits_CV.shape
    size = max(-(-count // (_CPU_BLOCKS if logits_CV.is_cpu else _GPU_BLOCKS)), _SMALLEST_BLOCK // words)
    return [slice(start, start + size) for start in range(0, count, size)]


def _transformed(logits_RV: Tensor, options: Options) -> Tensor:
    """In fp32. It may overwrite the logits."""
    values_RV = widen(logits_RV)
    if options.scale != 1:
        values_RV.mul_(options.scale)
    if options.soft_cap is not None:
        values_RV.div_(options.soft_cap).tanh_().mul_(options.soft_cap)
    return values_RV


def _in_blocks(
    logits_CV: Tensor, targets_C: Tensor, shares_C: Tensor | None, options: Options, grad_bias_V: Tensor | None
) -> Tensor:
    count, words = logits_CV.shape
    smoothing = options.label_smoothing
    cap = options.soft_cap
    counted_C = targets_C != options.ignore_index
    columns_C1 = torch.where(counted_C, targets_C, 0)[:, None]
    losses_C = logits_CV.new_empty(count, dtype=torch.promote_types(logits_CV.dtype, torch.float32))
    hits_C1 = losses_C.new_full((count, 1), smoothing - 1)
    for rows in _blocks(logits_CV):
        values_RV = _transformed(logits_CV[rows], options)
        logs_RV = values_RV.log_softmax(1)
        losses_R = F.nll_loss(logs_RV, targets_C[rows], ignore_index=options.ignore_index, reduction="none")
        if smoothing:
            losses_R = torch.where(counted_C[rows], losses_R * (1 - smoothing) - logs_RV.mean(1) * smoothing, 0)
        losses_C[rows] = losses_R
        if shares_C is not None:
            logs_RV.exp_().scatter_add_(1, columns_C1[rows], hits_C1[rows])
            if smoothing:
                logs_RV.sub_(smoothing / words)
            if cap is not None:
                logs_RV.addcmul_(logs_RV, values_RV.square_(), value=-1 / cap**2)
            logits_CV[rows] = logs_RV.mul_(shares_C[rows, None])
            if grad_bias_V is not None:
                grad_bias_V += logs_RV.sum(0)
        del values_RV, logs_RV  # Before the next are made.
    return losses_C


def _compare(kernel: Callable[..., Tensor], dtype: torch.dtype, device: torch.device) -> str | None:
    logits_CV = (4 * torch.randn(3, 5003, generator=torch.Generator().manual_seed(0), device="cpu")).to(dtype)
    targets_C = torch.tensor([5002, -100, 7], device="cpu")
    shares_C = torch.tensor([1024.0, 0.0, -512.0], dtype=torch.float32, device="cpu")
    for options in (Options(dtype), Options(dtype, label_smoothing=0.1, scale=0.5, soft_cap=5.0)):
        exact_CV = logits_CV.double()
        found_CV = logits_CV.to(device, copy=True)
        exact_C = _in_blocks(exact_CV, targets_C, shares_C.double(), options, None)
        found_C = kernel(found_CV, targets_C.to(device), shares_C.to(device), options)
        if not (found_C.cpu() - exact_C).abs().max() < 1e-4:
            return f"its losses are {found_C.tolist()}, not {exact_C.tolist()}"
        if not (found_CV.cpu() - exact_CV).norm() < max(torch.finfo(dtype).eps, 1e-5) * exact_CV.norm():
            return "its gradient differs"
    return None
