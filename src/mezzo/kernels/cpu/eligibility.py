"""What every CPU kernel asks before it takes a call."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mezzo import hardware
from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import is_tracing
from mezzo._torch.modes import has_dispatch_mode
from mezzo._torch.tensors import TRACED_TYPES, has_storage, is_batched_gradient

# Other subclasses may have no memory behind them.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# A compiler's tensors reach a kernel only as an operator, which the graph then calls on plain ones.
_ROUTED_TYPES = (*PLAIN_TYPES, *TRACED_TYPES)
_VECTOR_SETS = frozenset({"avx2", "fma3", "f16c"})
_PAIR_SETS = frozenset({"avx512_f", "avx512_bw", "avx512_dq", "avx512_bf16"})
# With these, numba may compile for a CPU that lacks the instructions, and LLVM would abort the process.
_NUMBA_TARGET_SETTINGS = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX")


def has_vectors() -> bool:
    """Whether this CPU has AVX2, which all kernels but the optimiser steps are laid out for."""
    return hardware.cpu_features() >= _VECTOR_SETS and _numba_targets_this_cpu()


def multiplies_pairs() -> bool:
    """Whether this CPU's best bf16 instructions are those of AVX-512. Vector instructions cannot match AMX."""
    features = hardware.cpu_features()
    return features >= _PAIR_SETS and "amx_bf16" not in features and has_vectors()


@functools.cache
def _numba_targets_this_cpu() -> bool:
    compiles = os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"
    return compiles and not any(setting in os.environ for setting in _NUMBA_TARGET_SETTINGS)


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense CPU tensor with elements."""
    return (
        type(tensor) in _ROUTED_TYPES
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel() > 0
    )


def may_skip_dispatch(*operands: Tensor | None) -> bool:
    """For a call with no backward: whether nothing records it, and the dispatcher would unwrap or negate nothing."""
    if has_dispatch_mode():
        return False
    return all(operand is None or (has_storage(operand) and not operand.is_neg()) for operand in operands)


def is_eager() -> bool:
    """Routes that only save passes over memory stand aside for the compiler, which fuses those passes itself."""
    return not (is_dynamo_compiling() or is_tracing() or is_transformed())


def needs_reference_backward(grad: Tensor) -> bool:
    """Whether backward's results may be differentiated or transformed, or `grad` hides a batch."""
    return torch.is_grad_enabled() or is_transformed() or is_batched_gradient(grad)


def is_last_gradient(grad: Tensor) -> bool:
    """Whether backward may write results in place."""
    return not (is_dynamo_compiling() or is_tracing() or needs_reference_backward(grad)) and is_plain(grad)
