"""The kernel as a pair of PyTorch operators, which autograd, checkpointing and `torch.compile` understand."""

import math
from typing import Any

import torch
from torch import Tensor

from mezzo.kernels.cpu.operators import define
from mezzo.kernels.reference import attention as reference

_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, "
    "float dropout_p, bool is_causal, float scale, bool replaces_fused"
)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention`, for arguments that `applies` accepts."""
    # PyTorch has a fused bf16 kernel for these calls, and a plain fp32 route for the others. The two differ
    # in accuracy and in the layout of their result, and the kernel follows whichever it replaces.
    replaces_fused = (
        query.dim() == 4
        and dropout_p == 0
        and query.size(-1) == value.size(-1)
        and (attn_mask is None or attn_mask.dim() != 3)
        and all(operand.stride(-1) == 1 for operand in (query, key, value))
    )
    output: Tensor = torch.ops.mezzo.attention(
        *(operand if operand.dim() == 4 else operand.unsqueeze(0) for operand in (query, key, value)),
        attn_mask,
        reference.draw_seed() if dropout_p > 0 else None,
        dropout_p,
        is_causal,
        1 / math.sqrt(query.size(-1)) if scale is None else scale,
        True if replaces_fused else False,  # noqa: SIM210 (with dynamic shapes, this is symbolic until tested)
    )
    return output if query.dim() == 4 else output.squeeze(0)


def empty_like(tensor: Tensor) -> Tensor:
    """Keep the order of the axes in memory, so that joining the heads afterwards needs no copy."""
    empty = torch.empty_like(tensor)
    return empty if empty.stride(-1) == 1 else tensor.new_empty(tensor.shape)


def _empty_output(query: Tensor, key: Tensor, value: Tensor, *options: Any) -> Tensor:
    *_, replaces_fused = options
    return empty_like(query) if replaces_fused else query.new_empty(*query.shape[:-1], value.size(-1))


def _empty_gradients(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(empty_like(operand) for operand in arguments[:3])


def _forward(*arguments: Any) -> Tensor:
    from mezzo.kernels.cpu.attention import launch

    output = _empty_output(*arguments)
    launch.run_forward(output, launch.Call(*arguments))
    return output


def _backward(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    from mezzo.kernels.cpu.attention import launch

    gradients = _empty_gradients(grad_output, *arguments)
    launch.run_backward(gradients, grad_output, launch.Call(*arguments))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _differentiate(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    arguments = (*ctx.saved_tensors, *ctx.options)
    if torch.is_grad_enabled():
        gradients = _differentiable_gradients(grad_output, *arguments)
    else:
        gradients = torch.ops.mezzo.attention_backward(grad_output, *arguments)
    return (*gradients, *(None for _ in arguments[3:]))


def _differentiable_gradients(grad_output: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Under `create_graph`, take the gradients from the reference, which has derivatives of every order."""
    # Fresh views keep the three gradients apart when one tensor serves as several operands.
    operands = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in arguments[:3]]
    output = reference.attention(*operands, *arguments[3:-1])
    return torch.autograd.grad(output, operands, grad_output, create_graph=True)


define(f"attention({_ARGUMENTS}) -> Tensor", _forward, _empty_output, (_save, _differentiate))
define(f"attention_backward(Tensor grad_output, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _backward, _empty_gradients)
