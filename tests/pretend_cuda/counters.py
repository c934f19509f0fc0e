"""Count what a block of code asks of a CUDA device, on any thread."""

import contextlib
import ctypes
import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from unittest import mock

import pytest
import torch

from tests import pretend_cuda

WAIT_WARNING = "called a synchronizing CUDA operation"


@contextlib.contextmanager
def waits() -> Iterator[list[str]]:
    """Yield a list that, after the block, has the "file:line" of each wait for the device, real or pretend.

    A wait inside a built-in backward formula is put on the line in PyTorch that starts backward.
    """
    places = []
    previous = torch.cuda.get_sync_debug_mode()
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        mock.patch.object(torch.cuda, "synchronize", _with_warning(torch.cuda.synchronize)),
        mock.patch.object(torch.accelerator, "synchronize", _with_warning(torch.accelerator.synchronize)),
    ):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    places += [f"{warning.filename}:{warning.lineno}" for warning in caught if WAIT_WARNING in str(warning.message)]


def _with_warning(synchronize: Callable[..., None]) -> Callable[..., None]:
    """The sync debug mode leaves out the waits that a program asks for by name."""

    def warn_and_synchronize(*args, **kwargs):
        warnings.warn(WAIT_WARNING, stacklevel=2)
        synchronize(*args, **kwargs)

    return warn_and_synchronize


@contextlib.contextmanager
def kernels() -> Iterator[Counter[str]]:
    """Yield a counter that, after the block, has the kernels launched by name, such as "mm". Skips on a real device.

    Views and allocations launch none, and a foreach or fused op launches one.
    """
    if not pretend_cuda.is_active():
        pytest.skip("only the pretend CUDA device counts kernels")
    launched = Counter()
    before = _launches_so_far()
    yield launched
    launched.update(_launches_so_far() - before)


def _launches_so_far() -> Counter[str]:
    report = ctypes.CDLL(os.environ[pretend_cuda.LIBRARY_VARIABLE]).pretend_cuda_launches
    report.restype = ctypes.c_char_p
    rows = map(str.split, report().decode().splitlines())
    return Counter({name.removeprefix("aten::"): int(count) for name, count in rows})
