"""A finite value becomes inf or NaN through a 16-bit range."""

import dataclasses
import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from mezzo.doctor import fixes, measures
from mezzo.doctor.detector import Detector, Marks, dtype_name, op_name
from mezzo.doctor.findings import Fault
from mezzo.doctor.fixes import Fix
from mezzo.doctor.record.ops import Op, Result, is_finite
from mezzo.doctor.record.recorder import Recorder
from mezzo.doctor.record.sites import Phase, Site
from mezzo.doctor.record.traces import Source
from mezzo.launch.script import chain

# A scaler that halves on every overflow has found its level long before this many passes at one scale.
_HOPELESS_PASSES = 20
_MASK_LEVEL = 3e4
_MASKING = ("add", "sub", "rsub", "mul", "_to_copy", "copy", "masked_fill", "where", "full", "full_like", "fill")
_TOO_LARGE = re.compile(r"cannot be converted to type (at|c10)::(Half|BFloat16) without overflow")
_REFUSED = "_mezzo_overflow"


@dataclasses.dataclass(eq=False)
class _Event:
    """The overflows at one site. A mask's and a scaler's are harmless unless they do some damage."""

    fault: Fault
    excuse: str | None
    damage: Site | None = None


class Overflow(Detector):
    kind = "overflow"

    def __init__(self, record: Recorder) -> None:
        super().__init__(record)
        self._events: dict[tuple[Site, str | None], _Event] = {}
        self._poles: dict[Site, Fault] = {}
        self._infinite = Marks[_Event | bool]()  # True for infinities that the script asked for.
        self._scale: float | None = None
        self._overflowed: _Event | None = None
        self._streak: tuple[float | None, int] = None, 0

    def see_backward(self, call: Site) -> None:
        self._streak = self._current_streak()
        self._scale = self._overflowed = None

    def see(self, op: Op) -> None:
        if self._scale is None and op.site.phase is Phase.BACKWARD:
            # However the loss was scaled, backward starts by multiplying by that scale.
            is_scaling = op.name == "mul" and bool(op.results) and op.results[0].tensor.numel() == 1
            self._scale = abs(op.results[0].tensor.item()) if is_scaling else 1.0
        marks = [mark for operand in op.read if (mark := self._infinite.on(operand.trace))]
        event = next((mark for mark in marks if isinstance(mark, _Event)), None)
        for result in op.results:
            is_watched = result.tensor.dtype is torch.float16 or event is not None or _narrows_a_constant(op, result)
            if is_watched and result.tensor.is_floating_point() and not result.trace.blank:
                if not is_finite(result.tensor):
                    is_new = not marks or (event is None and op.is_due())
                    self._infinite.put(result.trace, (is_new and self._new_event(op, result)) or event or True)
                    if event is not None and event.damage is None and _is_damage(event, result):
                        event.damage = op.site
        if op.site not in self._poles and (op.site, None) not in self._events and (count := measures.broken_count(op)):
            self._poles[op.site] = _pole(op, count)

    def see_failure(self, op: Op, error: Exception) -> None:
        if _TOO_LARGE.search(str(error)):
            vars(error)[_REFUSED] = _refused_constant(op.site, max(op.scalars, key=abs, default=None))

    def faults(self, crash: BaseException | None) -> Iterator[Fault]:
        yield from (vars(error)[_REFUSED] for error in chain(crash) if _REFUSED in vars(error))
        yield from self._poles.values()
        scale, passes = self._current_streak()
        if self._overflowed is not None and passes >= _HOPELESS_PASSES:
            also = f" It has done so in the last {passes} passes, and the loss scale stays at {scale:g}."
            fix = Fix("Lower the loss scale, or use one GradScaler for the whole run so that it can find a scale.")
            first, call = self._overflowed.fault, self.record.sites.backward_call
            yield Fault(call or first.site, f"in backward, {first.message}{also}", fix, "error", damage=first.site)
        for event in self._events.values():
            if event.excuse is None:
                yield event.fault
            elif event.damage is not None and event.excuse == "mask":
                also = " A row that is masked throughout then gives NaN."
                fix = Fix("Mask with a value that leaves room for sums.", "low = torch.finfo(dtype).min / 4")
                yield dataclasses.replace(event.fault, message=event.fault.message + also, fix=fix, damage=event.damage)
            elif event.damage is not None:
                also = " No check skips the step, so it reaches the weights."
                fix = Fix("Skip a step whose gradient is not finite.", "scaler.step(optimizer)\nscaler.update()")
                yield dataclasses.replace(event.fault, message=event.fault.message + also, fix=fix, damage=event.damage)

    def _current_streak(self) -> tuple[float | None, int]:
        scale, passes = self._streak
        return self._scale, 0 if self._overflowed is None else passes + 1 if scale == self._scale else 1

    def _new_event(self, op: Op, result: Result) -> _Event | None:
        is_probe = op.site.phase is Phase.BACKWARD and (self._scale or 1) > 1
        event = self._events.get((op.site, "scale" if is_probe else None))
        if event is None and (evidence := _evidence(op, result)) is not None:
            excuse = "scale" if is_probe else "mask" if _is_mask(op) else None
            event = self._events.get((op.site, excuse)) or _Event(_fault(op.site, evidence), excuse)
            self._events[op.site, excuse] = event
        if is_probe and self._overflowed is None:
            self._overflowed = event
        return event


def _evidence(op: Op, result: Result) -> str | None:
    """None if fp32 would not have been finite there either."""
    tensor, limit = result.tensor, torch.finfo(result.tensor.dtype).max
    lost, reached = ~tensor.isfinite(), ""
    if op.wide is not None:
        lost &= op.wide[result.position].isfinite()
        reached = f"reaches {op.wide[result.position].where(lost, 0).abs().max().item():.4g}, "
    elif not (
        op.read and all(map(_is_finite_operand, (o.tensor for o in op.read))) and all(map(math.isfinite, op.scalars))
    ):
        return None
    if not (count := int(lost.sum())):
        return None
    how_many = "it" if tensor.numel() == 1 else f"{count:,} of its {tensor.numel():,} values"
    return (
        f"{op_name(op.site)} {reached or 'goes '}past {dtype_name(tensor.dtype)}'s largest value of {limit:g}, "
        f"so {how_many} became infinite."
    )


def _is_finite_operand(tensor: Tensor) -> bool:
    return not tensor.is_floating_point() or not tensor.numel() or is_finite(tensor)


def _fault(site: Site, evidence: str) -> Fault:
    if site.phase is Phase.BACKWARD:
        fix = Fix("Divide the loss by a constant or take its mean, let a GradScaler find a scale, or use bf16.")
    else:
        fix = fixes.in_fp32(site, "this")
        fix = Fix(f"{fix.advice} Or use bf16, which has fp32's range.", fix.code)
    return Fault(site, evidence, fix, "error")


def _is_mask(op: Op) -> bool:
    """Whether the op applies one huge value in many places, where infinity means the same."""
    if op.name not in _MASKING or op.results[0].tensor.numel() == 1:
        return False
    if any(abs(scalar) >= _MASK_LEVEL for scalar in op.scalars):
        return op.name != "mul" or all(o.trace.source <= Source.COUNTED or _is_binary(o.tensor) for o in op.read)
    for operand in op.read:
        if operand.tensor.is_floating_point() and operand.trace.source is not Source.LEARNED:
            peak = operand.tensor.abs().max()
            if peak >= _MASK_LEVEL and (operand.tensor.numel() == 1 or (operand.tensor.abs() == peak).sum() > 1):
                return True
    return any(
        o.tensor.is_floating_point() and (o.tensor <= -_MASK_LEVEL).float().mean() > 0.05 and o.tensor.max() < 1e3
        for o in op.read
    )


def _is_binary(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _narrows_a_constant(op: Op, result: Result) -> bool:
    """fp32's largest value is just past bf16's, and masks are filled with it."""
    return result.tensor.dtype is torch.bfloat16 and result.trace.source <= Source.COUNTED and op.is_cast


def _is_damage(event: _Event, result: Result) -> bool:
    return bool(result.tensor.isnan().any()) if event.excuse == "mask" else result.trace.weight


def _pole(op: Op, count: int) -> Fault:
    cause = next((o.trace.drift.blame.site for o in reversed(op.read) if o.trace.drift is not None), op.site)
    message = f"{op_name(op.site)} gives {count:,} infinite or NaN values that are finite in fp32, as its operand was rounded."
    return Fault(op.site, message, fixes.in_fp32(cause, "the operand"), "error", cause=cause)


def _refused_constant(site: Site, value: float | None) -> Fault:
    message = (
        f"the constant {'' if value is None else f'{value:g} '}does not fit in 16 bits, so {op_name(site)} raises."
    )
    return Fault(site, message, Fix("Take the constant from the dtype.", "low = torch.finfo(x.dtype).min"), "error")
