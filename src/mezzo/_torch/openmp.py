"""The thread pool that PyTorch's own CPU kernels run on."""

import ctypes
from typing import Any

import torch


def find_openmp_parallel() -> Any:
    """The function that starts a parallel region in the OpenMP library that PyTorch loaded, or None."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel
