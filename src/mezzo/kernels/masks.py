"""Telling a dropout's mask by its values. It is an operator, so that a dry run can answer without any."""

import math

import torch
from torch import Tensor


def _is_dropout_mask(tensor: Tensor) -> bool:
    scale = float(tensor.max())
    return 1 < scale < math.inf and torch.equal(tensor.bool(), tensor == scale)


_library = torch.library.Library("mezzo", "FRAGMENT")
_library.impl(_library.define("is_dropout_mask(Tensor tensor) -> bool"), _is_dropout_mask, "CompositeExplicitAutograd")

is_dropout_mask = torch.ops.mezzo.is_dropout_mask.default
"""Whether each value is 0, or one number above 1."""
