"""A GradScaler's calls are missing, repeated or out of order.

The scale is followed from the loss into every gradient, like a unit. A gradient must carry it exactly once when the
scaler divides it out, and not at all when it is clipped or applied.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from mezzo.doctor import fixes
from mezzo.doctor.detector import Detector, Marks
from mezzo.doctor.findings import Fault
from mezzo.doctor.fixes import Fix
from mezzo.doctor.record.ops import Op, Operand
from mezzo.doctor.record.recorder import Recorder, is_readable
from mezzo.doctor.record.sites import Phase, Site
from mezzo.kernels.operands import tensors_in
from mezzo.launch.patches import Patch, around
from mezzo.launch.places import Place

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_ORDER = """scaler.scale(loss).backward()  # For each micro-batch.
scaler.unscale_(optimizer)  # Then once for each step: only if you clip or read gradients.
scaler.step(optimizer)
scaler.update()"""
_IN_ORDER = Fix("Make the calls in this order.", _ORDER)


@dataclasses.dataclass(frozen=True)
class _Unit:
    scale: float
    """What the values are multiplied by: 1 for nothing, and NaN once the script has divided by something like it."""
    lack: Fault | None = None
    """For a gradient with no scale: the fault, should the scaler divide it all the same."""
    harm: Fault | None = None
    """What was done to it that is a fault if it goes on to a step."""
    is_gradient: bool = False
    is_the_scale: bool = False
    unscaled_in_step: int | None = None


class ScalerMisuse(Detector):
    kind = "scaler-misuse"

    def __init__(self, record: Recorder) -> None:
        super().__init__(record)
        self._units = Marks[_Unit]()
        self._faults: dict[Site, Fault] = {}
        self._calls: list[str] = []
        self._last: dict[str, Site] = {}
        self._factors: dict[Site, float] = {}
        self._scale = 1.0
        self._steps = 0
        self._is_active = self._has_read_gradients = False

    def patches(self) -> list[Patch]:
        names = ("scale", "unscale_", "step", "update", "get_scale")
        calls = [around(GradScaler, name, functools.partial(self._call, name)) for name in names]
        return [*calls, around(BackwardCFunction, "apply", self._custom_backward)]

    def see_step(self, optimizer: Optimizer, call: Site) -> None:
        self._steps += 1

    def see(self, op: Op) -> None:
        if not self._is_active or (self._calls and op.name != _UNSCALE and self._calls[-1] != "scale"):
            return
        if op.name == _UNSCALE:
            unit = self._unscale(op)
        elif self._calls:
            unit = self._scale_loss(op) if op.name == "mul" else None
        else:
            unit = self._backward(op) if op.site.phase is Phase.BACKWARD else self._elsewhere(op)
        for result in op.results[:1] if op.name == _UNSCALE else op.results:
            if unit is not None and not result.trace.weight:
                self._units.put(result.trace, unit)

    def faults(self, crash: BaseException | None) -> Iterator[Fault]:
        yield from self._faults.values()

    def _call(self, name: str, original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not (self.record.is_on and scaler.is_enabled()):
            return original(scaler, *args, **kwargs)
        with self.record.aside(name):
            site = self._last[name] = self.record.sites.here(name)
            self._is_active = True
            self._scale = scaler._init_scale if scaler._scale is None else scaler._scale.item()
            self._has_read_gradients &= name != "update"
        self._calls.append(name)
        try:
            return original(scaler, *args, **kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            with self.record.aside(name):
                self._see_refusal(site, error, [*args, *kwargs.values()])
            raise
        finally:
            self._calls.pop()

    def _see_refusal(self, site: Site, error: Exception, arguments: list[Any]) -> None:
        entry = error.__traceback__
        while entry is not None and entry.tb_next is not None:
            entry = entry.tb_next
        if entry is None or entry.tb_frame.f_globals is not vars(torch.amp.grad_scaler):
            return
        fault = Fault(site, f"the scaler refuses this call: “{str(error)[:200]}”", _IN_ORDER, "error")
        weights = [p for a in arguments if isinstance(a, Optimizer) for g in a.param_groups for p in g["params"]]
        halves = [p for p in weights if p.grad is not None and p.dtype is torch.float16]
        if halves and "FP16" in str(error) and (origin := self.record.trace_of(halves[0]).origin) is not None:
            message = f"{len(halves)} trained weights become fp16 here, and a scaler refuses fp16 gradients: “{error}”"
            code = "for weight in model.parameters():\n    if weight.requires_grad:\n        weight.data = weight.data.float()"
            fault = Fault(origin.site, message, Fix("Keep trained weights in fp32.", code), "error", damage=site)
        self._faults[fault.site] = fault

    def _scale_loss(self, op: Op) -> _Unit:
        loss, scale = op.operands
        self._units.put(scale.trace, _Unit(self._scale, is_the_scale=True))
        if (unit := self._units.on(loss.trace)) is not None and unit.scale > 1 and unit.is_gradient:
            site = self._last.get("backward", op.site)
            message = (
                f"these gradients carry the scale of {unit.scale:g}, and go into a loss without being divided by it."
            )
            fix = Fix("Divide them first.", "grads = [grad / scaler.get_scale() for grad in grads]")
            self._faults.setdefault(site, Fault(site, message, fix, damage=op.site))
        elif unit is not None and unit.scale > 1:
            message = f"this loss already carries the scale of {unit.scale:g}, which is divided out only once."
            fault = Fault(op.site, message, Fix("Scale the total loss, once."), cause=loss.trace.site)
            self._faults.setdefault(op.site, fault)
        return _Unit(self._scale)

    def see_backward(self, call: Site) -> None:
        self._last["backward"] = call

    def _backward(self, op: Op) -> _Unit:
        units = [unit for operand in op.read if (unit := self._units.on(operand.trace)) is not None]
        unit = max(units, key=lambda unit: (unit.scale > 1, unit.is_the_scale, unit.harm is not None), default=None)
        if unit is None or (unit.scale == 1 and not unit.is_gradient):
            call = self._last.get("backward", op.site)
            message = "this backward pass is of an unscaled loss, yet the scaler divides its gradients by the scale."
            return _Unit(1.0, Fault(call, message, _IN_ORDER), is_gradient=True)
        harm = unit.harm or (self._mixed(op, unit) if op.name == "add" and unit.scale > 1 else None)
        return _Unit(unit.scale, unit.lack, harm, is_gradient=True)

    def _mixed(self, op: Op, scaled: _Unit) -> Fault | None:
        """The fault, if this sum has a term that lacks the scale of the other."""
        for operand in op.read:
            unit = self._units.on(operand.trace)
            if (
                unit is not None and (unit.scale == scaled.scale or math.isnan(unit.scale))
            ) or not operand.tensor.any():
                continue
            if unit is not None and unit.scale > 1 and "update" in self._last:
                message = f"the scale changes from {unit.scale:g} to {self._scale:g} while gradients are being summed."
                return Fault(self._last["update"], message, _IN_ORDER)
            if unit is not None and unit.unscaled_in_step not in (None, self._steps):
                return None  # Left over from an earlier step, which is no fault of the scaler's.
            if unit is not None and unit.lack is not None:
                return unit.lack
            message = (
                f"a term with no scale is added to gradients that carry {scaled.scale:g}, and is then divided by it."
            )
            return Fault(op.site, message, _unscale_first(op.site))
        return None

    def _elsewhere(self, op: Op) -> _Unit | None:
        """An op of the script's own, between backward and the step."""
        carriers = [(o, unit) for o in op.read if (unit := self._units.on(o.trace)) is not None and unit.scale != 1]
        if not carriers:
            return self._units.first(op.read) if op.signature.near and op.site.phase is not Phase.STEP else None
        operand, unit = max(carriers, key=lambda carrier: carrier[0].tensor.numel())
        if math.isnan(unit.scale):
            return unit
        self._has_read_gradients |= unit.is_gradient and op.name == "_local_scalar_dense"
        factor = _factor(op, operand)
        if "get_scale" in self._last and op.site.phase is not Phase.STEP and factor <= unit.scale**-0.5:
            if not math.isclose(factor * unit.scale, 1, rel_tol=1e-4):
                return dataclasses.replace(
                    unit, scale=math.nan, harm=unit.harm or self._clipped(op, operand, unit, factor)
                )
            message = f"gradients are divided by the scale of {unit.scale:g} here, and again by the scaler."
            return _Unit(1.0, Fault(op.site, message, _IN_ORDER), unit.harm, unit.is_gradient)
        if unit.is_gradient and any(result.trace.weight and result.before for result in op.results):
            message = f"weights are stepped with gradients that still carry the scale of {unit.scale:g}."
            self._faults.setdefault(op.site, Fault(op.site, message, _IN_ORDER))
        if unit.is_gradient and unit.harm is None and op.site.phase is not Phase.STEP:
            harm = self._mixed(op, unit) if op.name in ("add", "sub") else self._clipped(op, operand, unit, factor)
            return dataclasses.replace(unit, harm=harm)
        return unit

    def _clipped(self, op: Op, gradient: Operand, unit: _Unit, factor: float) -> Fault | None:
        """A limit that was multiplied by the scale is sound, and lies far above the scale's root."""
        if op.name in ("mul", "div") and factor < 0.99:
            varies = self._factors.setdefault(op.site, factor) != factor and self._has_read_gradients
            is_from_norm = any(o is not gradient and self._units.on(o.trace) for o in op.read) or varies
            limit = float(op.results[0].tensor.float().norm()) if is_from_norm and "get_scale" in self._last else 0.0
            if not is_from_norm or (limit > math.sqrt(unit.scale) / 8):
                return None
            effect = f"multiplies them by {factor:.2g}"
        elif (
            op.name.startswith("clamp") and op.scalars and (limit := max(map(abs, op.scalars))) < math.sqrt(unit.scale)
        ):
            effect = f"holds them to {limit / unit.scale:.2g} in true units"
        else:
            return None
        message = f"gradients are clipped while they carry the scale of {unit.scale:g}, which {effect}."
        return Fault(op.site, message, _unscale_first(op.site))

    def _unscale(self, op: Op) -> _Unit:
        gradient = op.operands[0]
        unit = self._units.on(gradient.trace)
        if unit is not None and self._scale > 1 and unit.unscaled_in_step in (None, self._steps):
            fault = unit.harm or (unit.lack if unit.scale == 1 else None)
            if fault is None and unit.scale > 1 and unit.scale != self._scale and "update" in self._last:
                message = f"the scale changes from {unit.scale:g} to {self._scale:g} between backward and this step."
                fault = Fault(self._last["update"], message, _IN_ORDER)
            if fault is not None and gradient.live.any():
                self._faults.setdefault(fault.site, dataclasses.replace(fault, damage=op.site))
        message = (
            f"gradients are unscaled here before they are complete, so that part is divided by {self._scale:g} twice."
        )
        return _Unit(1.0, Fault(op.site, message, _IN_ORDER), None, True, unscaled_in_step=self._steps)

    def _custom_backward(self, original: Callable[..., Any], node: Any, *grads: Any) -> Any:
        returned = original(node, *grads)
        if self._is_active and self.record.is_on:
            with self.record.aside("a custom backward"):
                self._see_returned(node._forward_cls.backward, grads, returned)
        return returned

    def _see_returned(self, backward: Any, grads: tuple[Any, ...], returned: Any) -> None:
        def scale_of(tensor: Tensor) -> float:
            unit = self._units.on(self.record.trace_of(tensor))
            return 1.0 if unit is None else unit.scale

        scale = max(map(scale_of, filter(is_readable, tensors_in(grads, {}))), default=1.0)
        for tensor in filter(is_readable, tensors_in((returned,), {})):
            if scale > 1 and scale_of(tensor) == 1:
                call = self.record.sites.here("backward")
                code = getattr(backward, "__wrapped__", backward).__code__
                last_line = max(line for _, _, line in code.co_lines() if line is not None)
                site = dataclasses.replace(call, places=(Place(code.co_filename, last_line), *call.places))
                message = (
                    f"this gradient ignores the incoming one, so it lacks the scale of {scale:g} and is divided by it."
                )
                fix = Fix("Multiply it by the incoming gradient.", "return gradient * grad_output")
                fault = self._faults.get(call) or Fault(site, message, fix)
                self._units.put(self.record.trace_of(tensor), _Unit(1.0, fault, is_gradient=True))


def _factor(op: Op, carrier: Operand) -> float:
    """The least that this op multiplies `carrier` by."""
    if op.name not in ("mul", "div"):
        return abs(op.argument("alpha", 1)) if carrier is not op.read[0] else 1.0
    others = [operand.tensor.abs() for operand in op.read if operand is not carrier and operand.tensor.numel()]
    if op.name == "mul":
        return float(others[0].min()) if others else abs([*op.scalars, 1][0])
    divisor = float(others[0].max()) if others else abs([*op.scalars, 1][0])
    return 1 / divisor if divisor and carrier is op.read[0] else 1.0


def _unscale_first(site: Site) -> Fix:
    return Fix("Unscale first.", fixes.before_line(site, "scaler.unscale_(optimizer)"))
