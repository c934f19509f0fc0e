"""The stacks of function modes and dispatch modes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
import torch.fx.experimental.proxy_tensor  # torch.autocast reads this module under any function mode.
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._device import DeviceContext

DefaultDeviceMode = DeviceContext
# Context managers. They are aliases, since a mode enters them for every op.
without_function_modes = torch._C.DisableTorchFunction
without_dispatch_modes = torch._C._DisableTorchDispatch
has_dispatch_mode: Callable[[], int] = torch._C._len_torch_dispatch_stack
has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled


@contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), without_dispatch_modes():
        yield


@contextmanager
def function_mode(mode: TorchFunctionMode, wanted: bool = True) -> Iterator[None]:
    """Put a mode on this thread's stack if it is not there, or take it off, wherever it lies."""
    stack = _get_current_function_mode_stack()
    if (mode in stack) is wanted:
        yield
        return
    _set_stack([*stack, mode] if wanted else [other for other in stack if other is not mode])
    try:
        yield
    finally:
        # The code may have set a default device meanwhile, which is a mode too.
        _set_stack([other for other in _get_current_function_mode_stack() if other is not mode] if wanted else stack)


def _set_stack(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def call_from_mode(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`func(*args, **kwargs)`, in a way that `torch.compile` can trace inside a function mode."""
    if func is torch.Tensor.unflatten:  # It is written in Python, and traced only as a method.
        return args[0].unflatten(*args[1:], **kwargs)
    return func(*args, **kwargs)


def is_default_device_call(code: CodeType) -> bool:
    """Whether this is the function through which `torch.set_default_device` passes every call."""
    return code is DefaultDeviceMode.__torch_function__.__code__
