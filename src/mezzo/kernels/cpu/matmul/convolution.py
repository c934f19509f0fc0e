"""`F.conv2d` with many weights and few pixels, as an operator of mezzo's, for a CPU with no 16-bit instructions.

There the widened route spends most of its time on fp32 copies of the weights. This one copies the patches instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo._torch.autograd import is_transformed
from mezzo._torch.compiler import surely
from mezzo._torch.tensors import is_channels_last
from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.eligibility import has_vectors, is_plain, needs_reference_backward
from mezzo.kernels.cpu.operators import define
from mezzo.kernels.operands import HALF, widen

MIN_WEIGHTS = 2**17
# The patches are then at most this many times as large as the weights. Beyond it, copying them costs the gain.
MOST_PIXELS_PER_FILTER = 4

Pair = Sequence[int]


def attempt(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """The result of `F.conv2d`, or None if this call is better left to PyTorch's kernel."""
    if not (is_plain(input) and is_plain(weight) and (bias is None or is_plain(bias))) or groups != 1:
        return None
    if not surely(weight.numel() >= MIN_WEIGHTS) or not has_vectors() or is_transformed():
        return None
    geometry = _as_pair(stride), _as_pair(padding), _as_pair(dilation)
    if not _fit(input, weight, bias, *geometry):
        return None
    batch, filters, height, width = _result_shape(input, weight, *geometry)
    if not surely(batch * height * width <= MOST_PIXELS_PER_FILTER * filters):
        return None
    result: Tensor = torch.ops.mezzo.convolution.default(input, weight, bias, *geometry)
    return result


def reference(image: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    """What the kernel computes, up to the order of the sum."""
    return F.conv2d(widen(image), widen(weight), None if bias is None else widen(bias), *geometry).to(image.dtype)


def _reference_backward(grad: Tensor, image: Tensor, weight: Tensor, *geometry: Any) -> list[Tensor]:
    *gradients, _ = torch.ops.aten.convolution_backward.default(
        widen(grad), widen(image), widen(weight), None, *geometry, False, (0, 0), 1, (True, True, False)
    )
    return [gradient.to(grad.dtype) for gradient in gradients]


def _as_pair(setting: Any) -> Pair:
    """Empty for any other form, such as a symbolic size."""
    pair = tuple(setting) if isinstance(setting, tuple | list) else (setting, setting)
    return pair if len(pair) == 2 and all(type(size) is int for size in pair) else ()


def _fit(image: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair) -> bool:
    return (
        weight.dtype in HALF
        and image.dtype is weight.dtype
        and image.ndim == weight.ndim == 4
        and image.size(1) == weight.size(1)
        and (bias is None or (bias.dtype is weight.dtype and bias.shape == weight.shape[:1]))
        and len(stride) == len(padding) == len(dilation) == 2
        and min(*stride, *dilation) > 0
        and min(padding) >= 0
        and all(size > 0 for size in _result_shape(image, weight, stride, padding, dilation))
    )


def _result_shape(image: Tensor, weight: Tensor, stride: Pair, padding: Pair, dilation: Pair) -> tuple[int, ...]:
    sides = [
        (image.size(2 + axis) + 2 * padding[axis] - dilation[axis] * (weight.size(2 + axis) - 1) - 1) // stride[axis]
        for axis in range(2)
    ]
    return image.size(0), weight.size(0), sides[0] + 1, sides[1] + 1


def _empty_in(shape: Sequence[int], like: Tensor, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return pages.advised(torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout))


def _is_channels_last(*operands: Tensor) -> bool:
    """As in PyTorch, one such operand makes the result so."""
    return any(map(is_channels_last, operands))


def _empty(image: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Pair) -> Tensor:
    return _empty_in(_result_shape(image, weight, *geometry), image, _is_channels_last(image, weight))


def _empty_gradients(grad: Tensor, image: Tensor, weight: Tensor, wanted: Sequence[bool], *_: Pair) -> Sequence[Tensor]:
    return (
        _empty_in(image.shape, image, _is_channels_last(image, weight)) if wanted[0] else image.new_empty(0),
        _empty_in(weight.shape, weight, not weight.is_contiguous()) if wanted[1] else weight.new_empty(0),
    )


def _forward(image: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Pair) -> Tensor:
    from mezzo.kernels.cpu.matmul import patches

    result = _empty(image, weight, bias, *geometry)
    if not _fit(image, weight, bias, *geometry):  # The doctor repeats ops in fp32.
        return result.copy_(reference(image, weight, bias, *geometry))
    patches.convolve(result, image, weight, bias, patches.Geometry(*geometry))
    return result


def _backward(grad: Tensor, image: Tensor, weight: Tensor, wanted: Sequence[bool], *geometry: Pair) -> Sequence[Tensor]:
    from mezzo.kernels.cpu.matmul import patches

    gradients = _empty_gradients(grad, image, weight, wanted)
    if not (_fit(image, weight, None, *geometry) and grad.dtype is image.dtype):
        exact = _reference_backward(grad, image, weight, *geometry)
        return tuple(empty.copy_(exact[index]) if wanted[index] else empty for index, empty in enumerate(gradients))
    patches.differentiate(gradients, grad, image, weight, patches.Geometry(*geometry))
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    image, weight, _, *ctx.geometry = inputs
    ctx.save_for_backward(image, weight)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 6
    wanted = ctx.needs_input_grad
    if needs_reference_backward(grad):
        grad_image, grad_weight = _reference_backward(grad, *ctx.saved_tensors, *ctx.geometry)
    else:
        backward = torch.ops.mezzo.convolution_backward.default
        grad_image, grad_weight = backward(grad, *ctx.saved_tensors, wanted[:2], *ctx.geometry)
    grad_bias = grad.sum((0, 2, 3), dtype=torch.float32).to(grad.dtype) if len(wanted) > 2 and wanted[2] else None
    return grad_image if wanted[0] else None, grad_weight if wanted[1] else None, grad_bias, None, None, None


_GEOMETRY = "int[2] stride, int[2] padding, int[2] dilation"
define(
    f"convolution(Tensor input, Tensor weight, Tensor? bias, {_GEOMETRY}) -> Tensor",
    _forward,
    _empty,
    (_save, _differentiate),
)
define(
    f"convolution_backward(Tensor grad, Tensor input, Tensor weight, bool[2] wanted, {_GEOMETRY}) -> (Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
