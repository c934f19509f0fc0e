"""Which products are linear layers, and which of those gain from the operator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.compiler import has_dense_rows, surely
from mezzo.kernels.cpu.eligibility import has_vectors, is_plain, is_transformed
from mezzo.kernels.cpu.matmul import convolution, operator
from mezzo.kernels.operands import Args, Kwargs, Op

# Below these, the fixed cost of a call outweighs the gain.
MIN_MULTIPLICATIONS = 2**23
MIN_WEIGHTS = 2**17
# PyTorch's kernel for a unit is nearly as fast as ours, whose tiles are mostly padding if a side is short.
MIN_PAIRED_MULTIPLICATIONS, MIN_PAIRED_SIDE = 2**27, 96
# From this many weights on, their fp32 copy costs more than the call, however few the rows.
MIN_COSTLY_COPY = 2**18
# malloc never keeps a freed block of 32 MiB, so from this many 16-bit values on, every step faults their pages in.
MIN_ALWAYS_FAULTED = 2**24
# With so few rows a product is bound by reading the weights, and widening them would read them twice.
_MOST_UNWIDENED_ROWS = 2

_MM = (torch.mm, Tensor.mm)
_MATMUL = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_ADDMM = (torch.addmm, Tensor.addmm)


def attempt(op: Op, args: Args, kwargs: Kwargs, has_unit: bool) -> Tensor | None:
    """The result of `op`, or None if this call is better left to PyTorch's kernels."""
    if op is F.conv2d:
        return None if has_unit else convolution.attempt(*args, **kwargs)
    operands = None if kwargs else _as_linear(op, args)
    if operands is None or not has_vectors() or is_transformed():
        return None
    inputs, weight, bias = operands
    columns, inner = weight.shape
    rows = inputs.numel() // inner
    if surely(rows <= operator.FEW_ROWS) and not _has_backward(inputs, weight):
        gains = columns * inner >= MIN_WEIGHTS
    elif has_unit:
        is_small = surely(rows * columns * inner < MIN_PAIRED_MULTIPLICATIONS) or surely(rows < MIN_PAIRED_SIDE)
        gains = operator.takes_pairs(weight) and not is_small and min(columns, inner) >= MIN_PAIRED_SIDE
        gains = gains or any(surely(size * columns >= MIN_ALWAYS_FAULTED) for size in (rows, inner))
    else:
        gains = not surely(rows * columns * inner < MIN_MULTIPLICATIONS) or columns * inner >= MIN_COSTLY_COPY
    return operator.linear(inputs, weight, bias, has_unit) if gains else None


def needs_no_widening(op: Op, args: Args) -> bool:
    """Whether this is a token or two against a matrix laid out for PyTorch's own 16-bit dot product."""
    if (operands := _as_linear(op, args)) is None:
        return False
    inputs, weight, _ = operands
    is_few = surely(inputs.numel() <= _MOST_UNWIDENED_ROWS * weight.shape[1])
    # Backward reads the matrix across its layout, which is ten times slower.
    return is_few and has_dense_rows(weight) and not _has_backward(inputs, weight)


def _has_backward(inputs: Tensor, weight: Tensor) -> bool:
    return torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad)


def _as_linear(op: Op, args: Args) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The arguments of the `F.linear` that does the same, if they are valid and in one 16-bit dtype."""
    if op is F.linear and len(args) in (2, 3):
        inputs, matrix, bias = *args[:2], args[2] if len(args) == 3 else None
    elif (op in _MM or op in _MATMUL) and len(args) == 2:
        inputs, matrix, bias = *args, None
    elif op in _ADDMM and len(args) == 3 and args[0] is not None:
        bias, inputs, matrix = args
    else:
        return None
    if not (is_plain(inputs) and is_plain(matrix) and matrix.ndim == 2 and (bias is None or is_plain(bias))):
        return None
    weight = matrix if op is F.linear else matrix.t()
    takes_batches = op is F.linear or op in _MATMUL
    return (
        (inputs, weight, bias) if (takes_batches or inputs.ndim == 2) and operator.fit(inputs, weight, bias) else None
    )
