"""An autocast region is on the wrong device, serves stale weights, or is lost in a recomputation."""

import dataclasses
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

from mezzo.doctor.detector import Detector, Marks, dtype_name, percent
from mezzo.doctor.findings import Fault
from mezzo.doctor.fixes import Fix
from mezzo.doctor.record import samples
from mezzo.doctor.record.ops import Op, Operand
from mezzo.doctor.record.recorder import Recorder
from mezzo.doctor.record.regions import Region
from mezzo.doctor.record.sites import Phase, Site
from mezzo.doctor.record.traces import Trace, Way
from mezzo.kernels.operands import HALF

_AROUND_FORWARD = """for batch in loader:
    with torch.autocast({device!r}, {dtype}):
        loss = model(batch)
    loss.backward()
    optimizer.step()"""
_CUSTOM = """@staticmethod
@torch.amp.custom_fwd(device_type={device!r})
def forward(ctx, *inputs): ...

@staticmethod
@torch.amp.custom_bwd(device_type={device!r})
def backward(ctx, *grads): ..."""


@dataclasses.dataclass(frozen=True)
class _Copy:
    """The 16-bit copy of a weight that autocast keeps until its outermost region ends."""

    weight: "weakref.ref[Tensor]"
    trace: Trace
    outermost: Region


class AutocastMisuse(Detector):
    kind = "autocast-misuse"

    def __init__(self, record: Recorder) -> None:
        super().__init__(record)
        self._copies = Marks[_Copy]()
        self._faults: dict[Site, Fault] = {}
        self._elsewhere: dict[Site, Fault] = {}
        self._served: set[Site] = set()

    def see(self, op: Op) -> None:
        if op.region is not None and op.operands and op.results:
            origin, source = op.results[0].trace.origin, op.operands[0]
            if op.is_cast and source.trace.weight and origin is not None and origin.way is Way.AUTOCAST:
                copy = _Copy(weakref.ref(source.live), source.trace, op.region.outwards()[-1])
                self._copies.put(op.results[0].trace, copy)
            elif op.site.phase is Phase.FORWARD:
                for operand in op.read:
                    self._see_copy(op, op.region, operand)
        if op.signature.product:
            self._see_product(op, "warning")

    def see_failure(self, op: Op, error: Exception) -> None:
        if len({operand.tensor.dtype for operand in op.operands if operand.tensor.is_floating_point()}) > 1:
            self._see_product(op, "error")

    def faults(self, crash: BaseException | None) -> Iterator[Fault]:
        yield from self._faults.values()
        yield from (fault for site, fault in self._elsewhere.items() if site not in self._served)

    def _see_copy(self, op: Op, region: Region, operand: Operand) -> None:
        copy = self._copies.on(operand.trace)
        if copy is None or (weight := copy.weight()) is None or self.record.traces.of(weight) is copy.trace:
            return
        outermost, cached = copy.outermost, samples.memory_of(operand.live)
        if outermost is not region.outwards()[-1] or outermost.site in self._faults or len(cached) != weight.numel():
            return
        fresh = samples.memory_of(weight.detach().to(cached.dtype))
        if changed := int((fresh != cached).sum()):
            message = (
                f"autocast keeps its {dtype_name(cached.dtype)} copy of each weight until this region ends, so forward "
                f"never sees an update made inside it. {percent(changed / len(cached))} of one copy's "
                f"{len(cached):,} values were out of date when it was used again."
            )
            code = _AROUND_FORWARD.format(device=weight.device.type, dtype=cached.dtype)
            fix = Fix("Open the region around each forward pass alone.", code)
            self._faults[outermost.site] = Fault(outermost.site, message, fix, damage=op.site)

    def _see_product(self, op: Op, severity: str) -> None:
        site, first = op.site, op.operands[0].tensor
        device, regions = first.device.type, op.region.outwards() if op.region else []
        self._served.update(region.site for region in regions if region.device == device)
        own = next((region for region in regions if region.device == device), None)
        failed = severity == "error"
        for region in regions[: regions.index(own) if own else None]:
            if region.asked and own is None and (failed or first.dtype not in HALF):
                effect = "it does nothing, and " + ("operands of two dtypes meet" if failed else "products run in fp32")
            elif not region.asked and own is not None and own.enabled and first.dtype in HALF:
                effect = f"it does not turn autocast off, and products run in {dtype_name(first.dtype)}"
            else:
                continue
            message = f"this region is for {region.device}, but the tensors are on {device}, so {effect}."
            setting = f"dtype={region.dtype}" if region.asked else "enabled=False"
            fix = Fix("Name the device that the tensors are on.", f"torch.autocast(x.device.type, {setting})")
            if failed or region.site not in self._elsewhere:
                self._elsewhere[region.site] = Fault(
                    region.site, message, fix, "error" if failed else "warning", damage=site
                )
        if (fault := self._outside_its_region(op, own, failed)) is not None:
            self._faults.setdefault(fault.site, fault)

    def _outside_its_region(self, op: Op, own: Region | None, failed: bool) -> Fault | None:
        site, forward, first = op.site, op.site.forward, op.operands[0].tensor
        device = first.device.type
        if own is None and forward is not None and forward.autocast and site.places != forward.places:
            if failed or (site.phase is Phase.RECOMPUTATION and first.dtype is torch.float32):
                effect = "operands of two dtypes meet" if failed else "the gradient is that of another function"
                message = f"autocast is off, though it was on in forward, so {effect}."
                fix = Fix("Have backward restore forward's autocast.", _CUSTOM.format(device=device))
                return Fault(site, message, fix, "error" if failed else "warning", cause=forward, damage=site)
        call = self.record.sites.backward_call
        if own is not None and call is not None and forward is not None and site.phase is Phase.BACKWARD:
            if forward.op in ("mm", "addmm", "bmm") and forward.dtype is torch.float32 and first.dtype in HALF:
                message = f"backward runs inside autocast, which lowers to {dtype_name(first.dtype)} a product that forward kept in fp32."
                return Fault(call, message, Fix("Call backward after the region has ended."), damage=forward)
        elsewhere = (region.lowering(device) for region in self.record.regions.by_thread.values())
        if failed and op.region is None and (region := next(filter(None, elsewhere), None)) is not None:
            message = "autocast holds only in the thread that entered it, so operands of two dtypes meet in this one."
            fix = Fix("Enter it in the thread too.", f"with torch.autocast({device!r}, {region.dtype}):")
            return Fault(site, message, fix, "error", cause=region.site, damage=site)
        return None
