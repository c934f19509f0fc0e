"""One run of the user's function in this process, and how it ended."""

import math
import random
import reprlib
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
import torch._dynamo  # Every optimiser imports it, and it is no part of a run's memory.
from torch import Tensor

from mezzo import hardware
from mezzo.errors import MezzoError, UsageError, is_out_of_memory
from mezzo.hardware import Format
from mezzo.kernels.cpu.attention import dropout_as_in_fp32
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.compare.observing import ObservedRuntime, Observer
from mezzo.tools.compare.peak import Peak
from mezzo.tools.compare.records import Run, Status, Train, Trial
from mezzo.training.skips import SKIP_LIMIT

# A loss has exploded if it ends this many times above its start, or above 1 if it starts nearer to zero.
EXPLOSION = 10


@dropout_as_in_fp32()
def run_here(train: Train, trial: Trial) -> Run:
    warm_up(trial.policy, trial.device)
    run, observer = Run(seed=trial.seed, emulated=_is_emulated(trial)), Observer(Peak(trial.device))
    try:
        rt = ObservedRuntime(trial, observer)
        random.seed(trial.seed)
        np.random.seed(trial.seed % 2**32)
        torch.manual_seed(trial.seed)
        for loss in _numbers(train(rt, trial.seed)):
            run.losses.append(loss)
            if not (math.isfinite(loss) or observer.scales_penalty):
                break
        _check_outcome(run, observer)
    except (Exception, SystemExit) as error:
        record_error(run, error, stuck=observer.skipped >= SKIP_LIMIT - 1)
    finally:
        observer.stop_measuring()
    run.step_seconds, run.peak_bytes = observer.step_seconds, observer.peak.read() or None
    run.unmatched = observer.unmatched
    run.skipped_steps, run.layers = observer.skipped, list(observer.ranges.layers.values())
    return run


def warm_up(policy: Policy, device: torch.device) -> None:
    """Load the code that a step needs whatever the model, such as numba's 110 MiB, before memory is counted.

    Every preset does so. One that did not would be charged for PyTorch's own code, and the others would seem smaller.
    """
    if device.type == "cpu":
        with suppress(MezzoError):  # The run itself meets the same refusal, and reports it.
            rt = Runtime(policy.replace(keep_fp32=()), device, "single")
            layer = torch.nn.Sequential(torch.nn.Linear(128, 256), torch.nn.GELU())  # Just enough for the kernels.
            layer, optimizer = rt.prepare(layer, torch.optim.AdamW(layer.parameters()))
            rt.updater(optimizer)(layer(torch.ones(256, 128)).mean())


def record_error(run: Run, error: BaseException, stuck: bool = False) -> None:
    message = " ".join(str(error).split())
    run.traceback = "".join(traceback.format_exception(error))
    if is_out_of_memory(error):
        run.status, run.detail = Status.OUT_OF_MEMORY, message or "Python could not allocate."
    elif isinstance(error, UsageError):
        run.status, run.detail = Status.REFUSED, message
    elif isinstance(error, MezzoError):
        run.status, run.detail = Status.DIVERGED if stuck else Status.FAILED, message
    else:
        run.status, run.detail = Status.FAILED, f"{type(error).__name__}: {message}"


def _numbers(losses: Any) -> Iterator[float]:
    advice = "Return a list with one loss for each step, or yield each."
    if not isinstance(losses, Iterable) or isinstance(losses, str | Mapping) or getattr(losses, "ndim", 1) == 0:
        raise UsageError(f"train returned {reprlib.repr(losses)}. {advice}")
    for loss in losses:
        try:
            number = float(loss.detach() if isinstance(loss, Tensor) else loss)
        except (TypeError, ValueError, RuntimeError):
            raise UsageError(f"train gave {reprlib.repr(loss)} as a loss, which is not one number. {advice}") from None
        yield number


def _check_outcome(run: Run, observer: Observer) -> None:
    if not run.losses:
        raise UsageError("train gave no losses. Return a list with one loss for each step, or yield each.")
    if not math.isfinite(run.losses[-1]):
        first = next((layer.name for layer in observer.ranges.layers.values() if not layer.finite), None)
        where = "" if first is None else f" The first layer seen to overflow is {first}."
        run.status, run.detail = Status.DIVERGED, f"The loss is {run.losses[-1]} at step {len(run.losses)}.{where}"
    elif not observer.steps:
        raise UsageError("train took no step through its runtime. Make update = rt.updater(optimizer), and call it.")
    elif run.final_loss > EXPLOSION * max(abs(start := next(filter(math.isfinite, run.losses))), 1):
        run.status, run.detail = Status.DIVERGED, f"The loss rose from {start:.4g} to {run.final_loss:.4g}."


def _is_emulated(trial: Trial) -> bool:
    products = Format.FP8 if trial.policy.fp8 else Format.of(trial.policy.compute, trial.policy.tf32)
    return products not in hardware.native_formats(trial.device)
