"""What kernels need from PyTorch's internals."""

import ctypes
from typing import Any

import torch
from torch import Tensor


def mark_length_dynamic(tensor: Tensor) -> None:
    """Ask the compiler for one graph that serves any size of the first axis. This imports the compiler."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def find_openmp_parallel() -> Any:
    """The function that starts a parallel region in the OpenMP library that PyTorch loaded, or None."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel
