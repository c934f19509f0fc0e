"""How a model carries its rules: each entry point is shadowed, on the instance, by one that applies them.

The class is untouched, so `type(model)`, `state_dict`, `deepcopy` and pickling all behave as before.
"""

import enum
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any

import torch
from torch import nn

from mezzo.casting.compiling import call_as_frame, compile_only_callees, leave_uncompiled
from mezzo.casting.outputs import widen_outputs
from mezzo.casting.region import Region, active_rules
from mezzo.casting.rules import Rules
from mezzo.kernels.operands import widen


class Role(enum.Enum):
    MODEL = enum.auto()
    """The model's `forward`, which always returns fp32."""
    METHOD = enum.auto()
    """Another of its methods, which returns fp32 unless the model itself called it."""
    LAYER = enum.auto()
    """A submodule's `forward`, which returns fp32 only to code outside every region."""


class Carried:
    """Stands in for one method of one module."""

    def __init__(self, module: nn.Module, name: str, rules: Rules, role: Role, kept: bool) -> None:
        shadowed = vars(module).get(name)
        self.module, self.name, self.rules, self.role, self.kept = module, name, rules, role, kept
        self.function = getattr(type(module), name)
        self.built_in = self.function.__module__.startswith("torch.")
        # Another library may have put its own function on the instance.
        self.override: Callable[..., Any] | None = (
            shadowed.override if isinstance(shadowed, Carried) else shadowed
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None}  # A decorated function may not pickle.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, function=getattr(type(state["module"]), state["name"]))

    @property
    @leave_uncompiled
    def __wrapped__(self) -> Callable[..., Any]:
        if self.override is not None:
            return self.override
        method: Callable[..., Any] = getattr(type(self.module), self.name).__get__(self.module)
        return method

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__self__", "__func__", "__code__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    @compile_only_callees
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        outer = active_rules()
        if outer is self.rules:
            result = self._run(args, kwargs)
            return widen_outputs(result) if self.role is Role.MODEL else result
        with Region(self.rules):
            if self.kept:
                args, kwargs = _widen_inputs(args, kwargs)
            result = call_as_frame(self._run, args, kwargs) if self.built_in else self._run(args, kwargs)
        if isinstance(result, Generator):
            return _resume_in_region(result, self.rules)
        if self.role is Role.LAYER and (outer is not None or _recomputing_by_hand()):
            return result
        return widen_outputs(result)

    @compile_only_callees
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.override is not None:
            return self.override(*args, **kwargs)
        # The compiler cannot read attributes of a class that is marked `allow_in_graph`, as diffusers' are.
        function = self.function if torch.compiler.is_compiling() else getattr(type(self.module), self.name)
        return function(self.module, *args, **kwargs)


@leave_uncompiled
def _widen_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Lists are left alone, since a layer may append to one that its caller holds."""
    return (
        tuple(widen(arg) if isinstance(arg, torch.Tensor) else arg for arg in args),
        {name: widen(arg) if isinstance(arg, torch.Tensor) else arg for name, arg in kwargs.items()},
    )


@leave_uncompiled
def _recomputing_by_hand() -> bool:
    """Whether a hand-written checkpoint is repeating, in backward, a call that was made inside the model."""
    return (
        not torch.compiler.is_compiling()
        and torch._C._current_graph_task_id() != -1
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


def _resume_in_region(generator: Generator[Any, Any, Any], rules: Rules) -> Generator[Any, Any, Any]:
    """Apply the rules while a streaming method runs, and not while its caller does."""
    sent = None
    try:
        while True:
            try:
                with Region(rules):
                    item = generator.send(sent)
            except StopIteration as stop:
                return widen_outputs(stop.value)
            sent = yield widen_outputs(item)
    finally:
        generator.close()


def own_modules(model: nn.Module) -> Iterator[nn.Module]:
    """The model and its submodules, less any that another runtime prepared as a model of its own."""
    seen, waiting = set(), [model]
    while waiting:
        module = waiting.pop()
        if module not in seen:
            seen.add(module)
            yield module
            waiting.extend(child for child in module.children() if not is_prepared(child))


def is_prepared(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return isinstance(forward, Carried) and forward.role is Role.MODEL


def carry(model: nn.Module, rules: Rules, kept_rules: Rules, kept: frozenset[nn.Module]) -> None:
    """Make `model` run under `rules`, and the modules in `kept` under `kept_rules`."""
    for module in list(own_modules(model)):
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
            continue
        roles = {"forward": Role.MODEL if module is model else Role.LAYER}
        if module is model:
            roles |= dict.fromkeys(_public_methods(type(model)), Role.METHOD)
        for name, role in roles.items():
            is_kept = module in kept
            vars(module)[name] = Carried(module, name, kept_rules if is_kept else rules, role, is_kept)


def _public_methods(cls: type) -> list[str]:
    names = (name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))]
