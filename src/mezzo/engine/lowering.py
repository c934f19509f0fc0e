"""Which matmuls are a layer's, and so run in 16 bits. The rest multiply data or positions, which need their bits."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from mezzo._torch.compiler import is_tracing, surely
from mezzo._torch.dispatcher import name_of
from mezzo._torch.tensors import base
from mezzo.engine.frozen.derived import Unstored
from mezzo.kernels.operands import HALF, Args, Op

# A tensor core gains nothing on a shorter sum, and coordinates times frequencies or a rotation is one.
_SHORTEST_SUM = 8
# The argument whose last axis is summed over.
_LEFT_FACTORS = {
    **dict.fromkeys(["linear", "matmul", "mm", "bmm", "mv", "inner", "linalg_vecdot"], 0),
    **dict.fromkeys(["addmm", "addmv", "addbmm", "baddbmm"], 1),
}


def is_lowered(op: Op, args: Args, operands: Sequence[Tensor], in_model: bool) -> bool:
    """Whether a 16-bit preset applies to this matmul, whose tensor arguments are `operands`."""
    narrow = [operand for operand in operands if operand.dtype in HALF]
    if len(narrow) == len(operands) or not all(map(_is_weight, narrow)):
        return True
    trains = True in [operand.requires_grad for operand in operands]
    if not (in_model or trains or narrow):
        return False
    name = name_of(op)
    if name.startswith("conv"):  # A fixed filter, as in SSIM, whose variances are differences of large sums.
        return args[1].requires_grad or _is_weight(args[1]) or is_tracing()
    terms = _terms_in_each_sum(name, args)
    if terms is None:
        return True
    is_short = surely(terms < _SHORTEST_SUM)
    if name == "linear":
        return not is_short or args[1].requires_grad or _is_weight(args[1])
    if is_short:
        return False
    # With no gradient, attention's activations show only by their batch axes. A compiler's tensors hide frozen weights.
    is_batched = all(operand.ndim > 2 for operand in operands)
    return trains or is_batched or any(map(_is_weight, operands)) or is_tracing()


def _is_weight(tensor: Tensor) -> bool:
    return type(tensor) is nn.Parameter or type(base(tensor)) is nn.Parameter or isinstance(tensor, Unstored)


def _terms_in_each_sum(name: str, args: Args) -> int | None:
    """None for the ops that only layers use, such as attention."""
    if name in _LEFT_FACTORS:
        left = args[_LEFT_FACTORS[name]]
        return None if left.is_nested else math.prod(left.shape[-1:])
    if name in ("chain_matmul", "linalg_multi_dot"):
        return math.prod(factor.shape[-1] for factor in args[0][:-1])
    if name == "einsum":
        return _terms_of_einsum(args[0], args[1])
    return 1 if name == "addr" else None


def _terms_of_einsum(equation: str, operands: Sequence[Tensor]) -> int:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for subscripts, operand in zip(inputs.split(","), operands, strict=False):
        first, _, last = subscripts.partition("...")
        sizes.update(zip(first, operand.shape, strict=False))
        sizes.update(zip(reversed(last), reversed(operand.shape), strict=False))
    summed = [letter for letter in sizes if (letter not in output if arrow else inputs.count(letter) > 1)]
    return math.prod(sizes[letter] for letter in summed)
