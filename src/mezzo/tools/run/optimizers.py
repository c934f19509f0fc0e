"""A script's optimisers: lean or fused as the policy has them, skipped after an overflow, and never lowered."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from mezzo.engine import weight_cache
from mezzo.engine.optim import fusing, lean, weights
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.kernels.operands import HALF
from mezzo.tools.run.backward import Backward
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.models import Models
from mezzo.tools.script.patches import Patch, around

_SEEN = "_mezzo_seen"


class Optimizers:
    def __init__(self, mode: ScriptMode, models: Models, backward: Backward) -> None:
        self._mode, self._run, self._models, self._backward = mode, mode.run, models, backward
        self._hidden: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def patches(self) -> list[Patch]:
        methods = {"__init__": self._make, "__setstate__": self._restore, "add_param_group": self._add_group}
        return [around(Optimizer, name, method) for name, method in methods.items()]  # type: ignore[arg-type]

    @contextmanager
    def hooked(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(self._before_step), register_optimizer_step_post_hook(self._after_step):
            yield

    def _make(self, original: Callable[..., None], optimizer: Optimizer, /, params: Any, defaults: Any) -> None:
        original(optimizer, params, defaults)
        self._adopt(optimizer)

    def _restore(self, original: Callable[..., None], optimizer: Optimizer, /, state: dict[str, Any]) -> None:
        is_unpickled = "param_groups" not in vars(optimizer)  # `load_state_dict` comes here too.
        original(optimizer, state)
        if is_unpickled:
            self._adopt(optimizer)

    def _adopt(self, optimizer: Optimizer) -> None:
        self._drop_capturable(optimizer)
        policy = self._run.overriding
        if policy is not None:
            with self._mode.present(False):
                lean.check(optimizer, policy)
                # Now, and not at the first step, since a checkpoint may be loaded into it before then.
                self._models.train(parameters_of(optimizer))
                lean.adopt(optimizer, policy)

    def _drop_capturable(self, optimizer: Optimizer) -> None:
        if self._run.redirects and any(group.get("capturable") for group in optimizer.param_groups):
            self._run.changes.note("capturable=True was dropped")
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["capturable"] = False

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, /, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        if lean.of(optimizer) is not None and self._run.overriding is not None:
            self._models.train(optimizer.param_groups[-1]["params"])

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._run.position.open_steps += 1
        self._drop_capturable(optimizer)  # A checkpoint from a GPU brings it back.
        if self._run.lowers and not vars(optimizer).get(_SEEN):
            vars(optimizer)[_SEEN] = True
            self._fuse(optimizer)
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": functools.partial(self._evaluate, optimizer, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], functools.partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        self._skip_if_spoiled(optimizer)
        return args, kwargs

    def _fuse(self, optimizer: Optimizer) -> None:
        """Only in 16 bits. In fp32 the losses must be those of the script, and a fused step rounds differently."""
        if lean.of(optimizer) is None and not any(weight.dtype in HALF for weight in parameters_of(optimizer)):
            fusing.fuse(optimizer)

    def _evaluate(self, optimizer: Optimizer, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        position = self._run.position
        outer, position.open_steps = position.open_steps, 0
        try:
            loss = closure(*args, **kwargs)
        finally:
            position.open_steps = outer
        self._skip_if_spoiled(optimizer)
        return loss

    def _skip_if_spoiled(self, optimizer: Optimizer) -> None:
        """An optimiser leaves alone a weight that has no gradient, and its state too."""
        parameters = parameters_of(optimizer)
        if self._backward.must_skip(parameters):
            self._hidden[id(optimizer)] = [(weight, weight.grad) for weight in parameters if weight.grad is not None]
            for weight in parameters:
                weight.grad = None

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._run.position.open_steps = max(0, self._run.position.open_steps - 1)
        weight_cache.clear()
        for weight, grad in self._hidden.pop(id(optimizer), ()):
            if weight.grad is None:
                weights.set_grad(weight, grad)
