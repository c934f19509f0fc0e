"""Which of a model's weights are packed, in how many bits and along which axes, and packing them in place."""

import math
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mezzo._torch.modules import CONVOLUTION
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.optim.storage import stored_dtype
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference.frozen import BLOCK
from mezzo.policy import Policy


class Packing(NamedTuple):
    bits: int
    column_axes: int = 1
    is_transposed: bool = False


def choose(model: nn.Module, policy: Policy, kept: Collection[Tensor]) -> dict[Tensor, Packing]:
    """For each weight that the policy packs. It reads only shapes, so the model may be on the meta device."""
    if policy.frozen_bits is None:
        return {}
    vocabularies = {module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding)}
    chosen: dict[Tensor, Packing] = {}
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            is_ordinary = type(weight) in (nn.Parameter, PackedWeight) and weight.dtype in (torch.float32, *HALF)
            if is_ordinary and not (weight.requires_grad or weight in kept):
                packing = _packing(module, name, weight, policy.frozen_bits, vocabularies)
                if packing is not None:
                    chosen[weight] = max(packing, chosen.get(weight, packing))
    return chosen


def _packing(module: nn.Module, name: str, weight: Tensor, bits: int, vocabularies: set[int]) -> Packing | None:
    if weight.ndim < 2:
        return None
    if isinstance(module, nn.Embedding) or (isinstance(module, nn.Linear) and module.out_features in vocabularies):
        packing = Packing(8)
    elif isinstance(module, CONVOLUTION):
        packing = Packing(bits, column_axes=weight.ndim - 1)
    elif weight.ndim == 2 and name.endswith("weight"):
        bias = getattr(module, "bias", None)
        is_own = not isinstance(module, nn.Linear) and isinstance(bias, Tensor)
        packing = Packing(bits, is_transposed=is_own and getattr(module, "nf", None) == weight.size(1))
    elif weight.ndim == 3 and min(weight.shape[1:]) >= BLOCK and weight.size(0) > 1:
        packing = Packing(bits, is_transposed=bool(getattr(module, "is_transposed", False)))
    else:
        return None
    columns = weight.size(-2) if packing.is_transposed else math.prod(weight.shape[-packing.column_axes :])
    return packing if columns >= BLOCK else None


def store(parameter: Tensor, packing: Packing, policy: Policy, device: torch.device) -> None:
    """In place, so that optimisers and tied modules keep the object that they hold."""
    if isinstance(parameter, PackedWeight) and parameter.bits == packing.bits:
        return
    values = parameter.dequantize() if isinstance(parameter, PackedWeight) else parameter.detach()
    dtype = stored_dtype(values, policy)
    become(parameter, PackedWeight.of(values, packing.bits, dtype, *packing[1:], device=device))


def unpack(parameter: PackedWeight) -> None:
    become(parameter, parameter.dequantize(torch.float32))


def become(parameter: Tensor, value: Tensor) -> None:
    other = nn.Parameter(value, requires_grad=False)
    own = {"codes", "scales", "columns", "is_transposed", "_is_param"}
    vars(other).update({name: entry for name, entry in vars(parameter).items() if name not in own})
    parameter.grad = None
    torch.utils.swap_tensors(parameter, other)
