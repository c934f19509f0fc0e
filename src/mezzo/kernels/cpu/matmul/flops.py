"""What `FlopCounterMode` should count for the operators. The formulas get shapes in place of tensors."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

Shape = Sequence[int]


@functools.cache
def register_flops() -> None:
    """Not on import, since that module loads Triton where there is one."""
    from torch.utils.flop_counter import register_flop_formula

    register_flop_formula(torch.ops.mezzo.linear)(_linear)
    register_flop_formula(torch.ops.mezzo.convolution)(_convolution)
    register_flop_formula(torch.ops.mezzo.convolution_backward)(_convolution_backward)


def _linear(inputs: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(inputs) * weight[0]


def _convolution(image: Shape, weight: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * math.prod(out_shape) * math.prod(weight[1:])


def _convolution_backward(grad: Shape, image: Shape, weight: Shape, wanted: Sequence[bool], *_: Any, **__: Any) -> int:
    return sum(wanted) * _convolution(image, weight, out_shape=grad)
