"""Giving a model's tensors the values in a file, in place, and with no wider copy than their format needs."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from mezzo.engine.frozen import state_dicts
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.optim import storage
from mezzo.kernels.operands import HALF

Unread = Mapping[Tensor, Callable[[], Tensor]]
"""For each tensor, a call that reads its values. They may be packed, or mapped from a file."""


def fill(name: str, parameter: Tensor, values: Tensor, stored: torch.dtype) -> None:
    """For a parameter that the caller is about to convert to `stored`. Until then it has every bit of the file's."""
    values = _plain(values)
    dtype = stored
    if {values.dtype, stored} <= {torch.float32, *HALF}:
        # A real weight may have hooks and a gradient, which only that conversion narrows with it.
        dtype = values.dtype if parameter.is_meta else torch.promote_types(values.dtype, parameter.dtype)
        if stored is torch.float16:
            storage.check_fits_fp16(name, values)
    # Where a conversion follows, that is the copy which parts it from the file.
    become(parameter, values.to(dtype, copy=dtype is stored))


def fill_as_it_is(name: str, tensor: Tensor, values: Tensor) -> None:
    """For a buffer, or a weight of a model that was prepared on its own."""
    if isinstance(tensor, PackedWeight):
        tensor.data = state_dicts.loaded(name, tensor, values)
    else:
        become(tensor, _plain(values).to(tensor.dtype, copy=True))


def _plain(values: Tensor) -> Tensor:
    weight = state_dicts.packed_in(values)
    return values if weight is None else weight.dequantize(torch.float32).contiguous()


def become(tensor: Tensor, value: Tensor) -> None:
    """In place, since an optimiser may hold the object already. `.data =` cannot leave the meta device."""
    if tensor.is_meta:
        other = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        vars(other).update(vars(tensor))
        torch.utils.swap_tensors(tensor, other)
    else:
        tensor.data = value.to(tensor.device)
