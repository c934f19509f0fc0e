"""Layers whose ops are the same in every call, such as a hand-written RMSNorm.

Such a layer widens its own input, and then its `pow` and `rsqrt` would enter Python only to be left alone. With no
branch in the code, the dtypes that go in settle those of every op. So a call that needed no rule shows that none will.
"""

import dis
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_JUMPS = {*dis.hasjrel, *dis.hasjabs}


def has_no_branch(function: Callable[..., Any]) -> bool:
    """For a `forward` of one input."""
    code = function.__code__
    is_simple = code.co_argcount == 2 and not (code.co_kwonlyargcount or code.co_freevars)
    is_simple = is_simple and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR)
    has_inner_code = any(map(inspect.iscode, code.co_consts))
    return is_simple and not has_inner_code and _JUMPS.isdisjoint(step.opcode for step in dis.get_instructions(code))


def calls_only_ops(function: Callable[..., Any], module: nn.Module) -> bool:
    """Whether each name in it is a built-in of PyTorch's, or a parameter or a number of the module's."""
    parameters = dict(module.named_parameters(recurse=False))

    def is_fixed(name: str) -> bool:
        if name in function.__globals__:
            return function.__globals__[name] is torch
        if hasattr(module, name) and not hasattr(nn.Module, name):
            return name in parameters or type(getattr(module, name)) is float
        found = [getattr(owner, name) for owner in (Tensor, torch) if hasattr(owner, name)]
        return bool(found) and all(_is_built_in(value) for value in found)

    return all(map(is_fixed, function.__code__.co_names))


def _is_built_in(value: object) -> bool:
    is_op = inspect.isbuiltin(value) or inspect.ismethoddescriptor(value)
    return is_op or inspect.isgetsetdescriptor(value) or isinstance(value, torch.dtype) or value is torch.dtype
