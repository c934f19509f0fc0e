"""From what the user asked for to what runs on this machine, and why."""

import dataclasses
import functools
import os

import torch

from mezzo import hardware
from mezzo.casting import fp8
from mezzo.errors import UsageError, log, suggest
from mezzo.hardware import Format
from mezzo.kernels import attention
from mezzo.policy import PRESETS, Policy


@dataclasses.dataclass(frozen=True)
class Plan:
    policy: Policy
    device: torch.device
    chosen: bool
    """`auto` picked the preset."""

    @property
    def products(self) -> Format:
        return Format.of(self.policy.compute, self.policy.tf32)

    @property
    def native(self) -> bool:
        return self.products in hardware.native_formats(self.device)

    def describe(self) -> str:
        policy = self.policy
        rows = {"weights": self._weights(), "products": f"{self.products}, {self.route()}"}
        if policy.fp8:
            native = Format.FP8 in hardware.native_formats(self.device)
            rows["linear"] = f"fp8 through torchao, {'native' if native else 'emulated, as the device has no fp8 unit'}"
        if policy.moments is not torch.float32:
            rows["moments"] = (
                f"{'8-bit' if policy.moments.itemsize == 1 else Format.of(policy.moments)}, rounded stochastically"
            )
        if self.chosen:
            rows = {"auto": f"{policy.name} is the fastest that this device runs natively", **rows}
        if self.device.type == "cpu" and self.products is Format.BF16 and attention.supported():
            rows["attention"] = "mezzo's blocked kernel, with scores in fp32"
        rows["loss"] = "scaled, so that small gradients survive" if policy.scale_loss else "not scaled"
        title = f"{policy} on {self.device} ({hardware.device_name(self.device)}), one process"
        return "\n".join([title, *(f"  {name:<10}{text}" for name, text in rows.items())])

    def _weights(self) -> str:
        stored = Format.of(self.policy.weights)
        if not self.policy.trains:
            return f"{stored}, for inference only"
        if self.policy.remainder:
            return f"{stored}, with the other 16 bits kept for the optimiser"
        return stored if stored is Format.FP32 else f"{stored}, rounded stochastically"

    def route(self) -> str:
        if self.native:
            return "native"
        return f"rounded to {self.products} and multiplied in fp32, as the device has no {self.products} unit"


def make(precision: object, device: str | torch.device, strategy: str) -> Plan:
    asked = precision if isinstance(precision, Policy) else Policy.parse(precision)  # type: ignore[arg-type]
    found = hardware.find_device(device)
    _check_strategy(strategy)
    candidates = [Plan(PRESETS[name].replace(keep_fp32=asked.keep_fp32), found, True) for name in asked.candidates]
    plan = next((candidate for candidate in candidates if candidate.native), Plan(asked, found, False))
    if plan.policy.fp8:
        fp8.check_available(found)
        if Format.FP8 not in hardware.native_formats(found):
            _say_once(f"fp8 on {found} is emulated, as the device has no fp8 unit. Same values, no speed gain.")
    if not plan.native:
        if found.type == "mps" and plan.products is Format.BF16:
            raise UsageError("bf16 on mps needs macOS 14 or newer. Use fp16 or fp32, or the cpu.")
        _say_once(f"{plan.products} on {found}: products are {plan.route()}. Same values, no speed gain.")
    return plan


def _check_strategy(strategy: str) -> None:
    name = str(strategy).strip().lower()
    if name in ("ddp", "fsdp"):
        raise UsageError(f"The strategy {name!r} is not available in this release. Use 'single'.")
    if name not in ("auto", "single"):
        raise UsageError(f"Unknown strategy {strategy!r}.{suggest(name, ('auto', 'single'))} Use 'auto' or 'single'.")
    if name == "auto" and os.environ.get("WORLD_SIZE", "1") != "1":
        raise UsageError(
            "This is one of several processes, and this release cannot keep them in step. Start one process, or "
            "pass strategy='single' to let each train alone."
        )


@functools.cache
def _say_once(notice: str) -> None:
    log.warning(notice)
