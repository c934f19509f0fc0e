"""`logits=False` for a trainer: the settings that would need the logits, and the evaluations that get them."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from mezzo._torch import hooks
from mezzo._torch.compiler import on_import
from mezzo.errors import UsageError
from mezzo.integrations import logits, trl

_HOST = "transformers.trainer"


def check(trainer: Any) -> None:
    """Refuse a trainer that would compute its loss from all the logits."""
    if trl.has_own_loss(trainer):
        raise _refusal(trainer, "it computes a loss of its own, and not the model's")
    if trainer.args.label_smoothing_factor:
        raise _refusal(trainer, "label_smoothing_factor has it compute the loss from the logits")
    if trainer.compute_loss_func is not None:
        raise _refusal(trainer, "its compute_loss_func reads the logits")


def _refusal(trainer: Any, cause: str) -> UsageError:
    return UsageError(f"logits=False cannot serve this {type(trainer).__name__}: {cause}. Prepare it with logits=True.")


def install() -> None:
    on_import(_HOST, _hook_into)
    trl.install()


def _hook_into(host: ModuleType) -> None:
    """These follow the model, which may have been prepared on its own."""
    hooks.before_method(host.Trainer, "train", _check_if_dropped)
    hooks.around_method(host.Trainer, "evaluation_loop", _evaluate)
    hooks.around_method(host.Trainer, "call_model_init", _call_model_init)


def _check_if_dropped(trainer: Any, /, *_: Any, **__: Any) -> None:
    if logits.are_dropped(trainer.model):
        check(trainer)


def _evaluate(
    plain: Callable[..., Any],
    trainer: Any,
    /,
    dataloader: Any,
    description: str,
    prediction_loss_only: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`predict` and `compute_metrics` ask for the logits, and get them."""
    is_loss_only = trainer.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
    run = functools.partial(plain, trainer, dataloader, description, prediction_loss_only, *args, **kwargs)
    if is_loss_only:
        return run()
    with logits.restored(trainer.model):
        return run()


def _call_model_init(plain: Callable[..., nn.Module], trainer: Any, /, *args: Any, **kwargs: Any) -> nn.Module:
    model = plain(trainer, *args, **kwargs)
    if getattr(trainer, "model", None) is not None and logits.are_dropped(trainer.model):
        logits.drop(model)
    return model
