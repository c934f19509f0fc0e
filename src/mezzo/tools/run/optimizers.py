"""A script's optimisers, which the engine adopts as they are made."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from mezzo.engine import step
from mezzo.engine.optim import fusing, lean
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.kernels.operands import HALF
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.models import Models
from mezzo.tools.script.patches import Patch, around


class Optimizers:
    def __init__(self, mode: ScriptMode, models: Models) -> None:
        self._mode = mode
        self._run = mode.run
        self._models = models

    def patches(self) -> list[Patch]:
        methods = {"__init__": self._make, "__setstate__": self._restore, "add_param_group": self._add_group}
        return [around(Optimizer, name, method) for name, method in methods.items()]  # type: ignore[arg-type]

    def hooked(self) -> AbstractContextManager[Any]:
        return register_optimizer_step_pre_hook(self._before_step)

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
        engine = self._run.engine
        if engine is not None and self._run.overriding is not None:
            with self._mode.present(False):
                lean.check(optimizer, engine.policy)
                # Now, and not at the first step, since a checkpoint may be loaded into it before then.
                self._models.train(parameters_of(optimizer))
                step.adopt(optimizer, engine)

    def _drop_capturable(self, optimizer: Optimizer) -> None:
        if self._run.redirects and any(group.get("capturable") for group in optimizer.param_groups):
            self._run.changes.note("capturable=True was dropped")
            for group in (optimizer.defaults, *optimizer.param_groups):
                group["capturable"] = False

    def _add_group(self, original: Callable[..., None], optimizer: Optimizer, /, param_group: dict[str, Any]) -> None:
        original(optimizer, param_group)
        if lean.of(optimizer) is not None and self._run.overriding is not None:
            self._models.train(optimizer.param_groups[-1]["params"])

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._run.steps += 1
        self._drop_capturable(optimizer)  # A checkpoint from a GPU brings it back.
        record = step.record_in(optimizer)
        # Only in 16 bits. In fp32 the losses must be those of the script, and a fused step rounds differently.
        is_unfused = self._run.lowers and record is not None and record.lean is None and not record.fused_groups
        if record and is_unfused and not any(weight.dtype in HALF for weight in parameters_of(optimizer)):
            record.fused_groups = fusing.choose(optimizer)
