"""From what the user asked for to what runs on this machine, and why."""

import dataclasses
import functools

import torch

from mezzo import hardware
from mezzo.distributed import joining
from mezzo.distributed.joining import Strategy
from mezzo.distributed.world import ALONE, World
from mezzo.engine import fp8
from mezzo.errors import UsageError, log
from mezzo.hardware import Format
from mezzo.kernels.cpu import attention, matmul
from mezzo.policy import PRESETS, UINT4, Policy


@dataclasses.dataclass(frozen=True)
class Plan:
    policy: Policy
    device: torch.device
    strategy: Strategy
    world: World
    chosen: bool
    """`auto` picked the preset."""

    @property
    def matmul_format(self) -> Format:
        return Format.of(self.policy.compute, self.policy.tf32)

    @property
    def native(self) -> bool:
        return self.matmul_format in hardware.native_formats(self.device)

    def describe(self) -> str:
        policy = self.policy
        rows = {"weights": self._weights(), "matmuls": f"{self.matmul_format}, {self.route()}"}
        if policy.fp8:
            native = Format.FP8 in hardware.native_formats(self.device)
            route = "native" if native else "emulated, as the device has no fp8 tensor cores"
            rows["linear"] = f"fp8 through torchao, {'rowwise' if policy.fp8_rowwise else 'tensorwise'}, {route}"
            rows["in fp8"] = fp8.describe_layers(policy)
        if policy.moments is not torch.float32:
            codes = {torch.uint8: "8-bit", UINT4: "4-bit"}
            rows["moments"] = f"{codes.get(policy.moments) or Format.of(policy.moments)}, rounded stochastically"
        if policy.frozen:
            tables = "" if policy.frozen == "int8" else ", and tables and the head in int8"
            rows["frozen"] = f"matrices in {policy.frozen}{tables}, with a scale for each 32 values"
        if policy.activations:
            rows["saved"] = "activations in int8, with a scale for each 32 values"
        if self.chosen:
            rows = {"auto": f"{policy.name} is the fastest that this device runs natively", **rows}
        if self.device.type == "cpu" and self.matmul_format is Format.BF16 and attention.supported():
            rows["attention"] = "mezzo's blocked kernel, with scores in fp32"
        rows["loss"] = "scaled, so that small gradients survive" if policy.scale_loss else "not scaled"
        processes = "one process"
        if self.strategy is not Strategy.SINGLE:
            processes = f"rank {self.world.rank} of {self.world.size}"
            held = "replicated, by DDP" if self.strategy is Strategy.DDP else "sharded, by FSDP2"
            rows["ranks"] = f"{held}, with gradients reduced in {Format.of(policy.reduce)}"
        title = f"{policy} on {self.device} ({hardware.device_name(self.device)}), {processes}"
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
        return (
            f"rounded to {self.matmul_format} and multiplied in fp32, as the device has no native {self.matmul_format}"
        )


def make(precision: object, device: str | torch.device, strategy: str) -> Plan:
    asked = precision if isinstance(precision, Policy) else Policy.parse(precision)  # type: ignore[arg-type]
    asked = asked._bare()
    chosen = Strategy.parse(strategy)
    found = hardware.find_device(device if chosen is Strategy.SINGLE else joining.own_device(device))
    place = found, chosen, ALONE if chosen is Strategy.SINGLE else joining.join(found)
    settings = {"keep_fp32": asked.keep_fp32, **asked._options}
    candidates = [Plan(PRESETS[name].replace(**settings), *place, True) for name in asked.candidates]
    plan = next((candidate for candidate in candidates if candidate.native), Plan(asked, *place, False))
    if plan.policy.fp8:
        fp8.check_available(found)
        if Format.FP8 not in hardware.native_formats(found):
            _say_once(f"fp8 on {found} is emulated, as the device has no fp8 tensor cores. Same values, no speed gain.")
    if not plan.native:
        if found.type == "mps" and plan.matmul_format is Format.BF16:
            raise UsageError("bf16 on mps needs macOS 14 or newer. Use fp16 or fp32, or the cpu.")
        _say_once(f"{plan.matmul_format} on {found}: matmuls are {plan.route()}. Same values, without the speed.")
    if found.type == "cpu":
        matmul.register_flops()
    return plan


@functools.cache
def _say_once(notice: str) -> None:
    log.warning(notice)
