"""What `torch.compile` needs to be told, said without importing it, which takes a second."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch._functorch.config
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Result = TypeVar("Result")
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


def balanced(change: Callable[..., Result], *args: Any) -> Result:
    """Make a change that will be undone, which the compiler would refuse inside an activation checkpoint."""
    if torch.compiler.is_compiling():
        return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(change, *args)
    return change(*args)


def surely(condition: bool) -> bool:
    """Whether a test of sizes holds for every size that a graph allows. A plain `if` would narrow those sizes."""
    if torch.compiler.is_compiling():
        return torch.fx.experimental.symbolic_shapes.statically_known_true(condition)
    return condition


def layout_of(tensor: torch.Tensor) -> torch.layout:
    """`tensor.layout`, which the compiler refuses to read in the backward of a user's `autograd.Function`."""
    if not torch.compiler.is_dynamo_compiling() or tensor.is_sparse or tensor.is_sparse_csr:
        return tensor.layout
    return torch.jagged if tensor.is_nested else torch.strided


def has_dense_rows(tensor: torch.Tensor) -> bool:
    """Whether the last stride is 1. At `tensor.stride` in a user's backward, tracing would stop with autocast off."""
    return torch.Tensor.stride(tensor, -1) == 1


def call_as_frame(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """A place to start a graph, for a function from PyTorch's own files, where the compiler starts none."""
    return function(*args, **kwargs)


@contextmanager
def backward_without_autocast() -> Iterator[None]:
    """The compiler would trace backward under forward's autocast, and lower the products kept in fp32."""
    config: Any = torch._functorch.config
    # Not `config.patch`, which leaves a context variable in the thread at every use.
    earlier, config.backward_pass_autocast = config.backward_pass_autocast, "off"
    try:
        yield
    finally:
        config.backward_pass_autocast = earlier
