"""Values that go round a loop through 16 bits: weights, averages, sums, a sampler's state.

A result carries the sites that it has passed. When it reaches one of them again, that is a lap, whether the
update was in place, through `copy_`, or by binding a name to a new tensor.
"""

import dataclasses

import torch
from torch import Tensor

from mezzo.kernels.operands import HALF, widen
from mezzo.tools.doctor.record.lineage import carriers, covers_memory
from mezzo.tools.doctor.record.ops import Op, Operand, Result, rms, take
from mezzo.tools.doctor.record.sites import Site
from mezzo.tools.doctor.record.traces import WHOLE, Draw, memory_of

_MOST_SITES = 32
_ADDITIONS = ("add", "sub", "index_add", "scatter_add", "index_put", "addcmul", "addcdiv", "_to_copy", "copy")


@dataclasses.dataclass(eq=False, slots=True)
class Course:
    """One value's laps through one site."""

    start: tuple[Tensor, Tensor] | None = None
    """Its values and their twins, when first measured."""
    farthest: float = 0.0
    only_adds: bool = True
    is_compensated: bool = False
    """Its loop carries rounding errors forward, as Kahan's sum does."""
    draw: Draw | None = None
    random_laps: int = 0
    """Laps on which a new random draw went into a cast, which is how stochastic rounding is written."""


@dataclasses.dataclass(frozen=True, slots=True)
class Lap:
    count: int
    course: Course


Laps = dict[tuple[Site, int], Lap]


@dataclasses.dataclass(frozen=True)
class Progress:
    """How a value has fared since its first lap. Every distance is a mean over its elements."""

    course: Course
    laps: int
    asked: float
    """How far its twin has moved."""
    made: float
    """How far it has moved itself, in those directions."""
    gap: float
    size: float
    actual_size: float
    spacing: float
    is_sum: bool
    """Terms that do not depend on it are added to it, and it began near zero or counts in whole numbers."""


def count_laps(op: Op) -> None:
    for result in op.results:
        sources = carriers(op, result)
        if result.before is not None and not sources and not covers_memory(result.tensor):
            sources = [result.before]
        passed = [operand.trace.laps for operand in sources if operand.trace.laps]
        laps = passed[0] if len(passed) == 1 else _merged(passed)
        if sources and result.twin is not None and result.tensor.dtype in HALF and not op.signature.moves:
            laps = _with_lap(op, result, laps, len([other for other in passed if (op.site, result.position) in other]))
        result.trace.laps = laps or None
        result.progress = _progress(op, result) if op.site.loops else None


def _merged(passed: list[Laps]) -> Laps:
    laps: Laps = {}
    for other in passed:
        for key, lap in other.items():
            if key not in laps or laps[key].count < lap.count:
                laps[key] = lap
    return laps


def _with_lap(op: Op, result: Result, laps: Laps, ways_back: int) -> Laps:
    key = op.site, result.position
    own = result.before.trace.laps if result.before is not None and not op.signature.overwrites else laps
    last = own.get(key) if own else None
    lap = Lap(1, Course()) if last is None else Lap(last.count + 1, last.course)
    if last is not None:
        op.site.loops = True
        went_elsewhere = any(
            other.count > 1 and other.count >= last.count and not _keeps_a_sum(site)
            for (site, _), other in laps.items()
        )
        lap.course.only_adds &= _keeps_a_sum(op.site) and ways_back == 1 and not went_elsewhere
        lap.course.random_laps += op.is_cast and result.trace.draw is not lap.course.draw
    lap.course.draw = result.trace.draw
    if lap.course.start is None and (last is not None or result.before is not None):
        actual, twin = _state(result)
        lap.course.start = actual.clone(), twin.clone()
    laps = {**laps, key: lap}
    drift = result.trace.drift
    if 1 < lap.count <= 4 and op.name in ("add", "sub") and drift is not None and drift.relative > 100:
        for other in laps.values():  # In fp32 this would be zero, so it is the error itself that goes round.
            other.course.is_compensated = True
    if len(laps) > _MOST_SITES:
        laps = dict(sorted(laps.items(), key=lambda item: item[1].count)[-_MOST_SITES // 2 :]) | {key: lap}
    return laps


def _keeps_a_sum(site: Site) -> bool:
    """An online softmax rescales its sums by a tensor. A constant decay makes an average."""
    return site.op in _ADDITIONS or (site.op == "mul" and site.tensors == 2)


def _state(result: Result) -> tuple[Tensor, Tensor]:
    """Some of a value's elements with their twins: of all its memory, if one op writes only a part."""
    assert result.actual is not None
    assert result.twin is not None
    actual, twin, drift = result.actual, result.twin, result.trace.drift
    if not covers_memory(result.tensor) and result.tensor.untyped_storage().nbytes() <= 2 * WHOLE:
        actual = memory_of(result.tensor).float()
        twin = actual + drift.error if drift is not None and drift.layout is None else actual
    stride = actual.numel() // 4096 | 1
    return actual.reshape(-1)[::stride], twin.reshape(-1)[::stride]


def _progress(op: Op, result: Result) -> Progress | None:
    """On some laps of a value that this op nudges and rounds: how it has fared."""
    lap = result.trace.laps.get((op.site, result.position)) if result.trace.laps else None
    if (
        lap is None
        or lap.count < (2 if op.site.in_stock_optimizer else 5)
        or result.twin is None
        or lap.course.start is None
    ):
        return None
    if lap.count % min(256, 1 << max(0, lap.count.bit_length() - 4)):
        return None
    if lap.course.is_compensated or 2 * lap.course.random_laps >= lap.count or not _nudges(op, result):
        return None
    actual, twin = _state(result)
    first, first_twin = lap.course.start
    if first.shape != actual.shape or first.device != actual.device:
        first = first_twin = torch.zeros_like(actual)
    asked, made = twin - first_twin, actual - first
    figures = torch.stack(
        [asked.abs(), made * asked.sign(), (asked - made).abs(), twin.abs(), actual.abs(), first.abs()]
    )
    if not figures.isfinite().all():
        return None
    distance, along, gap, size, actual_size, first_size = figures.mean(1).tolist()
    lap.course.farthest = max(lap.course.farthest, distance)
    # The spacing of a format is between a half of its eps and the whole, relative to the value.
    spacing = 0.75 * torch.finfo(result.tensor.dtype).eps * actual_size
    is_count = bool((twin == twin.round()).all() and (asked >= lap.count / 2).all())
    is_sum = lap.course.only_adds and not result.trace.weight and (4 * first_size <= size or is_count)
    return Progress(lap.course, lap.count, distance, along, gap, size, actual_size, spacing, is_sum)


def _nudges(op: Op, result: Result) -> bool:
    """Whether the result is near the operand that brought the value back, as a state is and a step is not."""
    actual = result.actual
    assert actual is not None

    def is_near(operand: Operand) -> bool:
        if not operand.trace.laps or (op.site, result.position) not in operand.trace.laps:
            return False
        if operand.tensor.shape != result.tensor.shape:
            return False
        previous = widen(take(operand.tensor, op.sampled))
        return 2 * rms(actual - previous) <= rms(previous)

    return any(map(is_near, carriers(op, result)))
