"""Checks on what the user hands to an updater."""

import inspect
import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from mezzo.engine.optim.borrowing import steps_each_parameter_alone
from mezzo.errors import UsageError
from mezzo.training.average import Average


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def check_optimizers(optimizers: Sequence[Any]) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        kinds = ", ".join(type(optimizer).__name__ for optimizer in optimizers) or "nothing"
        raise UsageError(f"rt.updater takes a torch.optim optimiser or a list of them, but got {kinds}.")
    for optimizer in optimizers:
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise UsageError(
                f"{type(optimizer).__name__} evaluates the loss itself, which an updater cannot do for it. "
                "Call optimizer.step(closure) yourself."
            )


def check_schedulers(schedulers: Sequence[Any], optimizers: Sequence[Optimizer]) -> None:
    for scheduler in schedulers:
        kind = type(scheduler).__name__
        if isinstance(scheduler, ReduceLROnPlateau):
            raise UsageError(
                f"{kind} needs a metric, so an updater cannot move it. Leave it out of rt.updater, and call "
                "scheduler.step(metric) yourself after each evaluation."
            )
        if not all(hasattr(scheduler, method) for method in ("step", "state_dict", "load_state_dict")):
            raise UsageError(f"scheduler= takes a torch.optim.lr_scheduler, not a {kind}. Wrap a function in LambdaLR.")
        if getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise UsageError(f"This {kind} drives another optimiser. Give rt.updater the one it was made for.")


def check_settings(accumulate: Any, clip_norm: Any, before_step: Any) -> None:
    if not isinstance(accumulate, numbers.Integral) or isinstance(accumulate, bool) or accumulate < 1:
        raise UsageError(f"accumulate is the number of calls per step, 1 or more, not {accumulate!r}.")
    if clip_norm is not None and not (isinstance(clip_norm, numbers.Real) and float(clip_norm) > 0):
        raise UsageError(f"clip_norm must be above 0, or None for no clipping, not {clip_norm!r}.")
    if before_step is not None and not callable(before_step):
        raise UsageError(f"before_step takes a function of no arguments, not {before_step!r}.")


def check_averages(averages: Sequence[Any]) -> None:
    for average in averages:
        if not isinstance(average, Average):
            raise UsageError(f"ema= takes what rt.ema(model, decay) returns, not a {type(average).__name__}.")


def check_release(optimizers: Sequence[Optimizer], accumulate: int, before_step: Any, alone: bool) -> None:
    if not alone:
        raise needs_one_rank("use strategy='single'")
    if accumulate > 1:
        raise needs_all_gradients("accumulate")
    if before_step is not None:
        raise needs_all_gradients("before_step")
    for optimizer in optimizers:
        check_releasable(optimizer)


def check_releasable(optimizer: Optimizer) -> None:
    if not steps_each_parameter_alone(optimizer):
        raise UsageError(
            f"release_gradients=True steps one parameter at a time, which {type(optimizer).__name__} may not "
            "allow. Use an optimiser from torch.optim other than LBFGS, or drop release_gradients."
        )


def needs_one_rank(fix: str) -> UsageError:
    return UsageError(
        "release_gradients=True steps on each gradient as it arrives, before the other ranks' can be added. "
        f"Drop it, or {fix}."
    )


def needs_all_gradients(setting: str) -> UsageError:
    return UsageError(
        f"release_gradients=True frees each gradient as it arrives, but {setting} needs them all at once. "
        "Drop one of the two."
    )


def checked_loss(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
        raise UsageError(f"The loss must be a tensor of one element, but is {found}. Pass its mean.")
    if not loss.requires_grad:
        raise UsageError(
            "The loss depends on no trainable parameter. Compute it outside torch.no_grad(), without "
            ".detach(), from parameters with requires_grad=True."
        )
    # Its gradient is the loss scale, which starts above fp16's maximum.
    return loss.reshape(()).to(torch.promote_types(loss.dtype, torch.float32))


def checked_weight(weight: Any, device: torch.device) -> float | Tensor:
    if isinstance(weight, Tensor) and weight.numel() == 1:
        if weight.device.type == device.type:
            return weight.detach().reshape(()).to(device, torch.float32, copy=True)
        weight = weight.item()
    if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
        raise bad_weight(weight)
    return float(weight)


def bad_weight(weight: object) -> UsageError:
    return UsageError(f"weight is the number of items in the loss, finite and 0 or more, not {weight!r}.")
