"""Which matmuls are linear layers, and which kernel suits each of those."""

import torch
from torch import Tensor

from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import surely
from mezzo.kernels.cpu.eligibility import has_vectors, is_plain
from mezzo.kernels.cpu.matmul import convolution, operator
from mezzo.kernels.operands import Args, Kwargs, Op

aten = torch.ops.aten

# Up to this many multiplications, even PyTorch's generic 16-bit kernel is done before the operands could be widened.
MOST_UNROUTED = 2**15
# Below these, the fixed cost of a call outweighs the gain.
MIN_MULTIPLICATIONS = 2**23
MIN_WEIGHTS = 2**17
# PyTorch's kernel for native bf16 is nearly as fast as ours, whose tiles are mostly padding if a side is short.
MIN_PAIRED_MULTIPLICATIONS = 2**27
MIN_PAIRED_SIDE = 96
# From this many weights on, their fp32 copy costs more than the call, however few the rows.
MIN_COSTLY_COPY = 2**18
# malloc never keeps a freed block of 32 MiB, so from this many 16-bit values on, every step faults their pages in.
MIN_ALWAYS_FAULTED = 2**24
# With so few rows a matmul is bound by reading the weights, and widening them would read them twice.
_MOST_UNWIDENED_ROWS = 2


def attempt(op: Op, args: Args, kwargs: Kwargs, is_native: bool) -> Tensor | None:
    """The result of an aten op, or None to leave it to the device's native kernel, or else to widen it."""
    if op is aten.conv2d.default:
        return None if is_native else convolution.attempt(*args)
    operands = None if kwargs else _as_linear(op, args)
    if operands is None:
        return None
    inputs, weight, bias = operands
    columns, inner = weight.shape
    rows = inputs.numel() // inner
    has_backward = torch.is_grad_enabled() and (inputs.requires_grad or weight.requires_grad)
    if _gains(weight, rows, has_backward, is_native) and has_vectors() and not is_transformed():
        return operator.linear(inputs, weight, bias, is_native)
    # PyTorch's own dot product suits a token or two. Backward would read the matrix across its layout, 10x slower.
    is_few = surely(rows <= _MOST_UNWIDENED_ROWS) and weight.stride(-1) == 1 and not has_backward
    result: Tensor | None = op(*args) if is_few or surely(rows * columns * inner <= MOST_UNROUTED) else None
    return result


def _gains(weight: Tensor, rows: int, has_backward: bool, is_native: bool) -> bool:
    columns, inner = weight.shape
    if surely(rows <= operator.FEW_ROWS) and not has_backward:
        return columns * inner >= MIN_WEIGHTS
    if not is_native:
        return not surely(rows * columns * inner < MIN_MULTIPLICATIONS) or columns * inner >= MIN_COSTLY_COPY
    is_small = surely(rows * columns * inner < MIN_PAIRED_MULTIPLICATIONS) or surely(rows < MIN_PAIRED_SIDE)
    pairs_gain = operator.takes_pairs(weight) and not is_small and min(columns, inner) >= MIN_PAIRED_SIDE
    return pairs_gain or any(surely(size * columns >= MIN_ALWAYS_FAULTED) for size in (rows, inner))


def _as_linear(op: Op, args: Args) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The arguments of the `linear` that does the same, if they are valid and in one 16-bit dtype."""
    is_linear = op is aten.linear.default
    if is_linear or op is aten.mm.default or op is aten.matmul.default:
        inputs, matrix = args[:2]
        bias = args[2] if len(args) > 2 else None
    elif op is aten.addmm.default:
        bias, inputs, matrix = args
    else:
        return None
    if not (is_plain(inputs) and is_plain(matrix) and matrix.ndim == 2 and (bias is None or is_plain(bias))):
        return None
    weight = matrix if is_linear else matrix.t()
    takes_batches = is_linear or op is aten.matmul.default
    fits = (takes_batches or inputs.ndim == 2) and operator.fit(inputs, weight, bias)
    return (inputs, weight, bias) if fits else None
