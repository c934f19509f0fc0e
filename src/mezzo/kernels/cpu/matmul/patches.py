"""A 2-D convolution and its gradients as matmuls with the image's patches (im2col). Importing this imports numba.

The matrix of patches has a row for each weight of a filter, and a column for each pixel of the result. The batch is
the last axis of the pixels, so that copies move long runs however small the image.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mezzo.kernels.cpu import pages
from mezzo.kernels.cpu.matmul import launch


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]


def convolve(result: Tensor, image: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> None:
    patches = _gather(image, weight, result, geometry)
    pixels = _matmul(patches.T, _filters(weight), None if bias is None else bias.contiguous(), result.dtype)
    target_HWBO = result.permute(2, 3, 0, 1)
    target_HWBO.copy_(pixels.view(target_HWBO.shape))


def differentiate(gradients: Sequence[Tensor], grad: Tensor, image: Tensor, weight: Tensor, geometry: Geometry) -> None:
    """Fill the image's and the weight's gradients, unless they are empty. The latter is contiguous or channels-last."""
    grad_image, grad_weight = gradients
    by_channel = grad.permute(1, 2, 3, 0).contiguous().view(grad.size(1), -1)
    if grad_image.numel():
        # Patches overlap, so their gradients stay in fp32 until they have been added up.
        _scatter(grad_image, _matmul(_filters(weight).T, by_channel.T, None, torch.float32), weight, grad, geometry)
    if grad_weight.numel():
        launch.run(_filters(grad_weight), by_channel, _gather(image, grad_weight, grad, geometry), None, native=False)


def _scatter(grad_image: Tensor, grad_patches: Tensor, weight: Tensor, grad: Tensor, geometry: Geometry) -> None:
    padded, inside = _padded(grad_image, geometry, torch.float32)
    windows = _windows(padded, weight, grad, geometry)
    parts = grad_patches.view(windows.shape)
    if not weight.is_contiguous():
        windows = windows.movedim(2, 0)
        parts = parts.movedim(2, 0)
    for row in range(weight.size(2)):
        for column in range(weight.size(3)):
            windows[:, row, column].add_(parts[:, row, column])
    grad_image.copy_(inside)


def _matmul(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    result = pages.empty(inputs, (inputs.size(0), weight.size(0)), dtype)
    launch.run(result, inputs, weight, bias, native=False)
    return result


def _filters(weight: Tensor) -> Tensor:
    """A view, if the weight is contiguous or channels-last."""
    return (weight if weight.is_contiguous() else weight.permute(0, 2, 3, 1).contiguous()).view(weight.size(0), -1)


def _gather(image: Tensor, weight: Tensor, result: Tensor, geometry: Geometry) -> Tensor:
    padded, inside = _padded(image, geometry, image.dtype)
    inside.copy_(image)
    windows = _windows(padded, weight, result, geometry)
    patches = windows if windows.is_contiguous() else pages.empty(image, windows.shape).copy_(windows)
    return patches.view(weight.numel() // weight.size(0), -1)


def _padded(image: Tensor, geometry: Geometry, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Zeros by channel, row, column and batch, and a view of the image's place among them."""
    batch, channels, height, width = image.shape
    top, left = geometry.padding
    padded = image.new_zeros((channels, height + 2 * top, width + 2 * left, batch), dtype=dtype)
    return padded, padded[:, top : top + height, left : left + width].permute(3, 0, 1, 2)


def _windows(padded: Tensor, weight: Tensor, result: Tensor, geometry: Geometry) -> Tensor:
    """A view by a filter's three axes, in the order of `_filters`, and then by the result's row, column and batch."""
    channel, row, column, _ = padded.stride()
    stride, _, dilation = geometry
    windows = padded.as_strided(
        (*weight.shape[1:], *result.shape[2:], result.size(0)),
        (channel, row * dilation[0], column * dilation[1], row * stride[0], column * stride[1], 1),
    )
    return windows if weight.is_contiguous() else windows.movedim(0, 2)
