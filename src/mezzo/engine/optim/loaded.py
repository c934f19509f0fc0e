"""Whether a loaded value is one that a step can compute with. Checksums show only that it is what was written."""

import math
from typing import Any

import torch
from torch import Tensor

from mezzo.errors import UsageError

# The 8-bit floats and the wider unsigned integers can be stored, but have no arithmetic.
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_REALS = (*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def is_number(value: Any) -> bool:
    """One real number: Python's, NumPy's, or a tensor's only element."""
    if isinstance(value, Tensor):
        return value.numel() == 1 and value.layout is torch.strided and value.dtype in _REALS
    try:
        math.isfinite(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def is_count(value: Any) -> bool:
    """PyTorch holds its counts in floats, so a count need not be an int."""
    return is_number(value) and 0 <= (value.item() if hasattr(value, "item") else value) < 2**63 - 1


def is_floating_like(value: object, parameter: Tensor) -> bool:
    """A tensor that can be added to the parameter. Its width is free, since a run may cast its model at any time."""
    if not isinstance(value, Tensor):
        return False
    return value.dtype in (parameter.dtype, *FLOATS) or (value.is_complex() and parameter.is_complex())


def require(holds: bool, what: str, value: object, needed: str) -> None:
    if not holds:
        raise UsageError(f"{what} is {_shown(value)}, where a step needs {needed}. Load an earlier checkpoint.")


def _shown(value: object) -> str:
    if isinstance(value, Tensor):
        if is_number(value) and value.ndim == 0:
            return f"a tensor that holds {value.item()}"
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    try:
        return "missing" if value is None else f"{value!r:.60}"
    except ValueError:  # Python does not print an int of thousands of digits.
        return "too large to show"
