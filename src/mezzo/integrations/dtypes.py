"""Having a prepared model tell its library that its `dtype` is fp32, however its weights are stored."""

import functools
from collections.abc import Callable, Iterator, Set
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

from mezzo._torch.shared_setting import SharedSetting
from mezzo.engine.region import active_key, outside_regions
from mezzo.kernels.operands import HALF

_answering: ContextVar[frozenset[nn.Module]] = ContextVar("answering", default=frozenset())


@contextmanager
def answering_fp32(modules: Set[nn.Module]) -> Iterator[None]:
    """The block runs outside every region. The models' own code runs in one, and is still told the stored dtype."""
    with ExitStack() as stack:
        stack.callback(_answering.reset, _answering.set(_answering.get().union(modules)))
        for cls in set(map(_dtype_owner, set(map(type, modules)))) - {None}:
            stack.enter_context(_dtype_property(cls).held(None))
        stack.enter_context(outside_regions())
        yield


def _dtype_owner(kind: type) -> type | None:
    """The class that gives this kind of module its `dtype` property, if it has one."""
    return next((cls for cls in kind.__mro__ if isinstance(vars(cls).get("dtype"), property)), None)


@functools.cache
def _dtype_property(cls: Any) -> SharedSetting[None]:
    """A property cannot be shadowed on an instance, so it is replaced on the class for as long as any block runs."""
    original = vars(cls)["dtype"]
    read = original.fget

    def dtype(model: nn.Module) -> Any:
        stored = read(model)
        is_asked_by_library = active_key() is None and model in _answering.get()
        return torch.float32 if is_asked_by_library and stored in HALF else stored

    replacement = original.getter(dtype)

    def install(_: None) -> Callable[[], None]:
        cls.dtype = replacement
        return lambda: setattr(cls, "dtype", original)

    return SharedSetting(install)
