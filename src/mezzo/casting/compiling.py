"""Where `torch.compile` should start tracing, said without importing it, which takes a second."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])


def leave_uncompiled(function: Function) -> Function:
    """Never start a graph at this function or beneath it. A caller that is being traced still inlines it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def compile_only_callees(function: Function) -> Function:
    """Never start a graph at this function, but at those it calls. A traced caller still inlines it."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT))
    return function


def constant_when_compiled(function: Function) -> Function:
    """Run this function once while tracing and keep its result, as `torch.compiler.assume_constant_result`."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_traced(function: Function) -> Function:
    """Break the graph at this function and run it eagerly, as `torch.compiler.disable`."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return leave_uncompiled(function)
