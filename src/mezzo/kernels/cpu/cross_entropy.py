"""Cross-entropy over a large vocabulary on a CPU, a few rows at a time. `F.cross_entropy` in fp32 defines the result.

PyTorch makes four more tensors of the logits' size, and a 16-bit gradient besides. This makes the log-probabilities and
the gradient alone, and does the rest within the cache.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.tensors import log_softmax_into
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import is_last_gradient, is_plain
from mezzo.kernels.operands import HALF

# N rows, V classes.
_CHUNK_ELEMENTS = 2**20
_NONE, _MEAN, _SUM = range(3)  # The reductions, as aten numbers them.


def attempt(
    logits_NV: Tensor,
    targets_N: Tensor,
    weight: Tensor | None = None,
    reduction: int = _MEAN,
    ignored: int = -100,
    smoothing: float = 0.0,
) -> Tensor | None:
    """The result of `cross_entropy_loss` in fp32, or None if this call is better left to PyTorch's kernels."""
    if weight is not None or smoothing or not (pages.is_large(logits_NV) and is_plain(targets_N)):
        return None
    if not (logits_NV.ndim == 2 and logits_NV.dtype in (torch.float32, *HALF) and logits_NV.is_contiguous()):
        return None
    if targets_N.dtype is not torch.int64 or targets_N.shape != logits_NV.shape[:1]:
        return None
    losses_N: Tensor = _Losses.apply(logits_NV, targets_N, ignored)[0]
    if reduction == _NONE:
        return losses_N
    return losses_N.sum() if reduction == _SUM else losses_N.sum() / (targets_N != ignored).sum()


def _chunks(*tensors: Tensor) -> Any:
    """Rows of each of the tensors, the first of which is N by V."""
    rows = max(torch.get_num_threads(), _CHUNK_ELEMENTS // tensors[0].size(1))
    return zip(*(tensor.split(rows) for tensor in tensors), strict=True)


class _Losses(torch.autograd.Function):
    """Also returns the log-probabilities, so that a second derivative can flow through them."""

    @staticmethod
    def forward(ctx: Any, logits_NV: Tensor, targets_N: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
        logs_NV = pages.empty(logits_NV, logits_NV.shape, torch.float32)
        for logits, logs in _chunks(logits_NV, logs_NV):
            log_softmax_into(logs, logits.float(), 1)
        ctx.save_for_backward(logs_NV, targets_N)
        ctx.ignored = ignored
        ctx.dtype = logits_NV.dtype
        ctx.set_materialize_grads(False)
        return F.nll_loss(logs_NV, targets_N, ignore_index=ignored, reduction="none"), logs_NV

    @staticmethod
    def backward(ctx: Any, grad_N: Tensor | None, grad_logs_NV: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad_N is None and grad_logs_NV is None:
            return None, None, None
        logs_NV, targets_N = ctx.saved_tensors
        counted_N1 = (targets_N != ctx.ignored)[:, None]
        grad_N1 = torch.where(counted_N1, logs_NV.new_zeros(()) if grad_N is None else grad_N[:, None], 0)
        targets_N1 = torch.where(counted_N1, targets_N[:, None], 0)
        if grad_logs_NV is not None or not is_last_gradient(grad_N1):
            grad_NV = (logs_NV.exp() * grad_N1).scatter_add(1, targets_N1, -grad_N1)
            if grad_logs_NV is not None:
                grad_NV = grad_NV + grad_logs_NV - logs_NV.exp() * grad_logs_NV.sum(1, keepdim=True)
            return grad_NV.to(ctx.dtype), None, None
        grad_NV = pages.empty(logs_NV, logs_NV.shape, ctx.dtype)
        for logs, result, grad, targets in _chunks(logs_NV, grad_NV, grad_N1, targets_N1):
            result.copy_(logs.exp().mul_(grad).scatter_add_(1, targets, -grad))
        return grad_NV, None, None
