"""The `Runtime`: one policy on one device, and the entry to everything else."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo import checkpoint, hardware, plan
from mezzo.casting.offloading import visiting
from mezzo.casting.pipelines import PipelineModels, is_pipeline
from mezzo.casting.preparing import PreparedModels, prepare_model, prepare_pipeline
from mezzo.casting.region import Region
from mezzo.casting.rules import Rules
from mezzo.errors import UsageError
from mezzo.kernels.operands import widen
from mezzo.optim import lean, storage
from mezzo.optim.average import Average
from mezzo.policy import Policy
from mezzo.update import Updater
from mezzo.update.arguments import as_list, checked_weight
from mezzo.update.statistics import RunningStatistics

Model = TypeVar("Model", bound=nn.Module)
Runnable = TypeVar("Runnable", bound=Callable[..., Any])  # A module or a pipeline.
Stepper = TypeVar("Stepper", bound=Optimizer)


class Runtime:
    """Runs models in one precision on one device. `print(rt)` says what runs and why."""

    def __init__(
        self,
        precision: str | os.PathLike[str] | torch.dtype | Policy = "auto",
        device: str | torch.device = "auto",
        strategy: str = "auto",
    ) -> None:
        self._plan = plan.make(precision, device, strategy)
        self._rules = Rules(self.device, self.policy.compute, self.policy.tf32)
        self._models = PreparedModels()
        self._statistics = RunningStatistics(self._models)

    @property
    def policy(self) -> Policy:
        return self._plan.policy

    @property
    def device(self) -> torch.device:
        return self._plan.device

    @overload
    def prepare(self, model: Runnable, /, *, offload: bool = False) -> Runnable: ...
    @overload
    def prepare(self, model: Model, optimizer: Stepper, /) -> tuple[Model, Stepper]: ...
    @overload
    def prepare(self, /, *objects: Any, offload: bool = False) -> tuple[Any, ...]: ...
    def prepare(self, /, *objects: Any, offload: bool = False) -> Any:
        """Move models or pipelines to the device, make them carry the policy, and ready their optimisers.

        The same objects come back, changed in place, in the order given. Any of them may be a list.
        `offload` leaves models on the CPU, for `on_device` to bring in.
        """
        items = [item for entry in objects for item in as_list(entry)]
        strangers = [type(i).__name__ for i in items if not (isinstance(i, (nn.Module, Optimizer)) or is_pipeline(i))]
        if strangers or not items:
            raise UsageError(
                f"rt.prepare takes modules, pipelines and optimisers, but got {', '.join(strangers) or 'nothing'}. "
                "Give a scheduler to rt.updater, and use a data loader as it is."
            )
        optimizers = [item for item in items if isinstance(item, Optimizer)]
        if offload and optimizers:
            raise UsageError("offload=True is for models that are not being trained. Prepare those on their own.")
        for optimizer in optimizers:
            lean.check(optimizer, self.policy)
        for model in (item for item in items if isinstance(item, nn.Module)):
            prepare_model(model, self.policy, self.device, offload)
            self._models.add(model)
        for pipeline in filter(is_pipeline, items):
            for model in prepare_pipeline(pipeline, self.policy, self.device, offload):
                self._models.add(model)
        for optimizer in optimizers:
            storage.prepare_optimizer(optimizer, self.policy, self.device)
        return objects[0] if len(objects) == 1 else objects

    @contextmanager
    def on_device(self, model: Runnable) -> Iterator[Runnable]:
        """Bring a model or pipeline to the device for a `with` block, then send it back. No dtype or value changes."""
        module = PipelineModels(model) if is_pipeline(model) else model
        if not isinstance(module, nn.Module):
            raise UsageError(f"rt.on_device takes a module or a pipeline, not a {type(model).__name__}.")
        with visiting(module, self.device):
            yield model

    def autocast(self) -> Region:
        """A context manager and decorator that extends the policy to code around the model, such as the loss."""
        return Region(self._rules)

    def updater(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        accumulate: int = 1,
        clip_norm: float | None = None,
        scheduler: Any = None,
        before_step: Callable[[], object] | None = None,
        ema: Average | Sequence[Average] | None = None,
        release_gradients: bool = False,
    ) -> Updater:
        """Return `update`, which takes each micro-batch's loss and steps on every `accumulate`th call.

        `scheduler` and `ema`, or each of a list, move once per optimiser step. `before_step()` is called once per
        group, while `.grad` is unscaled and not yet clipped. `release_gradients` steps each parameter as its
        gradient arrives and frees it; a non-finite gradient then skips only the parameters that it reaches.
        """
        return Updater(
            as_list(optimizer),
            as_list(scheduler),
            as_list(ema),
            accumulate=accumulate,
            clip_norm=clip_norm,
            before_step=before_step,
            release_gradients=release_gradients,
            policy=self.policy,
            device=self.device,
            models=self._models,
            statistics=self._statistics,
        )

    def ema(
        self, model: nn.Module, decay: float, *, device: str | torch.device | None = None, warmup: bool = False
    ) -> Average:
        """A moving average of the trainable weights, in fp32, beside them or on `device`. Give it to `updater`.

        With `warmup`, the nth step's decay is at most n / (n + 9), so that a short run forgets its initial weights.
        """
        return Average(model, decay, None if device is None else hardware.find_device(device), warmup)

    def mean(self, value: float | Tensor, weight: float | Tensor = 1) -> Tensor:
        """The mean of `value` over all ranks, each counting for its `weight`, as a detached tensor."""
        checked_weight(weight, self.device)
        return widen(torch.as_tensor(value, device=self.device).detach() * 1.0)

    def save(self, path: str | os.PathLike[str], /, *, options: Mapping[str, Any] | None = None, **state: Any) -> None:
        """Write a checkpoint folder, atomically. Each keyword has a `state_dict`, or is a tensor or JSON value."""
        checkpoint.save(path, state, policy=self.policy, models=list(self._models), options=options)

    def load(
        self, path: str | os.PathLike[str], /, *, options: Mapping[str, Any] | None = None, **state: Any
    ) -> dict[str, Any]:
        """Restore the given objects in place, and return the checkpoint's plain values."""
        values = checkpoint.load(path, state, policy=self.policy, models=list(self._models), options=options)
        self._statistics.refresh()
        return values

    def full_state_dict(
        self, model: nn.Module, dtype: torch.dtype | None = None, trainable_only: bool = False
    ) -> dict[str, Tensor]:
        """Plain CPU tensors under the model's original keys, which load without mezzo."""
        return checkpoint.full_state_dict(model, dtype, trainable_only)

    def __reduce__(self) -> tuple[Any, ...]:
        return Runtime, (self.policy, self.device, "single")

    def __str__(self) -> str:
        return self._plan.describe()

    def __repr__(self) -> str:
        return f"Runtime(precision={self.policy!r}, device={str(self.device)!r})"
