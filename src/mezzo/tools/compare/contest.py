"""`mezzo.compare`: checking what was asked for, and running it one process after another."""

import numbers
import os
import reprlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from inspect import signature
from typing import Any, Self

import torch
from torch import nn

from mezzo import hardware
from mezzo.distributed.joining import count_processes
from mezzo.errors import MezzoError, UsageError, log
from mezzo.hardware import Format
from mezzo.policy import PRESETS, Policy
from mezzo.runtime import Runtime
from mezzo.tools.compare import processes
from mezzo.tools.compare.comparison import Comparison
from mezzo.tools.compare.records import Run, Status, Train, Trial

Precision = str | os.PathLike[str] | torch.dtype | Policy
REFERENCE = PRESETS["fp32"]


def compare(
    train: Train,
    presets: Precision | Sequence[Precision] | None = None,
    *,
    seeds: int = 3,
    device: str | torch.device = "auto",
) -> Comparison:
    """Run `train(rt, seed)` in each preset, each in a process of its own. Print the result for a table.

    `train` builds its model and data, uses `rt.prepare` and `rt.updater`, and returns or yields a loss for each step.
    fp32 runs on `seeds` seeds, and its spread over them is the yardstick for the others.
    """
    _check_function(train)
    return Contest.checked(presets, seeds, device).run(train, getattr(train, "__name__", "train"), log.info)


@dataclass(frozen=True)
class Contest:
    policies: dict[Policy, str]
    """Each with its label. The reference is first."""
    seeds: range
    device: torch.device

    @classmethod
    def checked(cls, presets: object, seeds: int, device: str | torch.device, first_seed: int = 0) -> Self:
        if processes.IN_CHILD in os.environ:
            raise UsageError(
                "A run of mezzo.compare called it again, perhaps by importing the module that calls it. "
                'Put the call under `if __name__ == "__main__":`.'
            )
        if count_processes() > 1:
            raise UsageError("A comparison starts its own processes, one at a time. Run it without torchrun.")
        if not isinstance(seeds, numbers.Integral) or seeds < 2:
            raise UsageError(f"fp32's spread needs a whole number of seeds, 2 or more, not {seeds!r}. Try 3.")
        found = hardware.find_device(device)
        return cls(_labelled(presets, found), range(first_seed, first_seed + seeds), found)

    def run(self, train: Train, title: str, announce: Callable[[str], object]) -> Comparison:
        packed = processes.pack(train)
        runs: dict[Policy, list[Run]] = {policy: [] for policy in self.policies}
        count = len(self.policies) + self.seeds[-1] - self.seeds[0]
        for number, trial in enumerate(self._trials(), 1):
            if trial.seed != self.seeds[0] and not runs[REFERENCE][0].finished:
                break
            announce(f"Run {number} of {count}: {self.policies[trial.policy]}, seed {trial.seed}.")
            runs[trial.policy].append(run := processes.run_in_child(packed, trial))
            for message in dict.fromkeys(run.unmatched):
                log.warning(f"In {self.policies[trial.policy]}, {message}")
            if trial.policy == REFERENCE and run.status in (Status.FAILED, Status.REFUSED):
                raise _broken(title, run)
        entries = [(self.policies[policy], policy, found[0]) for policy, found in runs.items()]
        return Comparison(title, f"{self.device} ({hardware.device_name(self.device)})", entries, runs[REFERENCE])

    def _trials(self) -> Iterator[Trial]:
        yield from (Trial(policy, self.seeds[0], self.device) for policy in self.policies)
        yield from (Trial(REFERENCE, seed, self.device) for seed in self.seeds[1:])


def _broken(title: str, run: Run) -> MezzoError:
    kind = UsageError if run.status is Status.REFUSED else MezzoError
    error = kind(f"{title} fails in fp32 with seed {run.seed}, so fix that before comparing. {run.detail}")
    error.add_note(run.traceback)
    return error


def _labelled(presets: object, device: torch.device) -> dict[Policy, str]:
    if presets is None:
        presets = _default_presets(device)
    asked: list[Any] = list(presets) if isinstance(presets, list | tuple) else [presets]
    if not asked:
        raise UsageError("presets is empty. Name some, such as ['bf16', 'fp16'], or leave it out for the usual ones.")
    labels = {REFERENCE: str(REFERENCE)}
    for each in asked:
        if not isinstance(each, str | os.PathLike | torch.dtype | Policy):
            raise UsageError(f"presets takes a list of names, policy files and policies, not {reprlib.repr(each)}.")
        policy = (each if isinstance(each, Policy) else Policy.parse(each))._bare()  # type: ignore[arg-type]
        if policy.candidates:
            policy = Runtime(policy, device, "single").policy
        from_file = policy.keep_fp32 and not isinstance(each, Policy)
        labels.setdefault(policy, str(each if from_file else policy))
    return labels


def _default_presets(device: torch.device) -> list[Policy]:
    """All that train. TF32 and fp8 save no memory, so without a unit for them they have nothing to offer."""
    native = hardware.native_formats(device)
    return [
        policy
        for policy in PRESETS.values()
        if policy.trains
        and not policy.candidates
        and (Format.TF32 in native or not policy.tf32)
        and (Format.FP8 in native or not policy.fp8)
    ]


def _check_function(train: Train) -> None:
    advice = "Pass a function train(rt, seed) that builds a model, trains it and returns its losses."
    if not callable(train) or isinstance(train, nn.Module):
        raise UsageError(f"train is a {type(train).__name__}. {advice}")
    try:
        signature(train).bind(None, 0)
    except (TypeError, ValueError) as error:
        raise UsageError(f"train cannot be called with a runtime and a seed: {error}. {advice}") from None
