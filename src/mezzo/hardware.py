"""Which devices this machine has, and which number formats each multiplies natively."""

import enum
import functools
import os
import platform
from contextvars import ContextVar

import torch

from mezzo.errors import UsageError


class Format(enum.StrEnum):
    """A format that matmuls can run in."""

    FP32 = "fp32"
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "fp16"
    FP8 = "fp8"

    @classmethod
    def of(cls, dtype: torch.dtype, tf32: bool = False) -> "Format":
        return {torch.bfloat16: cls.BF16, torch.float16: cls.FP16}.get(dtype, cls.TF32 if tf32 else cls.FP32)


sizing_for_cuda: ContextVar[bool] = ContextVar("sizing_for_cuda", default=False)
"""While a prediction of memory sets this, CPU tensors that have no values stand for a CUDA device's."""


def routes_of(device: torch.device) -> str:
    """The type of device whose routes the tensors on this one take."""
    return "cuda" if device.type == "cpu" and sizing_for_cuda.get() else device.type


def devices() -> list[torch.device]:
    """Every device that mezzo can use here, fastest first."""
    cuda = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    mps = range(1 if torch.backends.mps.is_available() else 0)
    return [
        *(torch.device("cuda", i) for i in cuda),
        *(torch.device("mps", i) for i in mps),
        torch.device("cpu"),
    ]


def find_device(request: str | torch.device) -> torch.device:
    """Resolve "auto" or a device's name to a device that exists, with its index."""
    present = devices()
    choices = ", ".join(["auto", *map(str, present)])
    name = str(request).strip().lower()
    try:
        device = torch.device(present[0].type if name == "auto" else name)
    except RuntimeError:
        raise UsageError(f"Unknown device {name[:80]!r}. Use one of {choices}.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.index is None:
        current = torch.cuda.current_device() if device.type == present[0].type == "cuda" else 0
        device = torch.device(device.type, current)
    if device not in present:
        raise UsageError(f"The device {name!r} is not available on this machine. Use one of {choices}.")
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU"
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def native_formats(device: torch.device) -> frozenset[Format]:
    """The formats that `device` multiplies natively."""
    if routes_of(device) != device.type:
        # With no GPU to ask, it is a recent one.
        return native_formats(find_device("cuda")) if torch.cuda.is_available() else frozenset(Format)
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        ampere = capability >= (8, 0)
        ada = capability >= (8, 9)
        amd = torch.version.hip is not None
        supported = {
            Format.FP16: True,
            Format.BF16: ampere,
            Format.TF32: ampere and not amd,
            Format.FP8: ada and not amd,
        }
    elif device.type == "mps":
        supported = {Format.FP16: True, Format.BF16: torch.backends.mps.is_macos_or_newer(14, 0)}
    else:
        features = cpu_features()
        supported = {
            Format.BF16: bool(features & {"avx512_bf16", "amx_bf16", "bf16"}),
            # AVX-512 FP16 alone is left out: matmuls widen to fp32 there, so they gain nothing.
            Format.FP16: "amx_fp16" in features,
        }
    return frozenset({Format.FP32, *(name for name, present in supported.items() if present)})


@functools.cache
def cpu_features() -> frozenset[str]:
    """The CPU's instruction sets, less those that the environment forbids PyTorch's kernels to use."""
    features = {name for name, value in torch.cpu.get_capabilities().items() if value is True}
    if not torch.backends.mkldnn.is_available():
        features.discard("bf16")  # On Arm, only oneDNN's matmuls use these instructions.
    cap = (os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA") or "").upper()
    if cap.startswith(("SSE", "AVX2")) or cap == "AVX":
        hidden: tuple[str, ...] = ("avx512", "avx10", "amx")
    elif cap in ("AVX512_CORE", "AVX512_CORE_VNNI"):
        hidden = ("avx512_bf16", "avx512_fp16", "avx10", "amx")
    elif cap in ("AVX512_CORE_BF16", "AVX512_CORE_FP16"):
        hidden = ("amx",)
    else:
        hidden = ()
    return frozenset(name for name in features if not name.startswith(hidden))


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being recorded, which cannot hold a wait."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
