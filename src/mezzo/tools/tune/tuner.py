"""`mezzo.tune`: from a model and a tolerance to a policy that says why it keeps what it keeps."""

import dataclasses
import math
import numbers
import os
import sys
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from mezzo import plan
from mezzo._torch.modules import uncompiled
from mezzo.engine.frozen.freezing import has_frozen_layer
from mezzo.engine.keep import find_kept, own_list
from mezzo.errors import UsageError, log, one_line
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy, Tuning
from mezzo.tools.tune.layers import Globs, LayerGroup, find_layer_groups
from mezzo.tools.tune.search import Search, Subset, describe
from mezzo.tools.tune.trials import Trials

_MIN_USEFUL_SHARE = 0.05
_QUIET_SECONDS = 10


def tune(
    model: nn.Module,
    run: Callable[[Any], Any] | Sequence[Callable[[Any], Any]],
    *,
    precision: str | os.PathLike[str] | torch.dtype | Policy,
    tolerance: float,
    gradients: bool = False,
    error: Callable[[Any, Any], Any] | None = None,
) -> Policy:
    """Find the fewest weights that must stay in fp32 for a model to be within `tolerance` of fp32.

    Args:
        model: The model. It is not changed.
        run: `run(model)` returns a tensor, such as the logits. It is given a prepared copy, so it must use its
            argument. Give a list of such functions for several calibration batches.
        precision: The preset or policy to start from: one in 16 bits, or one that packs frozen weights.
        tolerance: The error allowed on the worst batch. It is relative, in the L2 norm, unless `error` is given.
        gradients: Tune for training. `run` then returns a loss, whose gradients must meet the tolerance too.
        error: `error(output, reference)` returns a number, in place of the L2 error. `run` may then return anything.

    Returns:
        A policy whose `keep_fp32` names those layers. Print it to see why each is kept. If nothing short of fp32
        meets the tolerance, a warning says so and this is the closest policy that was found.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Linear(64, 2))
        >>> model[1].weight.data *= 1e6  # Its output will not fit in fp16.
        >>> batch = torch.randn(32, 8)
        >>> policy = mezzo.tune(model, lambda model: model(batch), precision="fp16-true", tolerance=0.01)
        >>> policy.keep_fp32
        ('1',)
    """
    runs: list[Any] = list(run) if isinstance(run, (list, tuple)) else [run]
    _check(model, runs, tolerance, error)
    model = uncompiled(model)
    trials = Trials(model, runs, gradients, error)
    base = _base_policy(precision, trials.device, gradients)
    if gradients and base.frozen and not has_frozen_layer(model, base):
        raise UsageError(
            f"{base.frozen} packs frozen layers, and every layer of this model trains. Add its adapter first, or tune "
            "it for inference, with no gradients."
        )
    find_kept(model, base)  # Warns of a glob that matches nothing.
    tolerance = float(tolerance)
    groups = find_layer_groups(model)
    globs = Globs(model, groups)

    def policy_for(kept: Collection[LayerGroup]) -> Policy:
        return base.replace(keep_fp32=dict.fromkeys([*base.keep_fp32, *globs.of(sorted(kept, key=groups.index))]))

    search = Search(trials, groups, policy_for, tolerance)
    progress = Progress(f"Tuning {base.name}")
    trials.after_run = lambda: progress.show(trials.count, search.max_runs + 2)
    try:
        trials.take_references()
        subsets = search.run()
        kept = sorted((group for subset in subsets for group in subset.groups), key=groups.index)
        policy = policy_for(kept)
        found = trials.judge(policy, tolerance)
        fp32_seconds = trials.seconds(Policy.parse("fp32"))
        seconds = trials.seconds(policy)
    finally:
        progress.clear()
    reasons = dict.fromkeys(base.keep_fp32, "you asked for it")
    reasons |= {glob: _reason(covered, subsets, tolerance, base) for glob, covered in globs.of(kept).items()}
    listed = (entry for module in model.modules() for entry in own_list(module, base))
    reasons |= {entry: Tuning.OWN_LIST for entry in listed if entry not in reasons}
    share = trials.share_in_16_bits(policy)
    tuning = Tuning(tuple(reasons.items()), found, tolerance, share, seconds, fp32_seconds, trials.count)
    if found > tolerance or share < _MIN_USEFUL_SHARE:
        log.warning(
            f"{base.name} cannot meet a tolerance of {tolerance:g} short of fp32. The best policy found has "
            f"{describe(found)}, with {share:.1%} of the weights {base._lowered}. Raise the tolerance, or use fp32. "
            "If the model's own forward has a matmul that no layer holds, put that under autocast(enabled=False)."
        )
    return dataclasses.replace(policy, tuning=tuning)


def _reason(covered: list[LayerGroup], subsets: list[Subset], tolerance: float, base: Policy) -> str:
    """That of the worst subset which the glob covers."""
    subset = max((subset for subset in subsets if not set(subset.groups).isdisjoint(covered)), key=lambda s: s.alone)
    others = " and the layers tried with it" if not set(subset.groups) <= set(covered) else ""
    reason = subset.reason or f"with only this{others} {base._lowered}, there is {describe(subset.alone)}"
    if subset.reason is None and subset.alone <= tolerance:
        reason += ", too much beside the rest"
    tied = next((group.names for group in covered if len(group.names) > 1), None)
    return reason + (f"; {', '.join(tied[:-1])} and {tied[-1]} are tied" if tied else "")


def _base_policy(precision: object, device: torch.device, gradients: bool) -> Policy:
    policy = plan.make(precision, device, "single").policy
    if policy.compute not in HALF and not policy.frozen:
        raise UsageError(
            f"{precision} runs nothing in 16 bits on {device}, so there is nothing to tune. Name bf16 or fp16."
        )
    if gradients and not policy.trains:
        raise UsageError(f"{policy.name} is for inference. Tune fp16 for training, or leave out gradients=True.")
    return policy


def _check(model: object, runs: list[Any], tolerance: object, error: object) -> None:
    if not isinstance(model, nn.Module):
        raise UsageError(f"tune takes a module, not a {type(model).__name__}. For a pipeline, give one of its models.")
    if any(nn.parameter.is_lazy(weight) or weight.is_meta for weight in model.parameters()):
        raise UsageError("Some of the model's weights have no values yet. Load them, or run the model once first.")
    if not any(weight.dtype in (torch.float32, *HALF) and weight.numel() for weight in model.parameters()):
        raise UsageError("The model has no fp32 or 16-bit weights, so there is nothing to tune.")
    if not runs or not all(map(callable, runs)):
        raise UsageError(
            "run must be a function of the model, such as `lambda model: model(batch)`, or a list of them."
        )
    if isinstance(tolerance, bool) or not isinstance(tolerance, numbers.Real) or not 0 <= float(tolerance) < math.inf:
        raise UsageError(f"tolerance must be a number such as 0.01, not {tolerance!r:.40}.")
    if error is not None and not callable(error):
        raise UsageError(f"error must be a function of (output, reference), not {error!r:.40}.")


class Progress:
    """On standard error: one line that is rewritten on a terminal, and a few lines anywhere else."""

    def __init__(self, title: str) -> None:
        self._title = one_line(title)
        self._stream = sys.stderr
        self._last = time.monotonic()
        self._width = 0

    def show(self, runs: int, most: int) -> None:
        line = f"{self._title}: run {runs} of at most {most}"
        if self._stream.isatty():
            self._width = len(line)
            print(f"\r{line}", end="", file=self._stream, flush=True)
        elif runs == 1 or time.monotonic() - self._last >= _QUIET_SECONDS:
            self._last = time.monotonic()
            print(line, file=self._stream, flush=True)

    def clear(self) -> None:
        if self._width:
            print(f"\r{' ' * self._width}\r", end="", file=self._stream, flush=True)
