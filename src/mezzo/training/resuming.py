"""An updater's part of a checkpoint: what it holds, and when it fits the live updater."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from mezzo.engine.core import Engine
from mezzo.engine.guard import Guard
from mezzo.errors import UsageError
from mezzo.training import random_state
from mezzo.training.average import Average
from mezzo.training.group import Group

# The ranks agree on these only at a step. Inside a group, only some may have overflowed yet.
_OWN_SCALE_FIELDS = ("overflow", "fitted")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Parts:
    """What a live updater holds."""

    schedulers: Sequence[Any]
    averages: Sequence[Average]
    engine: Engine
    guard: Guard
    group: Group
    labels: Mapping[Tensor, str]
    accumulate: int
    sharded: bool


def capture(parts: Parts) -> dict[str, Any]:
    scale = parts.engine.loss_scale
    common = None if scale is None else scale.state_dict()
    own = {} if common is None else {name: common.pop(name) for name in _OWN_SCALE_FIELDS}
    return {
        "schedulers": [{"kind": type(s).__name__, "state": s.state_dict()} for s in parts.schedulers],
        "averages": [average.state_dict() for average in parts.averages],
        "loss_scale": common,
        "skips_in_a_row": parts.guard.skips_in_a_row,
        "per_rank": {
            "group": parts.group.state_dict(parts.labels),
            "loss_scale": own,
            "sharded": parts.sharded,
            "statistics": parts.engine.statistics.state_dict(),
            "random": random_state.capture(parts.engine.device),
        },
    }


def for_other_ranks(saved: Sequence[dict[str, Any]], rank: int) -> dict[str, Any]:
    calls = max(own["group"]["calls"] for own in saved)
    if calls:
        raise UsageError(
            f"its {len(saved)} ranks were {calls} calls into an accumulation group, which cannot be dealt anew. "
            f"Load on {len(saved)} ranks and save after a step, or leave the updater out of rt.load."
        )
    return saved[0] | {"random": random_state.derive(saved[0]["random"], rank)}


def restore(parts: Parts, state: dict[str, Any]) -> Group:
    """Load what changes in place, and return the group, which is built anew."""
    saved = [scheduler["kind"] for scheduler in state["schedulers"]]
    live = [type(scheduler).__name__ for scheduler in parts.schedulers]
    if saved != live:
        raise UsageError(
            f"The saved updater has the schedulers {saved}, but this one has {live}. "
            "Give rt.updater the same ones, or leave the updater out of rt.load."
        )
    averages = state.get("averages", [])
    if parts.averages and len(averages) != len(parts.averages):
        raise UsageError(
            f"The saved updater has {len(averages)} moving averages, but this one has {len(parts.averages)}. "
            "Load into an updater without ema=, or leave the updater out of rt.load."
        )
    own = state["per_rank"]
    group = _restored_group(parts, own)
    if parts.engine.loss_scale is not None:
        scale = state["loss_scale"]
        parts.engine.loss_scale.load_state_dict(None if scale is None else scale | own.get("loss_scale", {}))
    parts.guard.skips_in_a_row = int(state["skips_in_a_row"])
    for average, saved_average in zip(parts.averages, averages, strict=False):
        average.load_state_dict(saved_average)
    for scheduler, saved_scheduler in zip(parts.schedulers, state["schedulers"], strict=True):
        scheduler.load_state_dict(saved_scheduler["state"])
    parts.engine.statistics.load_state_dict(own["statistics"], is_mid_group=group.calls > 0)
    random_state.restore(own["random"], parts.engine.device)
    return group


def _restored_group(parts: Parts, own: dict[str, Any]) -> Group:
    if own["group"]["calls"] and own.get("sharded", False) != parts.sharded:
        raise UsageError(
            "The saved updater is part of the way through an accumulation group, under another strategy. "
            "Load with that strategy and save after a step, or leave the updater out of rt.load."
        )
    group = Group.from_state_dict(own["group"], parts.labels, parts.engine.device)
    if group.calls >= parts.accumulate:
        raise UsageError(
            f"The saved updater is {group.calls} calls into a group, but this one has accumulate="
            f"{parts.accumulate}. Use more than {group.calls}, or leave the updater out of rt.load."
        )
    return group
