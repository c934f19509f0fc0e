"""A trainer whose gradients are released: its backward pass becomes a call of an updater.

That call clips and steps too. So the trainer's own clipping only reports the norm, and its own step only whether the
updater took one.
"""

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo.engine.records import RECORD
from mezzo.errors import UsageError
from mezzo.integrations import accelerate
from mezzo.integrations.trainer import is_trainer
from mezzo.training import Step, Updater, arguments, repeating

_HOST = "transformers.trainer"

_releasing: weakref.WeakSet[Any] = weakref.WeakSet()
_runs: list["_Run"] = []


@contextmanager
def choosing(items: Sequence[Any], wanted: bool | None) -> Iterator[None]:
    """Around the preparing of these objects. With None, each trainer stays as it is."""
    trainers = list(filter(is_trainer, items))
    if wanted and not trainers:
        raise UsageError(
            "rt.prepare takes release_gradients=True for a transformers trainer. In a loop of your own, use "
            "rt.updater(optimizer, release_gradients=True)."
        )
    for trainer in trainers if wanted else ():
        _check(trainer)
    yield
    if wanted:
        _install()
        _releasing.update(trainers)
    elif wanted is not None:
        _releasing.difference_update(trainers)


def _check(trainer: Any) -> None:
    args = trainer.args
    if args.gradient_accumulation_steps > 1:
        raise arguments.needs_all_gradients(f"gradient_accumulation_steps={args.gradient_accumulation_steps}")
    if trainer.accelerator.use_distributed:
        raise arguments.needs_one_rank("launch one process, without torchrun")
    if _clip_norm(trainer) and getattr(args, "activation_offloading", False):
        raise UsageError(
            "With release_gradients=True, max_grad_norm takes a second backward pass, for which activation_offloading "
            "keeps nothing. Drop that, or set max_grad_norm=0."
        )
    for callback in trainer.callback_handler.callbacks:
        # Those of the host and of TRL look at no gradient there.
        owner = getattr(callback.on_pre_optimizer_step, "__module__", "")
        if owner.partition(".")[0] not in ("transformers", "trl"):
            raise arguments.needs_all_gradients(f"{type(callback).__name__}.on_pre_optimizer_step")
    if trainer.optimizer is not None:
        arguments.check_releasable(accelerate.unwrapped(trainer.optimizer))


def _clip_norm(trainer: Any) -> float | None:
    limit = trainer.args.max_grad_norm
    return limit if limit is not None and limit > 0 else None


class _Run:
    """One call of `train`."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.step: Step | None = None
        """From a backward pass until the trainer's own step."""
        self._update: Updater | None = None
        self._made_for: tuple[Any, float | None] | None = None

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        if self.step is not None:
            raise arguments.needs_all_gradients(f"a second backward pass in {type(self.trainer).__name__}'s step")
        # The trainer makes its optimiser late, and anew if it looks for a batch size.
        optimizer = accelerate.unwrapped(self.trainer.optimizer)
        clip_norm = _clip_norm(self.trainer)
        if self._update is None or self._made_for != (optimizer, clip_norm):
            _check(self.trainer)
            engine = vars(self.trainer)[RECORD]
            self._update = Updater(engine, None, [optimizer], clip_norm=clip_norm, release_gradients=True)
            self._made_for = optimizer, clip_norm
        self.step = self._update(loss, retain_graph=retain_graph)


@functools.cache
def _install() -> None:
    on_import(_HOST, _hook_into)


def _hook_into(host: ModuleType) -> None:
    library = sys.modules["accelerate.accelerator"]
    hooks.around_method(host.Trainer, "train", _train)
    hooks.around_method(library.Accelerator, "backward", _backward)
    hooks.around_method(library.Accelerator, "clip_grad_norm_", _clip_grad_norm)
    hooks.before_method(library.Accelerator, "clip_grad_value_", _refuse_clipping_by_value)
    hooks.around_method(library.AcceleratedOptimizer, "step", _step)


def _train(train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if trainer not in _releasing:
        return train(trainer, *args, **kwargs)
    _check(trainer)
    if _clip_norm(trainer):
        repeating.expect(vars(trainer)[RECORD])
    run = _Run(trainer)
    _runs.append(run)
    try:
        return train(trainer, *args, **kwargs)
    finally:
        _runs.remove(run)
        if hasattr(trainer.optimizer, "_is_overflow"):
            trainer.optimizer._is_overflow = False  # With no scaler, nothing else would reset it.


def _run_of(accelerator: Any) -> _Run | None:
    return next((run for run in _runs if run.trainer.accelerator is accelerator), None)


def _backward(backward: Callable[..., None], accelerator: Any, loss: Tensor, **options: Any) -> None:
    run = _run_of(accelerator)
    return backward(accelerator, loss, **options) if run is None else run.backward(loss, **options)


def _clip_grad_norm(
    clip: Callable[..., Any], accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    run = _run_of(accelerator)
    if run is None or run.step is None:
        return clip(accelerator, parameters, max_norm, norm_type)
    if norm_type != 2 or max_norm not in (_clip_norm(run.trainer), math.inf):
        raise arguments.needs_all_gradients("clipping by anything but max_grad_norm")
    return torch.tensor(run.step.grad_norm, device="cpu")


def _refuse_clipping_by_value(accelerator: Any, *_: Any, **__: Any) -> None:
    if _run_of(accelerator) is not None:
        raise arguments.needs_all_gradients("clip_grad_value_")


def _step(step: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    own = accelerate.unwrapped(optimizer)
    run = next((run for run in _runs if accelerate.unwrapped(run.trainer.optimizer) is own), None)
    if run is None or run.step is None:
        return step(optimizer, *args, **kwargs)
    optimizer._is_overflow = not run.step.stepped  # The trainer then leaves its scheduler where it is.
    run.step = None
    return None
