"""Naming a weight that `prepare` rounded to 16 bits, once its model turns out to want it in fp32.

Only a forward pass shows that, and by then the low bits are gone. Learned rotary frequencies are the usual case:
an angle is a frequency times a position, so its error grows with the position.
"""

import functools
import re

import torch
from torch import Tensor

from mezzo.errors import log
from mezzo.kernels.operands import HALF
from mezzo.names import plain_name

_GLOB = "_mezzo_rounded"


def mark(weight: Tensor, name: str) -> None:
    vars(weight)[_GLOB] = re.sub(r"(?<=\.)\d+(?=\.)", "*", plain_name(name))  # One notice serves every block.


def inherit(copy: Tensor, weight: Tensor, name_if_rounded: str | None) -> None:
    if name_if_rounded:
        mark(copy, name_if_rounded)
    elif _GLOB in vars(weight):
        vars(copy)[_GLOB] = vars(weight)[_GLOB]


def notice_widening(tensor: Tensor) -> None:
    if not torch.compiler.is_compiling() and tensor.dtype in HALF and (glob := vars(tensor).get(_GLOB)):
        _say_once(glob)


@functools.cache
def _say_once(glob: str) -> None:
    log.warning(
        f"The model computes with {glob} in fp32, but this preset has rounded it to 16 bits. To keep all its bits, "
        f"prepare the original weights with policy.replace(keep_fp32={(glob,)!r})."
    )
