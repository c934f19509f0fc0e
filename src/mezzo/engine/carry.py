"""How a model carries its rules: each entry point is shadowed, on the instance, by one that applies them.

The class is untouched, so `type(model)`, `state_dict`, `deepcopy` and pickling all behave as before.
"""

import functools
import inspect
from collections.abc import Callable, Generator, Iterator
from types import MethodType
from typing import Any

import torch
from torch import nn

from mezzo._torch.compiler import call_as_frame, compile_only_callees, leave_uncompiled
from mezzo.engine.keep import Kept, mark_matrices
from mezzo.engine.outputs import widen_outputs
from mezzo.engine.region import Region, active_rules
from mezzo.engine.rules import Rules
from mezzo.kernels.operands import widen

_CARRIER = "_mezzo_carrier"


class Carrier:
    """One module's rules. Its attributes `forward`, `generate` and so on stand in for the module's methods."""

    _rules: Rules
    _kept: bool
    _is_model: bool
    _kept_matrices: list[nn.Parameter]

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        # For each shadowed method, the function that another library had put on the instance, if any.
        self._overrides: dict[str, Callable[..., Any] | None] = {}

    def _shadow(self, name: str) -> None:
        if name not in self._overrides:
            self._overrides[name] = vars(self._module).get(name)
            vars(self._module)[name] = getattr(self, name)

    def __getattr__(self, name: str) -> MethodType:
        # A bound method, since `torch.compile` would compile each module anew for any other kind of callable.
        if name not in vars(self).get("_overrides", ()):
            raise AttributeError(name)
        return MethodType(_stand_in(getattr(type(self._module), name), name), self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        mark_matrices(self._kept_matrices, True)  # Copying a parameter drops its attributes.

    @compile_only_callees
    def _call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, built_in: bool) -> Any:
        """The model's `forward` returns fp32. So do its other methods, unless the model itself called them,
        and its layers, if they were called from outside every region."""
        if (override := self._overrides[name]) is not None:
            function = override
        else:
            # The class may have changed since. The compiler cannot look, if it is marked `allow_in_graph`.
            function = function if torch.compiler.is_compiling() else getattr(type(self._module), name)
            args = (self._module, *args)
        outer = active_rules()
        if outer is self._rules:
            result = function(*args, **kwargs)
            return widen_outputs(result) if self._is_model and name == "forward" else result
        with Region(self._rules):
            if self._kept:
                args, kwargs = widen_inputs(args, kwargs)
            result = call_as_frame(function, *args, **kwargs) if built_in else function(*args, **kwargs)
        if isinstance(result, Generator):
            return _resume_in_region(result, self._rules)
        if not self._is_model and (outer is not None or _recomputing_by_hand()):
            return result
        return widen_outputs(result)


@functools.lru_cache(maxsize=4096)
def _stand_in(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    built_in = (function.__module__ or "").startswith("torch.")

    @functools.wraps(function, updated=())
    @compile_only_callees
    def stand_in(carrier: Carrier, /, *args: Any, **kwargs: Any) -> Any:
        return carrier._call(name, function, args, kwargs, built_in)

    stand_in.__name__ = name  # Pickle finds a bound method by this.
    return stand_in


@leave_uncompiled
def widen_inputs(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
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
    return _CARRIER in vars(module) and vars(module)[_CARRIER]._is_model


def disown_parts(model: nn.Module) -> None:
    """Let the next `prepare` of `model` reach the parts that were prepared as models of their own."""
    for module in filter(is_prepared, model.modules()):
        vars(module)[_CARRIER]._is_model = False


def kept_parameters(model: nn.Module) -> set[torch.Tensor]:
    """The parameters of a prepared model that fp32 products read."""
    carriers = (vars(module)[_CARRIER] for module in model.modules() if _CARRIER in vars(module))
    return {p for c in carriers for p in (c._module.parameters(recurse=False) if c._kept else c._kept_matrices)}


def instance_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The function that runs in place of the class's `forward`, beneath any rules that the module carries."""
    return _instance_methods(module).get("forward")


def set_instance_forward(module: nn.Module, function: Callable[..., Any] | None) -> None:
    """Replace that function. None restores the class's."""
    if function is None and _CARRIER not in vars(module):
        del vars(module)["forward"]
    else:
        _instance_methods(module)["forward"] = function


def _instance_methods(module: nn.Module) -> dict[str, Callable[..., Any] | None]:
    return vars(module)[_CARRIER]._overrides if _CARRIER in vars(module) else vars(module)


def carry(model: nn.Module, rules: Rules, kept_rules: Rules, kept: Kept) -> None:
    """Make `model` run under `rules`, and its kept modules under `kept_rules`."""
    for module in list(own_modules(model)):
        if isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules:
            continue
        carrier = vars(module).setdefault(_CARRIER, Carrier(module))
        carrier._kept, carrier._is_model = module in kept.modules, module is model
        carrier._rules = kept_rules if carrier._kept else rules
        parameters = list(module.parameters(recurse=False))
        carrier._kept_matrices = [parameter for parameter in parameters if parameter in kept.matrices]
        mark_matrices(parameters, False)
        mark_matrices(carrier._kept_matrices, True)
        for name in ("forward", *(_public_methods(type(model)) if module is model else ())):
            carrier._shadow(name)


def _public_methods(cls: type) -> list[str]:
    names = (name for name in dir(cls) if not name.startswith("_") and not hasattr(nn.Module, name))
    return [name for name in names if inspect.isfunction(inspect.getattr_static(cls, name))]
