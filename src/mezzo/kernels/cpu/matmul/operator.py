"""`F.linear` as an operator of mezzo's, whose backward is two more calls of itself."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.autograd import is_transformed
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import may_skip_dispatch, multiplies_pairs
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.operands import HALF, Op, widen

# Up to here a matmul is bound by reading the weights.
FEW_ROWS = 4


def reference(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What the kernels compute, up to the order of the sum."""
    return F.linear(widen(inputs), widen(weight), None if bias is None else widen(bias)).to(inputs.dtype)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    """For operands that `routes` has checked."""
    if torch.is_grad_enabled():
        return _dispatch(inputs, weight, bias, is_native)
    # When sampling, dispatch would cost a tenth of the matmul, and so would the wrapper that a derivative adds.
    run = _run if may_skip_dispatch(inputs, weight, bias) else torch.ops.mezzo.linear.no_backward
    result: Tensor = run(inputs, weight, bias, is_native)
    return result


def _dispatch(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    if is_transformed():  # A transform may begin in backward.
        return reference(inputs, weight, bias)
    result: Tensor = torch.ops.mezzo.linear.default(inputs, weight, bias, is_native)
    return result


def _empty(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], weight.shape[0]))


def _check_and_run(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    """The kernels work on bare addresses. The reference takes the rest, such as the doctor's repeats in fp32."""
    return _run(inputs, weight, bias, is_native) if fit(inputs, weight, bias) else reference(inputs, weight, bias)


def fit(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    dtype = weight.dtype
    shape = weight.shape
    return (
        dtype in HALF
        and inputs.dtype is dtype
        and len(shape) == 2
        and inputs.shape[-1:] == shape[1:]
        and (bias is None or (bias.dtype is dtype and bias.shape == shape[:1]))
        and inputs.numel() * shape[0] > 0
    )


def takes_pairs(weight: Tensor) -> bool:
    """If not, native matmuls are left to PyTorch's kernel, but for a few rows."""
    return weight.dtype is torch.bfloat16 and multiplies_pairs()


def _run(inputs: Tensor, weight: Tensor, bias: Tensor | None, is_native: bool) -> Tensor:
    result = pages.advised(_empty(inputs, weight, bias, is_native))
    rows = _as_rows(inputs)
    in_pairs = is_native and takes_pairs(weight)
    if in_pairs or not is_native or rows.shape[0] <= FEW_ROWS:
        _launcher()(result, _dense(rows), _dense(weight), None if bias is None else bias.contiguous(), in_pairs)
    elif bias is None:
        torch.mm(rows, weight.T, out=_as_rows(result))
    else:
        torch.addmm(bias, rows, weight.T, out=_as_rows(result))
    return result


@functools.cache
def _launcher() -> Op:
    from mezzo.kernels.cpu.matmul import launch

    return launch.run


def _dense(matrix: Tensor) -> Tensor:
    return matrix if 1 in matrix.stride() else matrix.clone(memory_format=torch.contiguous_format)


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape(-1, tensor.size(-1))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    activations, weight, _, ctx.is_native = inputs
    ctx.set_materialize_grads(False)
    ctx.by_columns = weight.stride(0) == 1 and weight.stride(1) != 1
    # Each is needed only for the other's gradient, so a frozen layer keeps no activations.
    ctx.save_for_backward(activations if weight.requires_grad else None, weight if activations.requires_grad else None)


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    inputs, weight = ctx.saved_tensors
    grad_rows = _as_rows(grad)
    grad_inputs = grad_weight = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_inputs = _dispatch(grad, weight.T, None, ctx.is_native)
    if ctx.needs_input_grad[1] and ctx.by_columns:  # In the weight's own layout, so that autograd need not copy it.
        grad_weight = _dispatch(_as_rows(inputs).T, grad_rows.T, None, ctx.is_native).T
    elif ctx.needs_input_grad[1]:
        grad_weight = _dispatch(grad_rows.T, _as_rows(inputs).T, None, ctx.is_native)
    if ctx.needs_input_grad[2]:
        grad_bias = grad_rows.sum(0, dtype=grad.dtype)
    return grad_inputs, grad_weight, grad_bias, None


_SIGNATURE = "(Tensor inputs, Tensor weight, Tensor? bias, bool is_native) -> Tensor"
define(f"linear{_SIGNATURE}", _check_and_run, _empty, (_save, _differentiate))
define(f"linear.no_backward{_SIGNATURE}", _check_and_run, _empty)
