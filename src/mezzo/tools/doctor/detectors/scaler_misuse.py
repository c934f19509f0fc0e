"""A GradScaler's calls are missing, repeated or out of order. `scale_flow.py` follows what they do to gradients."""

import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import BackwardCFunction
from torch.optim import Optimizer

from mezzo.engine.optim.borrowing import parameters_of
from mezzo.kernels.operands import tensors_in
from mezzo.tools.doctor.detector import Detector
from mezzo.tools.doctor.findings import Fault
from mezzo.tools.doctor.fixes import Fix
from mezzo.tools.doctor.record.ops import Op
from mezzo.tools.doctor.record.recorder import Recorder, is_readable
from mezzo.tools.doctor.record.sites import Phase, Site
from mezzo.tools.doctor.scale_flow import IN_ORDER, ScaleFlow, Unit
from mezzo.tools.script.patches import Patch, around
from mezzo.tools.script.places import Place

_UNSCALE = "_amp_foreach_non_finite_check_and_unscale"
_WIDEN_TRAINED = """for weight in model.parameters():
    if weight.requires_grad:
        weight.data = weight.data.float()"""


class ScalerMisuse(Detector):
    kind = "scaler-misuse"

    def __init__(self, record: Recorder) -> None:
        super().__init__(record)
        self._flow = ScaleFlow()
        self._open_calls: list[str] = []
        self._has_scaler = False

    def patches(self) -> list[Patch]:
        names = ("scale", "unscale_", "step", "update", "get_scale")
        calls = [around(GradScaler, name, functools.partial(self._call, name)) for name in names]
        return [*calls, around(BackwardCFunction, "apply", self._custom_backward)]

    def see_backward(self, call: Site) -> None:
        self._flow.last["backward"] = call

    def see_step(self, optimizer: Optimizer, call: Site) -> None:
        self._flow.steps += 1

    def see(self, op: Op) -> None:
        if not self._has_scaler:
            return
        unit: Unit | None = None
        if op.name == _UNSCALE:
            unit = self._flow.unscale(op)
        elif not self._open_calls:
            unit = self._flow.backward(op) if op.site.phase is Phase.BACKWARD else self._flow.elsewhere(op)
        elif self._open_calls[-1] == "scale" and op.name == "mul":
            unit = self._flow.scale_loss(op)
        for result in op.results[:1] if op.name == _UNSCALE else op.results:
            if unit is not None and not result.trace.weight:
                self._flow.units.put(result.trace, unit)

    def faults(self, crash: BaseException | None) -> Iterator[Fault]:
        yield from self._flow.faults.values()

    def _call(self, name: str, original: Callable[..., Any], scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not (self.record.is_on and scaler.is_enabled()):
            return original(scaler, *args, **kwargs)
        with self.record.aside(name):
            self._has_scaler = True
            self._flow.last[name] = self.record.sites.here(name)
            self._flow.scale = scaler._init_scale if scaler._scale is None else scaler._scale.item()
            self._flow.has_read_gradients &= name != "update"
        self._open_calls.append(name)
        try:
            return original(scaler, *args, **kwargs)
        except (RuntimeError, ValueError, AssertionError) as error:
            with self.record.aside(name):
                self._see_refusal(self._flow.last[name], error, [*args, *kwargs.values()])
            raise
        finally:
            self._open_calls.pop()

    def _see_refusal(self, site: Site, error: Exception, arguments: list[Any]) -> None:
        *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
        if raiser.f_globals is not vars(torch.amp.grad_scaler):
            return
        fault = Fault(site, f'the scaler refuses this call: "{str(error)[:200]}"', IN_ORDER, "error")
        weights = [p for a in arguments if isinstance(a, Optimizer) for p in parameters_of(a)]
        halves = [weight for weight in weights if weight.grad is not None and weight.dtype is torch.float16]
        if halves and "FP16" in str(error) and (origin := self.record.trace_of(halves[0]).origin) is not None:
            message = f'trained weights become fp16 here, {len(halves)} tensors in all, and the scaler says: "{error}"'
            fault = Fault(origin.site, message, Fix("Keep them in fp32.", _WIDEN_TRAINED), "error", damage=site)
        self._flow.faults[fault.site] = fault

    def _custom_backward(self, original: Callable[..., Any], node: Any, *grads: Any) -> Any:
        returned = original(node, *grads)
        if self._has_scaler and self.record.is_on:
            with self.record.aside("a custom backward"):
                self._see_returned(node._get_user_fn(), tensors_in(grads, {}), tensors_in((returned,), {}))
        return returned

    def _see_returned(self, backward: Any, incoming: list[Tensor], returned: list[Tensor]) -> None:
        def scale_of(tensor: Tensor) -> float:
            return (self._flow.units.on(self.record.trace_of(tensor)) or Unit(1.0)).scale

        scale = max(map(scale_of, filter(is_readable, incoming)), default=1.0)
        for tensor in filter(is_readable, returned):
            if scale > 1 and scale_of(tensor) == 1:
                message = (
                    f"this gradient ignores the incoming one, so it lacks the scale of {scale:g} that is divided out."
                )
                fix = Fix("Multiply it by the incoming gradient.", "return gradient * grad_output")
                unit = Unit(1.0, True, lack=Fault(self._return_site(backward), message, fix))
                self._flow.units.put(self.record.trace_of(tensor), unit)

    def _return_site(self, backward: Any) -> Site:
        call, code = self.record.sites.here("backward"), getattr(backward, "__wrapped__", backward).__code__
        if call.places[:1] != (last := (Place(code.co_filename, max(line or 0 for *_, line in code.co_lines())),)):
            call.places = (*last, *call.places)
        return call
