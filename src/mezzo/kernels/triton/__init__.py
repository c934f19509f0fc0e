"""Kernels for a GPU. Triton loads with the first of them."""

import functools
from importlib import import_module

import torch

from mezzo.errors import first_line, log

# Triton compiles for no earlier GPU.
_OLDEST_CAPABILITY = (7, 0)


def is_usable(device: torch.device) -> bool:
    return device.type == "cuda" and why_unusable(device) is None


@functools.cache
def why_unusable(device: torch.device) -> str | None:
    """For a CUDA device. Triton builds its launcher on first use, with a C compiler and Python's headers."""
    try:
        if torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
            raise RuntimeError("the GPU is too old")
        import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:  # Its failures have no common type.
        reason = first_line(error) or type(error).__name__
        log.warning(f"Triton cannot run on {device} ({reason}), so mezzo's kernels run in plain PyTorch, more slowly.")
        return reason
    return None
