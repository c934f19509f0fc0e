"""Entering and leaving a stretch of code that runs under some rules: eagerly, in a graph, and again in backward."""

import dataclasses
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from mezzo._torch import compiler, dispatcher, hooks, modes, tagging, tf32_switches
from mezzo._torch.compiler import compile_only_callees, constant_when_compiled, leave_uncompiled
from mezzo.engine import activations, weight_cache
from mezzo.engine.records import RECORD
from mezzo.engine.rules import Rules, RulesKey, Scope, current

if TYPE_CHECKING:
    from mezzo.engine.core import Engine

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


class Region:
    """A reusable context manager and decorator that applies a scope's rules. `torch.compile` traces through it."""

    @leave_uncompiled
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._entries: list[AbstractContextManager[None]] = []

    @leave_uncompiled
    def __enter__(self) -> None:
        entry = _in_graph(self._scope) if is_dynamo_compiling() else _entered(self._scope)
        entry.__enter__()
        self._entries.append(entry)

    @leave_uncompiled
    def __exit__(self, *exception: object) -> None:
        self._entries.pop().__exit__(None, None, None)

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        scope = self._scope

        @functools.wraps(function)
        @compile_only_callees
        def in_region(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            with Region(scope):
                return function(*args, **kwargs)

        return in_region


@contextmanager
def applied(scope: Scope, lowering: bool = True) -> Iterator[None]:
    """The rules alone, for a stretch as long as a whole script: no weight is cached, and TF32 is left as it is."""
    rules = scope.rules
    lowering = lowering and rules.lowers
    with nullcontext() if rules.compute is None else _autocast(rules, lowering), compiler.without_graph_cache():
        undo = _switch_to(scope, lowering)
        try:
            yield
        finally:
            undo()


@contextmanager
def _entered(scope: Scope, lowering: bool = True) -> Iterator[None]:
    with applied(scope, lowering), around_model(scope.engine, scope.rules):
        yield


@contextmanager
def around_model(engine: "Engine | None", rules: Rules | None = None) -> Iterator[None]:
    """What a region holds beside the rules."""
    with weight_cache.lifetime(rules is not None and rules.in_model), ExitStack() as stack:
        if engine is not None:
            stack.enter_context(holding_tf32(rules or engine.scope.rules))
            if engine.kept_matrices is not None and compiler.is_in_use():
                stack.enter_context(modes.function_mode(engine.kept_matrices))
        yield


def _autocast(rules: Rules, lowering: bool) -> AbstractContextManager[Any]:
    return torch.autocast(rules.device_type, rules.compute if lowering else None, lowering, cache_enabled=False)


def _switch_to(scope: Scope, lowering: bool) -> Callable[[], None]:
    rules = scope.rules
    switches = dispatcher.switch_on(rules.number, rules.compute if lowering else None)
    undo = functools.partial(_restore, current.scope, switches, tagging.is_ignoring())
    current.scope = scope
    if rules.packs:
        activations.begin()
    # A layer reads lean weights as they are stored, and pays nothing for their tags.
    tagging.set_ignoring(tagging.is_suspended() or (rules.in_model and not scope.is_method))
    return undo


def _restore(scope: Scope | None, switches: dispatcher.Switches, is_ignoring_tags: bool) -> None:
    current.scope = scope
    if scope is not None and scope.rules.packs:
        activations.begin()
    tagging.set_ignoring(is_ignoring_tags)
    dispatcher.restore(switches)


@contextmanager
def running_layers(scope: Scope) -> Iterator[None]:
    """From one of a model's other methods into a `forward`, with the rules left as they stand."""
    outer = current.scope
    current.scope = scope
    try:
        with tagging.ignoring():
            yield
    finally:
        current.scope = outer


def abandon() -> None:
    """Take this thread out of a stretch that `applied` began, for the rest of it."""
    if current.scope is not None:
        torch.set_autocast_enabled(current.scope.rules.device_type, False)
        dispatcher.switch_off()
        current.scope = None


@contextmanager
def outside_regions() -> Iterator[None]:
    """Suspend the rules, and all autocast, so that ops keep the dtypes they are given."""
    outer = current.scope
    current.scope = None
    try:
        with dispatcher.without_autocast():
            yield
    finally:
        current.scope = outer


@contextmanager
def as_written(engine: "Engine") -> Iterator[None]:
    """For arithmetic that is no model's, such as an optimiser's. Its own 16-bit matmuls still take the fast routes."""
    with outside_regions(), holding_tf32(engine.scope.rules):
        undo = _switch_to(engine.as_written, lowering=False)
        try:
            yield
        finally:
            undo()


def holding_tf32(rules: Rules) -> AbstractContextManager[None]:
    return tf32_switches.setting.held((rules.device_type, rules.tf32 and rules.native))


@constant_when_compiled
def active_key() -> RulesKey | None:
    """The rules in force, as a value that the compiler may keep: it guards on the switches that go with them."""
    return None if current.scope is None else current.scope.rules.key


# In a graph


class _GraphEntries(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], None]] = []


_graph_entries = _GraphEntries()


@contextmanager
def _in_graph(scope: Scope) -> Iterator[None]:
    """The graph gets a node at each end. AOTAutograd runs them as it traces, so the rules' casts are compiled in."""
    rules = scope.rules
    _ready_graph(rules.device_type, rules.tf32 and rules.native)
    with _autocast(rules, rules.lowers), tracing_kept_matrices(scope):
        _enter_in_graph(*rules.key)
        try:
            yield
        finally:
            _leave_in_graph()


def tracing_kept_matrices(scope: Scope) -> AbstractContextManager[None]:
    """Every layer asks for this in a graph, since Dynamo takes function modes off as it enters a checkpoint."""
    mode = None if scope.engine is None else scope.engine.kept_matrices
    return nullcontext() if mode is None else compiler.traced_function_mode(mode)


def _enter_in_graph(device: str, compute: torch.dtype | None, *switches: bool) -> None:
    rules = Rules(device, compute, *switches)
    _graph_entries.undos.append(_switch_to(Scope(rules), rules.lowers))


def _leave_in_graph() -> None:
    if _graph_entries.undos:
        _graph_entries.undos.pop()()


@constant_when_compiled
def _ready_graph(device_type: str, tf32: bool) -> None:
    depth = len(_graph_entries.undos)

    def unwind() -> None:
        while len(_graph_entries.undos) > depth:
            _leave_in_graph()

    compiler.keep_in_graph(_enter_in_graph, _leave_in_graph, undo=unwind)
    if not tf32_switches.already_set(device_type, tf32):
        warnings.warn(
            f"A compiled graph cannot turn TF32 {'on' if tf32 else 'off'}, so its fp32 matmuls follow "
            "PyTorch's global switches. Call the compiled code inside `with rt.autocast():`.",
            stacklevel=2,
        )


# Again in backward


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Where a part of forward ran. Calling it gives a context manager that goes back there."""

    scope: Scope | None
    lowering: bool
    heeds_tags: bool

    @leave_uncompiled
    def __call__(self) -> AbstractContextManager[Any]:
        stack = ExitStack()
        if self.heeds_tags:
            stack.enter_context(tagging.heeding())
        if self.scope is not None:
            stack.enter_context(_entered(self.scope, self.lowering))
        elif current.scope is not None:
            stack.enter_context(outside_regions())
        return stack


@leave_uncompiled
def snapshot() -> Snapshot:
    scope = current.scope if dispatcher.is_on() else None
    return Snapshot(scope, scope is not None and scope.rules.is_lowering(), not tagging.is_ignoring())


def _snapshot_for_function(ctx: Any) -> Snapshot | None:
    """A custom function's backward runs as its forward did, as under `custom_bwd`, for it may be a checkpoint's."""
    if current.scope is None:
        return snapshot() if tagging.is_registered() and not tagging.is_ignoring() else None
    vars(ctx)[RECORD] = current.scope.engine  # Its graph may hide every weight.
    return snapshot() if dispatcher.is_on() else None


def _follow_cuda_autocast(is_on: bool) -> Callable[[], None] | None:
    """Code names "cuda" to guard its arithmetic, which needs that guard on any device."""
    rules = None if current.scope is None else current.scope.rules
    if rules is None or not rules.lowers or rules.device_type == "cuda":
        return None
    device = rules.device_type
    undo = functools.partial(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
    for name in (device, "cuda"):
        torch.set_autocast_enabled(name, is_on and dispatcher.is_on())
    return undo


def install() -> None:
    hooks.around_cuda_autocast(_follow_cuda_autocast)
    hooks.around_recomputation(_snapshot_for_function, snapshot)
    hooks.on_data(weight_cache.expect_write)
