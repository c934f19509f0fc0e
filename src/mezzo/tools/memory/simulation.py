"""The footprint of training steps in one precision, taken as a user's loop takes them, on placeholder weights."""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from mezzo._torch.modules import own_tensors
from mezzo.distributed.joining import Strategy
from mezzo.distributed.layout import gathered_narrow, lay_out
from mezzo.engine.frozen.freezing import has_frozen_layer
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.memory.cuda_routes import fusing_casts
from mezzo.tools.memory.dry_run import DryRun
from mezzo.tools.memory.placeholders import CPU
from mezzo.tools.memory.tracker import MemoryTracker, Use
from mezzo.training.arguments import as_list


@dataclasses.dataclass(frozen=True, kw_only=True)
class Footprint:
    """The bytes that a step holds. Each part is at its own largest, so `peak` is not their sum.

    Attributes:
        weights: Parameters and buffers.
        gradients: With accumulation, their fp32 sums. With released gradients, the most that exist at once.
        optimizer_state: All else that lasts from step to step.
        ema: The moving average.
        cast_copies: What forward makes from the weights alone.
        activations: All else that forward makes, the batch included.
        messages: Under DDP, the gradients' buckets. Under FSDP, gathered weights and gradients being reduced.
        peak: The most held at once, with the temporaries of backward and the step.
        trains: False for inference.
        largest_batch: The largest that fits the budget. It is 0 if none does, and None if no budget was given.

    Example:
        >>> model = torch.nn.Linear(256, 256, bias=False)
        >>> prediction = mezzo.predict_memory(model, lambda m, size: m(torch.ones(size, 256)).sum(), precision="fp32")
        >>> prediction["fp32"].gradients == 256 * 256 * 4
        True
    """

    weights: int
    gradients: int
    optimizer_state: int
    ema: int
    cast_copies: int
    activations: int
    messages: int = 0
    peak: int
    trains: bool
    largest_batch: int | None = None


@dataclasses.dataclass(frozen=True)
class Workload:
    model: nn.Module
    loss: Callable[[Any, int], Any]
    optimizer: Callable[[Iterator[nn.Parameter]], Optimizer | Sequence[Optimizer]] | None
    accumulate: int
    release_gradients: bool
    clip_norm: float | None
    logits: bool | None
    ema: bool
    strategy: Strategy
    ranks: int


class Simulation:
    def __init__(self, workload: Workload, policy: Policy, dry_run: DryRun) -> None:
        if policy.frozen and workload.strategy is Strategy.FSDP:
            raise UsageError(f"fsdp cannot shard weights that are packed in {policy.frozen}. Use ddp.")
        self._workload = workload
        self._dry_run = dry_run
        self._tracker = dry_run.tracker = MemoryTracker()
        self._rt = Runtime(policy, device="cpu", strategy="single")
        self._model = _placeholder_copy(workload.model, dry_run)
        self._update: Callable[..., object] | None = None
        self._micro_batches = min(workload.accumulate, 2)  # Later ones hold what the second does.
        self._has_stepped = False
        with dry_run:
            if workload.optimizer and _trains(self._model, policy):
                self._set_up_training(as_list(workload.optimizer(self._model.parameters())))
            else:
                self._rt.prepare(self._model.eval(), logits=workload.logits)
            self._tracker.label([*self._model.parameters(), *self._model.buffers()], Use.WEIGHTS)

    def _set_up_training(self, optimizers: list[Optimizer]) -> None:
        rt = self._rt
        model = self._model
        workload = self._workload
        if not model.training:  # One that is already training may hold layers that were left out on purpose.
            model.train()
        rt.prepare(model, *optimizers, logits=workload.logits)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.register_post_accumulate_grad_hook(functools.partial(_label_gradient, self._tracker))
        self._tracker.default_use = Use.EMA
        average = rt.ema(model, decay=0.999) if workload.ema else None
        self._tracker.default_use = Use.TEMPORARIES
        self._update = rt.updater(
            optimizers,
            accumulate=self._micro_batches,
            ema=average,
            clip_norm=workload.clip_norm,
            release_gradients=workload.release_gradients,
        )

    def measure(self, batch_size: int) -> Footprint:
        """The footprint of a step that begins with the optimiser's state. The peak is that of any step."""
        tracker = self._tracker
        fusing = fusing_casts(self._rt.policy)
        with fusing, self._dry_run, torch.set_grad_enabled(self._update is not None):
            if self._update is not None and not self._has_stepped:
                self._step(batch_size)
                self._has_stepped = True
                tracker.relabel(Use.TEMPORARIES, Use.OPTIMIZER_STATE)
            tracker.forget_peaks()
            self._step(batch_size)
            most = {use.name.lower(): tracker.most[use] for use in Use if use is not Use.TEMPORARIES}
            peak = tracker.peak
            if self._update is not None and self._rt.policy.scale_loss and not self._workload.release_gradients:
                # Before the first step, backward keeps its graph in case it must be repeated at a lower loss scale.
                self._step(batch_size, retain_graph=True)
                peak = max(peak, tracker.peak - most["optimizer_state"])
        alone = Footprint(**most, peak=peak, trains=self._update is not None)
        return _per_rank(alone, self._model, self._rt.policy, self._workload)

    def _step(self, batch_size: int, retain_graph: bool = False) -> None:
        for _ in range(self._micro_batches if self._update else 1):
            self._tracker.default_use = Use.ACTIVATIONS
            with self._dry_run.forward(), self._rt.autocast():
                loss = self._workload.loss(self._model, batch_size)
            self._tracker.default_use = Use.TEMPORARIES
            if self._update is not None:
                self._update(loss, retain_graph=retain_graph)
            del loss


def _trains(model: nn.Module, policy: Policy) -> bool:
    """A policy that packs takes a model with no frozen layer only for inference."""
    has_work = policy.frozen is None or has_frozen_layer(model, policy)
    return policy.trains and has_work and any(p.requires_grad for p in model.parameters())


def _label_gradient(tracker: MemoryTracker, parameter: Tensor) -> None:
    """Not a method: the collector cannot free a cycle that runs through a tensor's hooks."""
    if parameter.grad is not None:
        tracker.label([parameter.grad], Use.GRADIENTS)


def _placeholder_copy(model: nn.Module, dry_run: DryRun) -> nn.Module:
    """A copy whose weights are placeholders, so that the user's own model is never run or changed."""
    replacements: dict[int, Any] = {}
    with dry_run, torch.no_grad():
        for prefix, module in model.named_modules():
            for name, tensor in itertools.chain(own_tensors(module).items(), vars(module).items()):
                if nn.parameter.is_lazy(tensor):
                    raise UsageError(f"{prefix}.{name} is lazy and has no shape yet. Call the model once first.")
                if isinstance(tensor, Tensor) and id(tensor) not in replacements:
                    replacements[id(tensor)] = _replacement(tensor, dry_run)
    try:
        return copy.deepcopy(model, replacements)
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"Cannot predict memory: the model cannot be copied ({error}). Remove that attribute for the prediction."
        ) from error


def _replacement(tensor: Tensor, dry_run: DryRun) -> Tensor:
    if isinstance(tensor, PackedWeight):
        packed = tensor.with_parts(lambda part: torch.empty_like(part, device=CPU))
        dry_run.forget_values(packed.codes)
        dry_run.forget_values(packed.scales)
        return nn.Parameter(packed, requires_grad=False)
    duplicate = tensor.detach().to(CPU, copy=True)
    if not isinstance(tensor, nn.Parameter):
        return duplicate
    # Those of small weights too, or what can be traced would depend on a model's size.
    dry_run.forget_values(duplicate)
    return nn.Parameter(duplicate, tensor.requires_grad)


def _per_rank(alone: Footprint, model: nn.Module, policy: Policy, workload: Workload) -> Footprint:
    """Each rank's footprint, computed from one process's and not simulated. `model` is prepared under `policy`."""
    if workload.strategy is Strategy.SINGLE:
        return alone
    accumulates = workload.accumulate > 1
    trained: list[Tensor] = [p for p in model.parameters() if p.requires_grad and alone.trains]
    if workload.strategy is Strategy.DDP:
        # Without accumulation, a gradient is freed as soon as it is in its bucket.
        gradients = alone.gradients if accumulates else max((p.nbytes for p in trained), default=0)
        each = dataclasses.replace(alone, gradients=gradients, messages=_count(trained) * policy.reduce.itemsize)
    else:
        each = _sharded(alone, model, trained, policy, workload.ranks, accumulates)
    passing = alone.peak - _held(alone) - (alone.cast_copies - each.cast_copies)
    return dataclasses.replace(each, peak=_held(each) + max(each.activations + each.cast_copies, passing))


def _sharded(
    alone: Footprint, model: nn.Module, trained: list[Tensor], policy: Policy, ranks: int, accumulates: bool
) -> Footprint:
    layout = lay_out(model, None)
    narrow = gathered_narrow(model, policy)
    learning = set(trained)

    def rows(p: Tensor) -> float:
        return math.ceil(len(p) / ranks) / len(p) if p in layout.shapes else 1

    def gathered(parameters: list[Tensor]) -> int:
        return sum(p.numel() * (policy.compute if p in narrow else p.dtype).itemsize for p in parameters)

    def reduced(parameters: Iterable[Tensor]) -> int:
        return _count(p for p in parameters if p in learning) * policy.reduce.itemsize

    share = sum(p.numel() * rows(p) for p in trained) / max(1, _count(trained))
    *blocks, own = layout.groups.values()
    block = max(blocks, key=gathered, default=[])
    largest = max(block, own, key=gathered)
    # The model's own weights, a block and the next, a message in each direction, and the gradients that it is made of.
    messages = gathered(own) + 2 * gathered(block) + gathered(largest) + reduced([*own, *block, *largest])
    uncast = _count(p for p in model.parameters() if p.ndim > 1 and p.dtype is torch.float32 and p not in narrow)
    return dataclasses.replace(
        alone,
        weights=alone.weights - round(sum(p.nbytes * (1 - rows(p)) for p in model.parameters())),
        gradients=round(share * (reduced(trained) if accumulates else alone.gradients)),
        optimizer_state=round(share * alone.optimizer_state),
        ema=round(share * alone.ema),
        cast_copies=min(alone.cast_copies, uncast * policy.compute.itemsize),
        messages=messages + reduced(learning - layout.shapes.keys()),
    )


def _held(footprint: Footprint) -> int:
    return footprint.weights + footprint.gradients + footprint.optimizer_state + footprint.ema + footprint.messages


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)
