"""The methods of modules that are running. PyTorch tells of a module's `__call__`, but not of `model.forward(x)`."""

import sys
from collections.abc import Iterator
from types import FrameType

import torch
from torch import nn

from mezzo._torch.modules import is_initialised
from mezzo.tools.run.changes import caller, is_insider

_CONSTRUCTORS = ("__init__", "__post_init__", "reset_parameters", "_init_weights", "init_weights")


def running_modules() -> Iterator[nn.Module]:
    """Those with a method on the stack, innermost first. There are none while one is being made."""
    frames = [frame for frame in _outwards(sys._getframe()) if _module_of(frame) is not None]
    if not any(frame.f_code.co_name in _CONSTRUCTORS for frame in frames):
        yield from (frame.f_locals["self"] for frame in frames)


def is_called_by_method() -> bool:
    """Whether a module's own code called this op. Its callers do not count, as a recomputation has other callers."""
    for frame in _outwards(caller()):
        if _module_of(frame) is not None:
            return next(running_modules(), None) is not None
        if not is_insider(frame):
            break
    return False


def _module_of(frame: FrameType) -> nn.Module | None:
    found = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    is_module = isinstance(found, nn.Module) and is_initialised(found)
    return found if is_module and not isinstance(found, torch.fx.GraphModule) else None  # A graph has its dtypes.


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
