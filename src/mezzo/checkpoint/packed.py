"""A packed weight in a checkpoint: its codes and scales as they are held, and how they make up its shape."""

import math
from typing import Any

import torch
from torch import Tensor

from mezzo.engine.frozen.state_dicts import PackedValues
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.kernels.operands import HALF
from mezzo.kernels.reference.frozen import BLOCK, CODE_DTYPES, bits_of


def fields_of(weight: PackedWeight) -> dict[str, Any]:
    return {
        "codes": weight.codes,
        "scales": weight.scales,
        "columns": weight.columns,
        "is_transposed": weight.is_transposed,
        "dtype": weight.dtype,
    }


def from_fields(fields: dict[str, Any]) -> PackedValues:
    """The kernels trust these shapes, and would read past the end of codes that are too short."""
    match fields:
        case {
            "codes": Tensor() as codes,
            "scales": Tensor() as scales,
            "columns": tuple(columns),
            "is_transposed": bool(is_transposed),
            "dtype": dtype,
        } if dtype in (torch.float32, *HALF) and _fit(codes, scales, columns, is_transposed):
            if not (scales.is_meta or scales.isfinite().all()):
                raise ValueError("a packed weight whose scales are not finite")
            return PackedValues(PackedWeight(codes, scales, columns, is_transposed, dtype))
    raise ValueError("a packed weight whose codes and scales do not fit its shape")


def _fit(codes: Tensor, scales: Tensor, columns: tuple[Any, ...], is_transposed: bool) -> bool:
    if not (columns and all(type(size) is int and size > 0 for size in columns)):
        return False
    blocks = (math.prod(columns) + BLOCK - 1) // BLOCK
    return (
        all(type(part) is Tensor and part.layout is torch.strided and part.ndim > 1 for part in (codes, scales))
        and codes.dtype in CODE_DTYPES.values()
        and scales.dtype is torch.bfloat16
        and scales.shape == (*codes.shape[:-1], blocks)
        and codes.size(-1) == blocks * BLOCK * bits_of(codes) // 8
        and not (is_transposed and len(columns) > 1)
    )
