"""Using an optimiser's own code on other terms: on some of its parameters, or without casting its state."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, Optimizer
from torch.utils.hooks import RemovableHandle

from mezzo.kernels.operands import Args, Kwargs

# Their step treats each parameter alone, but mixes its rows. By package and name, so that none is imported.
_WHOLE_TENSOR_OPTIMIZERS = {("torch", "Adafactor"), ("torch", "Muon"), ("transformers", "Adafactor")}


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def by_index(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[int, Tensor]:
    """The parameter behind each index of a state dict. If the groups differ, PyTorch will say so."""
    indices = (index for group in state_dict["param_groups"] for index in group["params"])
    return dict(zip(indices, parameters_of(optimizer), strict=False))


def steps_each_parameter_alone(optimizer: Optimizer) -> bool:
    """Only a step that has been read can be trusted to. Any other may share a count or a statistic, if only rarely."""
    owner = next(kind for kind in type(optimizer).__mro__ if _defines_step(kind))
    return _steps_whole_tensors(owner) or (owner.__module__.startswith("torch.optim.") and owner is not LBFGS)


def mixes_rows(optimizer: Optimizer) -> bool:
    """Whether its step is known to need all of a parameter at once."""
    return isinstance(optimizer, LBFGS) or any(map(_steps_whole_tensors, type(optimizer).__mro__))


def _steps_whole_tensors(kind: type) -> bool:
    return (kind.__module__.partition(".")[0], kind.__name__) in _WHOLE_TENSOR_OPTIMIZERS


def is_adam_or_sgd(optimizer: Optimizer) -> bool:
    """AdamW counts, and a subclass with a step of its own does not."""
    return inspect.unwrap(type(optimizer).step) in (inspect.unwrap(Adam.step), inspect.unwrap(SGD.step))


def _defines_step(kind: type) -> bool:
    # Making an optimiser copies the inherited step into its class, wrapped to run the hooks.
    return "step" in vars(kind) and vars(kind)["step"].__module__ == kind.__module__


def with_closure_in(evaluate: Callable[..., Any], args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A step's arguments, with each call of any closure sent to `evaluate(closure, ...)`."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": functools.partial(evaluate, kwargs["closure"])}
    if args and callable(args[0]):
        return (functools.partial(evaluate, args[0]), *args[1:]), kwargs
    return args, kwargs


@contextmanager
def only(optimizer: Optimizer, chosen: dict[str, Any], parameters: list[Tensor]) -> Iterator[None]:
    """Hide from the optimiser all but `parameters`, which are of the group `chosen`."""
    groups = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, _ in groups:
            group["params"] = parameters if group is chosen else []
        yield
    finally:
        for group, members in groups:
            group["params"] = members


class _Uncast:
    """Carries the state past the part of `load_state_dict` that casts it to each parameter's dtype."""

    def __init__(self) -> None:
        self._held: dict[Any, Any] = {}

    def take_out(self, optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
        owners = by_index(optimizer, state_dict)
        self._held = {
            owners.get(key, key): dict(state) if key in owners else state for key, state in state_dict["state"].items()
        }
        return state_dict | {"state": {}}

    def put_back(self, optimizer: Optimizer) -> None:
        optimizer.state.update(self._held)
        self._held = {}


def load_without_casting(optimizer: Optimizer) -> tuple[RemovableHandle, RemovableHandle]:
    """Hooks do it, so that a subclass's loading code and the user's own hooks still see the real state."""
    uncast = _Uncast()
    return (
        optimizer.register_load_state_dict_pre_hook(uncast.take_out),
        optimizer.register_load_state_dict_post_hook(uncast.put_back, prepend=True),
    )
