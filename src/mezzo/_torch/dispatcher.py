"""A dispatch key for mezzo's op rules.

The key is the autocast key of PyTorch's spare backend. It outranks the CPU's, CUDA's and MPS's autocast, and no tensor
carries it, so a kernel there runs only on a thread that has switched it on, and only for the op that it names. A
user's own autocast never meets it. `torch.compile` guards on it and traces through it, and whatever in PyTorch
suspends all autocast suspends it too.
"""

import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from mezzo.errors import MezzoError

Op = Callable[..., Any]

_KEY_NAME = "AutocastPrivateUse1"
_KEY = getattr(torch._C.DispatchKey, _KEY_NAME)
_BACKEND = "privateuseone"
# The compiler guards on the backend's autocast dtype, so a different one stands for each set of rules.
_TAGS = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
_libraries: list[torch.library.Library] = []

without_autocast = torch._C._DisableAutocast
"""A context manager that suspends the rules, and autocast on every device."""

without_rules = functools.partial(torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(_KEY))
"""A context manager that suspends the rules alone."""

suspend_rules = functools.partial(torch._C._dispatch_tls_set_dispatch_key_excluded, _KEY, True)
resume_rules = functools.partial(torch._C._dispatch_tls_set_dispatch_key_excluded, _KEY, False)
"""For where the rules are known to be on. The pair takes a quarter of the time of `without_rules`."""

is_on = functools.partial(torch.is_autocast_enabled, _BACKEND)


class Switches(NamedTuple):
    """What `switch_on` changes on a thread."""

    included: bool
    enabled: bool
    tag: torch.dtype
    cuda_autocast: bool
    cuda_dtype: torch.dtype


def switch_on(rule_set: int, lowered_to: torch.dtype | None) -> Switches:
    """Send this thread's ops to their kernels, and return what `restore` takes to undo that.

    While matmuls are lowered, CUDA's autocast reads as on for any device. `nn.MultiheadAttention` and other models
    ask only that switch, and would otherwise take fused paths that assume one dtype.
    """
    earlier = switches()
    cuda = (earlier.cuda_autocast, earlier.cuda_dtype) if lowered_to is None else (True, lowered_to)
    restore(Switches(True, True, _TAGS[rule_set], *cuda))
    return earlier


def switches() -> Switches:
    return Switches(
        torch._C._dispatch_tls_is_dispatch_key_included(_KEY),
        is_on(),
        torch.get_autocast_dtype(_BACKEND),
        torch.is_autocast_enabled("cuda"),
        torch.get_autocast_dtype("cuda"),
    )


def restore(state: Switches) -> None:
    torch._C._dispatch_tls_set_dispatch_key_included(_KEY, state.included)
    torch.set_autocast_enabled(_BACKEND, state.enabled)
    torch.set_autocast_dtype(_BACKEND, state.tag)
    torch.set_autocast_enabled("cuda", state.cuda_autocast)
    torch.set_autocast_dtype("cuda", state.cuda_dtype)


def switch_off() -> None:
    restore(switches()._replace(included=False, enabled=False, cuda_autocast=False))


def register(names: Collection[str], kernel_for: Callable[[Op], Op]) -> None:
    """Give every overload of the aten ops with these names a kernel, but for those that write to `out`."""
    if torch._C._dispatch_has_backend_fallback(_KEY):
        raise MezzoError(
            f"The PyTorch backend {torch._C._get_privateuse1_backend_name()!r} has taken the dispatch key that mezzo "
            "needs. mezzo runs on a CPU, CUDA or MPS, so do not import that backend's package."
        )
    others = torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY_NAME)
    aten = torch.library.Library("aten", "IMPL")
    _libraries.extend([others, aten])  # A library's kernels last as long as it does.
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        if name in names and not any(
            argument.is_out for argument in torch._C._get_schema(f"aten::{name}", overload).arguments
        ):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            aten.impl(op, kernel_for(op), _KEY_NAME)


@functools.cache
def let_cpu_autocast_join_any_dtypes() -> None:
    """It raises for `cat` or `stack` of the 16-bit dtype that is not its own. Both promote alike without it."""
    aten = torch.library.Library("aten", "IMPL")
    _libraries.append(aten)
    with warnings.catch_warnings(action="ignore"):  # Of the kernels that these replace.
        for name in ("cat", "stack"):
            aten.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")


def name_of(op: Any) -> str:
    """An aten op's name without its overload, such as "conv2d"."""
    name: str = op.overloadpacket.__name__
    return name


def autocast_names(backend: str) -> set[str]:
    """The names of the ops that PyTorch's own autocast has a rule for, on "CPU", "CUDA" or "MPS"."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{backend}")
    return {name.removeprefix("aten::").partition(".")[0] for name in registered if name.startswith("aten::")}


def unboxed(op: Any) -> Op:
    """The op without the Python frame of its wrapper."""
    call: Op = op._op
    return call
