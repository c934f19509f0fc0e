"""What a Lightning `Trainer` must be like for its gradients to be released. This file imports no Lightning."""

from typing import Any

from mezzo.errors import UsageError
from mezzo.integrations.lightning_modules import TRAINERS
from mezzo.training import arguments

# Each runs between backward and the step, to read or change the gradients.
_HOOKS = ("on_after_backward", "on_before_optimizer_step")
_MODULE_HOOKS = (*_HOOKS, "backward", "configure_gradient_clipping")
_HOSTS = tuple(f"{name}." for name in TRAINERS)


def check_strategy(strategy: Any, host: Any) -> None:
    if host.__name__ not in TRAINERS:
        raise UsageError(
            "Under Fabric your own loop clips and steps, after release_gradients=True would have freed the gradients. "
            "Use a Trainer, or rt.updater(optimizer, release_gradients=True) in a loop without Fabric."
        )
    if isinstance(strategy, host.strategies.ParallelStrategy):
        raise arguments.needs_one_rank(f"use one device, without {type(strategy).__name__}")


def check_trainer(trainer: Any) -> None:
    module = trainer.lightning_module
    if not module.automatic_optimization:
        raise UsageError(
            "In manual optimisation your own code clips and steps, after release_gradients=True would have freed the "
            "gradients. Use automatic optimisation, or drop release_gradients."
        )
    if trainer.accumulate_grad_batches > 1:
        raise arguments.needs_all_gradients(f"accumulate_grad_batches={trainer.accumulate_grad_batches}")
    if clip_norm(trainer) and trainer.gradient_clip_algorithm == "value":
        raise UsageError(
            "release_gradients=True clips by the norm, and not with gradient_clip_algorithm='value'. Use 'norm', or "
            "clamp each gradient in a parameter.register_hook."
        )
    for callback in trainer.callbacks:
        if hasattr(callback, "going_to_accumulate_grad_batches") and callback.going_to_accumulate_grad_batches():
            raise arguments.needs_all_gradients(type(callback).__name__)
        _refuse_hooks(callback, _HOOKS)
    _refuse_hooks(module, _MODULE_HOOKS)


def _refuse_hooks(owner: Any, names: tuple[str, ...]) -> None:
    for name in names:
        if not str(getattr(getattr(owner, name), "__module__", "")).startswith(_HOSTS):
            raise arguments.needs_all_gradients(f"{type(owner).__name__}.{name}")


def clip_norm(trainer: Any) -> float | None:
    limit = trainer.gradient_clip_val
    return limit if limit is not None and limit > 0 else None
