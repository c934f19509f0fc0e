"""Seeing which tensors a backward pass reads, in a checkpoint's recomputation too."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode, _pop_mode_temporarily
from torch.utils._pytree import tree_leaves

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1])


class Reads(TorchDispatchMode):
    """Calls `note` with each operand of each op but a view."""

    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._note = note

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        for operand in () if getattr(func, "is_view", False) else tree_leaves((args, kwargs)):
            if isinstance(operand, Tensor):
                self._note(operand)
        return func(*args, **(kwargs or {}))

    def paused(self) -> AbstractContextManager[Any]:
        return _pop_mode_temporarily() if _get_current_dispatch_mode() is self else nullcontext()


def is_in_users_hook() -> bool:
    """Whether backward has called the user's code here for anything but a recomputation."""
    is_users = False
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_engine_run_backward":
            break
        if frame.f_globals is vars(torch.utils.checkpoint):
            return False
        is_users = is_users or not any(map(Path(frame.f_code.co_filename).is_relative_to, _LIBRARIES))
    return is_users
