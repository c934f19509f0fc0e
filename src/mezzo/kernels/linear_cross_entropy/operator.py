"""The chunked loss under autograd, and as one operator for the compiler, which would keep every chunk.

The gradients of a mean or a sum are computed in forward, and backward only multiplies them by a number. With no
reduction each token's factor is unknown until backward, which computes the logits again. So does a second backward,
since the first has handed on the gradients' memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from mezzo._torch import tagging
from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import is_tracing, leave_uncompiled, never_traced
from mezzo._torch.dispatcher import without_autocast
from mezzo.kernels.cpu.eligibility import needs_reference_backward
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.linear_cross_entropy import chunks
from mezzo.kernels.reference import linear_cross_entropy as reference
from mezzo.kernels.reference.linear_cross_entropy import Options

# N tokens, D width, V vocabulary.

Gradients = Sequence[Tensor | None]


def loss(
    hidden_ND: Tensor, weight_VD: Tensor, bias_V: Tensor | None, targets_N: Tensor, options: Options, reduction: str
) -> Tensor:
    """For operands that have been checked. They may have any floating dtypes."""
    is_now = torch.is_grad_enabled() and reduction != "none"
    wanted = [is_now and part is not None and part.requires_grad for part in (hidden_ND, weight_VD, bias_V)]
    arguments = hidden_ND, weight_VD, bias_V, targets_N, reduction, wanted, *options
    if is_dynamo_compiling() or is_tracing():
        result: Tensor = torch.ops.mezzo.linear_cross_entropy.default(*arguments)[0]
        return result
    with _as_given():
        if is_transformed() or len(hidden_ND) * len(weight_VD) <= chunks.SMALLEST_CHUNK:
            return reference.losses(hidden_ND, weight_VD, bias_V, targets_N, options, reduction)
        return _Loss.apply(*arguments)  # type: ignore[no-any-return]


@never_traced
def summarise(hidden_ND: Tensor, weight_VD: Tensor, bias_V: Tensor | None, options: Options) -> tuple[Tensor, Tensor]:
    """Each token's entropy and likeliest word, with no gradient."""
    with _as_given(), torch.no_grad():
        return chunks.summarise(hidden_ND, weight_VD, bias_V, options)


@contextmanager
def _as_given() -> Iterator[None]:
    """No rule casts an operand, and no lean weight is widened."""
    with without_autocast(), tagging.suspended():
        yield


@leave_uncompiled
def _forward(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_N: Tensor,
    reduction: str,
    wanted: Sequence[bool],
    *settings: Any,
) -> list[Tensor]:
    """The loss, and then the gradients that are wanted."""
    options = Options(*settings)
    with _as_given(), torch.no_grad():
        count = (targets_N != options.ignore_index).sum()
        share = hidden_ND.new_ones((), dtype=chunks.sum_dtype(options))
        shares_N = (share / count if reduction == "mean" else share).expand(targets_N.shape)
        losses_N, *grads = chunks.run(hidden_ND, weight_VD, bias_V, targets_N, shares_N, options, wanted)
        if reduction != "none":
            losses_N = losses_N.sum() / count if reduction == "mean" else losses_N.sum()
    return [losses_N, *(grad for grad in grads if grad is not None)]


@leave_uncompiled
def _recompute(
    hidden_ND: Tensor,
    weight_VD: Tensor,
    bias_V: Tensor | None,
    targets_N: Tensor,
    grad_N: Tensor,
    wanted: Sequence[bool],
    *settings: Any,
) -> list[Tensor]:
    with _as_given(), torch.no_grad():
        grads = chunks.run(hidden_ND, weight_VD, bias_V, targets_N, grad_N, Options(*settings), wanted)[1:]
    return [grad for grad in grads if grad is not None]


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.reduction, ctx.wanted = inputs[4:6]
    ctx.options = Options(*inputs[6:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:4], *output[1:])


def _backward(ctx: Any, grad: Tensor | None, ready: list[Tensor] | None, is_eager: bool) -> Gradients:
    """`ready` are the gradients from forward, if this pass may overwrite them."""
    rest = [None] * (3 + len(Options._fields))
    if grad is None:
        return None, None, None, *rest
    hidden_ND, weight_VD, bias_V, targets_N, *grads = ctx.saved_tensors
    operands = hidden_ND, weight_VD, bias_V
    wanted = list(ctx.needs_input_grad[:3])
    with _as_given():
        if needs_reference_backward(grad):
            grads = _differentiable(operands, targets_N, ctx.options, ctx.reduction, grad, wanted)
        elif ctx.reduction == "none":
            recompute = _recompute if is_eager else torch.ops.mezzo.linear_cross_entropy_backward.default
            grads = recompute(*operands, targets_N, grad, wanted, *ctx.options)
        else:
            wanted = ctx.wanted
            # With every target ignored, a division by their number sends an infinite factor.
            factor = torch.where((targets_N != ctx.options.ignore_index).any(), grad, 0)
            if is_eager:
                grads = ready or _forward(*operands, targets_N, ctx.reduction, wanted, *ctx.options)[1:]
                _multiply(grads, factor)
            else:
                grads = [saved.to(factor.dtype) * factor for saved in grads]
        found = iter(grads)
        pairs = zip(operands, wanted, strict=True)
        return *(next(found).to(operand.dtype) if is_wanted else None for operand, is_wanted in pairs), *rest


def _multiply(grads: Sequence[Tensor], factor: Tensor) -> None:
    for grad in grads:
        if grad.dtype is factor.dtype:
            grad.mul_(factor)
            continue
        # PyTorch would round the factor to bf16 first, which errs the same way in every element.
        for part in grad.chunk(8):
            part.copy_(part.to(factor.dtype).mul_(factor))


def _differentiable(
    operands: Sequence[Any], targets_N: Tensor, options: Options, reduction: str, grad: Tensor, wanted: Sequence[bool]
) -> list[Tensor]:
    """A second derivative needs every logit."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Through these, the gradient stops short of a tied weight's other uses.
        hidden_ND, weight_VD, bias_V = views = [None if part is None else part.view_as(part) for part in operands]
        result = reference.losses(hidden_ND, weight_VD, bias_V, targets_N, options, reduction)  # type: ignore[arg-type]
        inputs: Any = [view for view, is_wanted in zip(views, wanted, strict=True) if is_wanted]
        return list(torch.autograd.grad(result, inputs, grad, create_graph=create_graph))


class _Loss(torch.autograd.Function):
    """The operator would hide its chunks from a dispatch mode, and so from `predict_memory`."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        result, *ctx.ready = _forward(*inputs)
        ctx.sends_new_tensors = True
        _save(ctx, inputs, [result])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Gradients:
        return _backward(ctx, grad, vars(ctx).pop("ready", None), is_eager=True)


def _empty_gradients(hidden_ND: Tensor, weight_VD: Tensor, *others: Any) -> list[Tensor]:
    wanted, *settings = others[3:]
    options = Options(*settings)
    wide = chunks.sum_dtype(options)
    shapes = hidden_ND.shape, weight_VD.shape, weight_VD.shape[:1]
    kinds = zip(shapes, (wide, chunks.weight_gradient_dtype(weight_VD, options), wide), wanted, strict=True)
    return [hidden_ND.new_empty(shape, dtype=dtype) for shape, dtype, is_wanted in kinds if is_wanted]


def _empty(hidden_ND: Tensor, weight_VD: Tensor, *others: Any) -> list[Tensor]:
    reduction, _, *settings = others[2:]
    shape = hidden_ND.shape[:1] if reduction == "none" else ()
    result = hidden_ND.new_empty(shape, dtype=chunks.sum_dtype(Options(*settings)))
    return [result, *_empty_gradients(hidden_ND, weight_VD, *others)]


_OPERANDS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor targets"
_SETTINGS = "bool[] wanted, ScalarType dtype, int ignore_index, float smoothing, float scale, float? soft_cap"
define(
    f"linear_cross_entropy({_OPERANDS}, str reduction, {_SETTINGS}) -> Tensor[]",
    _forward,
    _empty,
    (_save, lambda ctx, grads: _backward(ctx, grads[0], None, is_eager=False)),
    key="CompositeExplicitAutograd",
)
define(
    f"linear_cross_entropy_backward({_OPERANDS}, Tensor grad, {_SETTINGS}) -> Tensor[]",
    _recompute,
    _empty_gradients,
    key="CompositeExplicitAutograd",
)
