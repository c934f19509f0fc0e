"""Entering and leaving a stretch of code that runs under some rules."""

import functools
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
import torch.fx.experimental.proxy_tensor  # torch.autocast reads this module under any function mode.
import torch.utils.checkpoint

from mezzo._torch import tf32_switches
from mezzo._torch.compiler import (
    backward_without_autocast,
    balanced,
    compile_only_callees,
    constant_when_compiled,
    leave_uncompiled,
)
from mezzo._torch.shared_setting import SharedSetting
from mezzo.engine import weight_cache
from mezzo.engine.rules import Rules
from mezzo.kernels.operands import HALF

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


@leave_uncompiled
def active_rules() -> Rules | None:
    for index in range(torch._C._len_torch_function_stack()):
        mode = torch._C._get_function_stack_at(index)
        if isinstance(mode, Rules):
            return mode
    return None


@leave_uncompiled
def rules_in_force() -> Rules | None:
    """The active rules, or else those that the mode of `mezzo run` applies by itself."""
    if (rules := active_rules()) is not None:
        return rules
    for index in range(torch._C._len_torch_function_stack()):
        if isinstance(held := getattr(torch._C._get_function_stack_at(index), "rules", None), Rules):
            return held
    return None


def _replace_rules(rules: Rules | None) -> Rules | None:
    """Swap `rules` for the active ones, which are returned. Were they stacked, both would cast each op."""
    previous, above = active_rules(), []
    while previous is not None and not isinstance(mode := torch._C._pop_torch_function_stack(), Rules):
        above.append(mode)
    if rules is not None:
        torch._C._push_on_torch_function_stack(rules)
    for mode in reversed(above):
        torch._C._push_on_torch_function_stack(mode)
    return previous


@contextmanager
def _applied(rules: Rules, lowering: bool) -> Iterator[None]:
    dtype = rules.compute if lowering else None
    with torch.autocast(rules.device_type, dtype, enabled=lowering, cache_enabled=False):
        previous = balanced(_replace_rules, rules)
        try:
            if torch.compiler.is_compiling():
                _warn_unless_switches_are_set(rules.device_type, rules.tf32 and rules.native)
                yield
            else:
                with (
                    _switches(rules),
                    _recomputation.held(None),
                    weight_cache.lifetime(),
                    backward_without_autocast(),
                ):
                    yield
        finally:
            balanced(_replace_rules, previous)


class Region:
    """A reusable context manager and decorator that applies `rules`. `torch.compile` traces through it."""

    @leave_uncompiled
    def __init__(self, rules: Rules, lowering: bool = True) -> None:
        self._rules = rules
        self._lowering = lowering and rules.compute in HALF
        self._entries: list[AbstractContextManager[None]] = []

    @leave_uncompiled
    def __enter__(self) -> None:
        entry = _applied(self._rules, self._lowering)
        entry.__enter__()
        self._entries.append(entry)

    @leave_uncompiled
    def __exit__(self, *exception: object) -> None:
        self._entries.pop().__exit__(None, None, None)

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        rules, lowering = self._rules, self._lowering

        @functools.wraps(function)
        @compile_only_callees
        def in_region(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with Region(rules, lowering):
                return function(*args, **kwargs)

        return in_region


@contextmanager
def outside_regions(*device_types: str) -> Iterator[None]:
    """Suspend the active rules, and autocast on these devices, so that ops keep the dtypes they are given."""
    with ExitStack() as stack:
        stack.callback(_replace_rules, _replace_rules(None))
        for device_type in filter(torch.amp.is_autocast_available, device_types):
            stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


@contextmanager
def updating(rules: Rules) -> Iterator[None]:
    """Step outside any region for backward and the optimiser."""
    try:
        with outside_regions(rules.device_type), _switches(rules):
            yield
    finally:
        weight_cache.clear()


def _switches(rules: Rules) -> AbstractContextManager[None]:
    return tf32_switches.setting.held((rules.device_type, rules.tf32 and rules.native))


@constant_when_compiled
def _warn_unless_switches_are_set(device_type: str, tf32: bool) -> None:
    if not tf32_switches.already_set(device_type, tf32):
        warnings.warn(
            f"A compiled graph cannot turn TF32 {'on' if tf32 else 'off'}, so its fp32 products follow "
            "PyTorch's global switches. Call the compiled code inside `with rt.autocast():`.",
            stacklevel=2,
        )


def _in_current_region(function: Callable[..., Any]) -> Callable[..., Any]:
    rules = active_rules()
    return function if rules is None else Region(rules, rules.lowering())(function)


def _carry_rules_into_recomputation(_: None) -> Callable[[], None]:
    """Activation checkpointing restores autocast but no function mode, and offers no hook for one.

    So while a region is open, its two entry points hand it a function that enters the region again.
    """
    module: Any = torch.utils.checkpoint
    start, forward = module._checkpoint_without_reentrant_generator, module.CheckpointFunction.forward

    def start_in_region(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return start(_in_current_region(function), *args, **kwargs)

    def forward_in_region(ctx: Any, function: Callable[..., Any], /, *args: Any) -> Any:
        return forward(ctx, _in_current_region(function), *args)

    def install(start: Callable[..., Any], forward: Callable[..., Any]) -> None:
        module._checkpoint_without_reentrant_generator = start
        module.CheckpointFunction.forward = staticmethod(forward)

    install(start_in_region, forward_in_region)
    return lambda: install(start, forward)


_recomputation = SharedSetting(_carry_rules_into_recomputation)
