"""The user's gradient hooks, when backward runs more than once through one graph.

A hook that only looks is called in the first pass alone. One that changes a gradient must change it in every pass,
or they would differ. A write through `.data` leaves no trace, so the two are told apart by the values.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import autograd, hooks
from mezzo._torch.autograd import Node
from mezzo._torch.compiler import leave_uncompiled
from mezzo.engine import scaled_pass

Hook = Callable[..., Any]
Gradients = Sequence[Tensor | None]

running: list["GradientHooks"] = []


class GradientHooks:
    """Those that the passes through one graph meet. `owns` says whether a node is of that graph."""

    def __init__(self, owns: Callable[[Node], bool]) -> None:
        self.owns = owns
        self.inner_passes = 0
        """A hook that starts one makes gradients, though it changes none."""
        self.changes: list[tuple[object, Tensor | float]] = []
        """For each call since `learn`: the hook's code, and a number that is not zero if it changed a gradient."""
        self._only_looks: dict[object, bool] = {}

    def call(self, hook: Hook, args: Sequence[Any], held: Callable[[Any], Gradients]) -> Any:
        """`held(result)` gives the gradients that go on from the hook, and `held(None)` those that it has."""
        code = _code_of(hook)
        if code in self._only_looks:
            return None if self._only_looks[code] else hook(*args)
        before = [grad if grad is None else grad.detach().clone() for grad in held(None)]
        inner_passes = self.inner_passes
        result = hook(*args)
        self.changes += [(code, _differ(*pair)) for pair in zip(before, held(result), strict=False)]
        self.changes.append((code, self.inner_passes - inner_passes))
        return result

    def learn(self, numbers: Sequence[float]) -> None:
        """Take the numbers of `changes`, once the host has them."""
        for (code, _), number in zip(self.changes, numbers, strict=True):
            self._only_looks[code] = self._only_looks.get(code, True) and number == 0
        self.changes = []

    def on_tensor(self, hook: Hook) -> Hook:
        return lambda grad: self.call(hook, [grad], lambda result: [grad if result is None else result])

    def after_accumulation(self, hook: Hook) -> Hook:
        return lambda leaf: self.call(hook, [leaf], lambda _: [leaf.grad])


def _code_of(hook: Any) -> object:
    """A checkpoint's recomputation registers a new function of the same code."""
    hook = hook.func if isinstance(hook, functools.partial) else hook
    return getattr(hook, "__code__", type(hook))


def _differ(before: Tensor | None, after: Tensor | None) -> Tensor | float:
    if before is None or after is None:
        return float(before is not after)
    if before.is_sparse or after.is_sparse or (before.shape, before.device) != (after.shape, after.device):
        return 1.0
    return torch.ne(before, after).any()


def _current() -> GradientHooks | None:
    node = autograd.current_node() if running else None
    return next((each for each in list(running) if node is not None and each.owns(node)), None)


def _on_activation(hook: Hook) -> Hook:
    @leave_uncompiled
    @functools.wraps(hook, updated=())
    def once(grad: Tensor) -> Any:
        current = _current()
        return hook(grad) if current is None else current.on_tensor(hook)(grad)

    return once


def _on_module(hook: Hook) -> Hook:
    def once(module: nn.Module, first: Gradients, *others: Gradients) -> Any:
        current = _current()
        if current is None:
            return hook(module, first, *others)
        return current.call(hook, [module, first, *others], lambda result: first if result is None else result)

    return once


@functools.cache
def install() -> None:
    scaled_pass.install()  # First, so that the wrappers here are the ones next to the user's code.
    hooks.wrap_tensor_hooks(_on_activation)
    hooks.wrap_module_hooks(_on_module)
