"""Watching ops through dispatch modes, and running them on fake tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils import _python_dispatch, _pytree

DispatchMode = _python_dispatch.TorchDispatchMode
TreeSpec = _pytree.TreeSpec
tree_flatten = _pytree.tree_flatten

FAKE_TENSOR_ERRORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    NotImplementedError,
)
"""What an op raises on fake tensors when its operands' shapes do not settle its result."""

_TRACERS = tuple(getattr(torch._C._TorchDispatchModeKey, name) for name in ("FAKE", "PROXY", "FUNCTIONAL"))


class EagerDispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode under which nothing is compiled, so it need not import the compiler to hide from it."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @contextmanager
    def entered_in_thread(self) -> Iterator[None]:
        """Enter in this thread alone. The mode's own `with` also sets flags for the whole process."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def dispatch_modes() -> list[Any]:
    return _python_dispatch._get_current_dispatch_mode_stack()


def is_tracing(types: Sequence[type]) -> bool:
    """Whether an op on these tensor types has no values, as when export or DTensor runs it under its own modes."""
    if torch._C._len_torch_dispatch_stack() and any(map(torch._C._get_dispatch_mode, _TRACERS)):
        return True
    return any(hasattr(kind, "_mode_key") for kind in types)


def fake_tensor_mode() -> fake_tensor.FakeTensorMode:
    """One that never falls back to a real kernel, which would allocate."""
    return fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
