"""Dispatch keys that ride on a tensor and on its views, so that only the ops which take such a tensor enter Python.

They are the two keys that PyTorch leaves free for tests. Both outrank autograd and autocast. A thread can ignore the
first, which then costs it nothing, and still hear of the second.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from mezzo._torch import modes
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.hooks import unsupported
from mezzo._torch.ops import OpOverload

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_NAMES = ("TESTING_ONLY_GenericWrapper", "TESTING_ONLY_GenericMode")
_KEYS: list[Any] = [torch._C._parse_dispatch_key(name) for name in _NAMES]
if None in _KEYS:
    raise unsupported("the ops on a weight")
_KEY, _ALWAYS_KEY = _KEYS
_FIRST = torch._C.DispatchKeySet(_KEY)
_BOTH = _FIRST | torch._C.DispatchKeySet(_ALWAYS_KEY)
# Making a `Parameter` or another subclass calls these, and needs a result that Python has never seen.
_UNSEEN = ("aten::detach", "aten::alias")
_libraries: list[torch.library.Library] = []

suspended = functools.partial(torch._C._ExcludeDispatchKeyGuard, _BOTH)
"""A context manager in which no tag counts."""
is_suspended = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _ALWAYS_KEY)

ignoring = functools.partial(torch._C._ExcludeDispatchKeyGuard, _FIRST)
"""A context manager in which only the tags made with `always` count."""
is_ignoring = functools.partial(torch._C._dispatch_tls_is_dispatch_key_excluded, _KEY)
set_ignoring = functools.partial(torch._C._dispatch_tls_set_dispatch_key_excluded, _KEY)


def as_stored(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run a function with the tags `suspended`, and outside any transform of `torch.func`."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        with suspended(), torch._C._DisableFuncTorch():
            return function(*args, **kwargs)

    return call


@contextmanager
def heeding() -> Iterator[None]:
    """Undo `ignoring` and `suspended` for a block."""
    with torch._C._PreserveDispatchKeyGuard():
        for key in _KEYS:
            torch._C._dispatch_tls_set_dispatch_key_excluded(key, False)
        yield


class _Donor(Tensor):
    """Only a wrapper can be made with further keys. Setting `.data` hands them on to an ordinary tensor."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def is_tagged(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(_KEY))


def is_always_tagged(tensor: Tensor) -> bool:
    return bool(torch._C._dispatch_keys(tensor).has(_ALWAYS_KEY))


def tag(tensor: Tensor, always: bool = False) -> None:
    """Views that were taken earlier stay as they are."""
    _set_keys(tensor, _BOTH if always else _FIRST)


def untag(tensor: Tensor) -> None:
    if is_tagged(tensor):
        _set_keys(tensor, _FIRST - _FIRST)


def _set_keys(tensor: Tensor, keys: Any) -> None:
    set_data = torch._C.TensorBase.data.__set__  # type: ignore[attr-defined]
    is_wrapper = hasattr(tensor, "__tensor_flatten__")
    with suspended(), modes.without_modes(), torch.inference_mode(tensor.is_inference()):
        donor: Tensor = Tensor._make_wrapper_subclass(
            _Donor,
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            dtype=tensor.dtype,
            device=tensor.device,
            _extra_dispatch_keys=keys,
        )
        if not is_wrapper:
            alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
            set_data(alias, donor)
            donor = alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
        set_data(tensor, donor)


def is_registered() -> bool:
    return bool(_libraries)


def register(kernel: Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], Any], others: tuple[str, ...]) -> None:
    """Send each aten op that takes a tagged tensor to `kernel(op, args, kwargs)`, in which no tag counts.

    `others` are further ops, such as "c10d::allgather_". A fallback for all ops would fail under a dispatch mode.
    """

    @leave_uncompiled
    def call(qualified: str, /, *args: Any, **kwargs: Any) -> Any:
        with suspended(), modes.without_function_modes():
            return kernel(_op_named(qualified), args, kwargs)

    rest = torch.library.Library("_", "IMPL")
    by_namespace: dict[str, Any] = {}
    for key in _NAMES:
        rest.fallback(torch.library.fallthrough_kernel, key)
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace = qualified.partition("::")[0]
        if (namespace == "aten" and qualified not in _UNSEEN) or qualified in others:
            if namespace not in by_namespace:
                by_namespace[namespace] = torch.library.Library(namespace, "IMPL")
            for key in _NAMES:  # `Library.impl` would take ten times as long.
                by_namespace[namespace].m.impl(qualified, key, functools.partial(call, qualified), False)
    _libraries.extend([rest, *by_namespace.values()])  # A library's kernels last as long as it does.


@functools.cache
def _op_named(qualified: str) -> OpOverload:
    namespace, _, full_name = qualified.partition("::")
    name, _, overload = full_name.partition(".")
    op: OpOverload = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    return op
