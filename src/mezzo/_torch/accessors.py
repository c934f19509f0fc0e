"""What PyTorch keeps private about tensors, modules and autograd's nodes."""

import importlib
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

DROPOUT = nn.modules.dropout._DropoutNd
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
"""The keys of a module's `__dict__` under which its registered attributes lie."""


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_storage(tensor: Tensor) -> bool:
    """Whether it has memory to read. Autograd's efficient zeros and the wrappers of `torch.func` have none."""
    return not tensor._is_zerotensor() and torch._C._has_storage(tensor)


def is_functorch_wrapper(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def storage_key(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, and with no other live tensor."""
    return int(tensor.untyped_storage()._cdata)


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """The tensors that a subclass such as a quantised weight wraps, or None if it is no wrapper."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers, under every name that they have."""
    members = {**module._parameters, **module._buffers}
    return {name: tensor for name, tensor in members.items() if tensor is not None}


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this lists a shared child under every name that it has."""
    return {name: child for name, child in module._modules.items() if child is not None}


def drop_parameters(module: nn.Module) -> None:
    module._parameters.clear()


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or this one."""
    return getattr(module, "_orig_mod", module)


def is_compiled_call(code: CodeType) -> bool:
    """Whether this is the wrapper that `torch.compile` puts around a function."""
    return code.co_name == "compile_wrapper"


def is_default_device_call(code: CodeType) -> bool:
    """Whether this is the function through which `torch.set_default_device` passes every call."""
    return code is DeviceContext.__torch_function__.__code__


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def load_compiler() -> None:
    importlib.import_module("torch._dynamo")


def current_node() -> Any:
    """The autograd node that this thread is running, or None outside backward."""
    return torch._C._current_autograd_node()


def sequence_number(node: Any) -> int:
    """Each thread numbers the nodes that it makes from 0, so nodes from two threads may share a number."""
    return int(node._sequence_nr())


def latest_sequence_number() -> int:
    """That of the last node which this thread made, or -1."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def custom_backward(node: Any) -> Callable[..., Any]:
    """The function that the user wrote for an `autograd.Function`'s node, as `backward` or as `vjp`."""
    function = node._forward_cls
    written: Callable[..., Any] = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    return written
