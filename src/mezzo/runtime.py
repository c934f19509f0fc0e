"""The `Runtime`: one policy on one device, and the entry to everything else."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypedDict, TypeVar, Unpack, overload

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo import checkpoint, hardware, plan
from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import Blocks
from mezzo.distributed.optimizers import is_adopted
from mezzo.distributed.replicas import is_marked
from mezzo.engine.offloading import visiting
from mezzo.engine.preparing import PreparedModels
from mezzo.engine.region import Region
from mezzo.engine.rules import Rules
from mezzo.engine.statistics import RunningStatistics
from mezzo.errors import UsageError
from mezzo.integrations.diffusers import PipelineModels, is_pipeline
from mezzo.kernels.operands import widen
from mezzo.policy import Policy
from mezzo.shards import shard_of
from mezzo.training import Updater
from mezzo.training.arguments import as_list, checked_weight
from mezzo.training.average import Average
from mezzo.training.ranks import Ranks

Model = TypeVar("Model", bound=nn.Module)
Runnable = TypeVar("Runnable", bound=Callable[..., Any])  # A module or a pipeline.
Stepper = TypeVar("Stepper", bound=Optimizer)


class _Sharding(TypedDict, total=False):
    blocks: str | type[nn.Module] | Blocks | None
    weights: str | os.PathLike[str] | None


class Runtime:
    """Runs models in one precision, on this process's device. `print(rt)` says what runs and why."""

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

    @property
    def rank(self) -> int:
        return self._plan.world.rank

    @property
    def world_size(self) -> int:
        return self._plan.world.size

    @overload
    def prepare(self, model: Runnable, /, *, offload: bool = False, **sharding: Unpack[_Sharding]) -> Runnable: ...
    @overload
    def prepare(self, model: Model, optimizer: Stepper, /, **sharding: Unpack[_Sharding]) -> tuple[Model, Stepper]: ...
    @overload
    def prepare(self, /, *objects: Any, offload: bool = False, **sharding: Unpack[_Sharding]) -> tuple[Any, ...]: ...
    def prepare(
        self,
        /,
        *objects: Any,
        offload: bool = False,
        blocks: str | type[nn.Module] | Blocks | None = None,
        weights: str | os.PathLike[str] | None = None,
    ) -> Any:
        """Move models or pipelines to the device, make them carry the policy, and ready their optimisers.

        The same objects come back, changed in place, in the order given. Any of them may be a list.
        `offload` leaves models on the CPU, for `on_device` to bring in. `blocks` are the classes or name globs of the
        layers that FSDP gathers one at a time. `weights` is a safetensors file, or a folder of them, to fill the model.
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
        models = [item for item in items if isinstance(item, nn.Module)]
        if weights is not None and not (len(models) == 1 and isinstance(weights, (str, os.PathLike)) and weights):
            raise UsageError("weights= takes the path of one model's safetensors. Prepare each model on its own.")
        named = None if blocks is None else as_list(blocks)
        if not all(isinstance(block, (str, type)) for block in named or ()):
            raise UsageError(f"blocks= takes classes, or name globs such as 'layers.*', not {blocks!r:.80}.")
        for optimizer in optimizers:
            self._plan.check(optimizer)
        self._plan.place_models(models, offload, named, weights)
        for pipeline in filter(is_pipeline, items):
            models += self._plan.place_pipeline(pipeline, offload, named)
        for model in models:
            self._models.add(model)
        for optimizer in optimizers:
            self._plan.place_optimizer(optimizer, self._models)
        return objects[0] if len(objects) == 1 else objects

    @contextmanager
    def on_device(self, model: Runnable) -> Iterator[Runnable]:
        """Bring a model or pipeline to the device for a `with` block, then send it back. No dtype or value changes."""
        module = PipelineModels(model) if is_pipeline(model) else model
        if not isinstance(module, nn.Module):
            raise UsageError(f"rt.on_device takes a module or a pipeline, not a {type(model).__name__}.")
        # FSDP brings in a sharded model's blocks one at a time, by itself.
        with nullcontext() if any(map(shard_of, module.parameters())) else visiting(module, self.device):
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
        ranks = None
        if (strategy := self._plan.strategy) is not Strategy.SINGLE:
            ranks = Ranks(self._plan.world, strategy is Strategy.FSDP, self.policy.reduce, self._models)
            for stepper in as_list(optimizer):
                if isinstance(stepper, Optimizer) and not is_adopted(stepper):
                    self.prepare(stepper)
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
            ranks=ranks,
        )

    def ema(
        self, model: nn.Module, decay: float, *, device: str | torch.device | None = None, warmup: bool = False
    ) -> Average:
        """A moving average of the trainable weights, in fp32, beside them or on `device`. Give it to `updater`.

        With `warmup`, the nth step's decay is at most n / (n + 9), so that a short run forgets its initial weights.
        """
        unprepared = isinstance(model, nn.Module) and not all(map(is_marked, model.parameters()))
        if unprepared and self._plan.strategy is not Strategy.SINGLE:
            raise UsageError(
                "The ranks share this model's weights only once it is prepared. Call rt.ema after rt.prepare."
            )
        return Average(model, decay, None if device is None else hardware.find_device(device), warmup)

    def mean(self, value: float | Tensor, weight: float | Tensor = 1) -> Tensor:
        """The mean of `value` over all ranks, each counting for its `weight`, as a detached tensor."""
        weight = checked_weight(weight, self.device)
        own = widen(torch.as_tensor(value, device=self.device).detach() * 1.0)
        if self.world_size == 1:
            return own
        share = torch.as_tensor(weight, dtype=torch.float64, device=self.device).reshape(1)
        # A mean over no items is NaN, and must not spoil the others.
        sums = self._plan.world.sum(torch.cat([torch.where(share > 0, own.flatten() * share, 0), share]))
        return (sums[:-1] / sums[-1]).to(own.dtype).reshape(own.shape)

    def save(self, path: str | os.PathLike[str], /, *, options: Mapping[str, Any] | None = None, **state: Any) -> None:
        """Write a checkpoint folder, atomically. Each keyword has a `state_dict`, or is a tensor or JSON value."""
        checkpoint.save(
            path, state, policy=self.policy, models=list(self._models), options=options, world=self._plan.world
        )

    def load(
        self, path: str | os.PathLike[str], /, *, options: Mapping[str, Any] | None = None, **state: Any
    ) -> dict[str, Any]:
        """Restore the given objects in place, and return the checkpoint's plain values."""
        values = checkpoint.load(
            path, state, policy=self.policy, models=list(self._models), options=options, world=self._plan.world
        )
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
