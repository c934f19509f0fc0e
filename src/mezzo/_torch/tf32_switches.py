"""PyTorch's switches for how exactly fp32 matmuls are computed.

There are two APIs for them, and reading the older raises once the newer disagrees with it. So both are set,
and both are put back.

By torch 2.13, cuDNN's switches start at a default that follows the broader ones, and is TF32 while those are unset.
Only later releases can set that value again. In the others, this module stands in for it once a region has replaced it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from mezzo._torch.shared_setting import SharedSetting

Value = TypeVar("Value")

Switch = tuple[str, str]
"""A backend and an op."""

_SWITCHES: dict[str, tuple[Switch, ...]] = {
    "cuda": (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")),
    "cpu": (("mkldnn", "matmul"), ("mkldnn", "conv"), ("mkldnn", "rnn")),
}
_get: Any = torch._C._get_fp32_precision_getter
_set: Any = torch._C._set_fp32_precision_setter
# With these options a switch is read and set as it is stored, whatever it inherits.
_RAW = {"raw": True} if hasattr(torch.backends, "_get_fp32_precision_state") else {}


def already_set(device_type: str, tf32: bool) -> bool:
    wanted = ("tf32",) if tf32 else ("ieee", "none")
    return all(_get(*switch) in wanted for switch in _SWITCHES.get(device_type, ()))


def _apply(request: tuple[str, bool]) -> Callable[[], None]:
    device_type, tf32 = request
    if already_set(device_type, tf32):
        return lambda: None
    cuda = device_type == "cuda"
    # The older API's matmul switch sets the newer one's for both devices.
    switches = {("cuda", "matmul"), ("mkldnn", "matmul"), *_SWITCHES[device_type]}
    before = {switch: _get(*switch, **_RAW) for switch in switches}
    matmul = _read_older(torch.get_float32_matmul_precision, "highest")
    cudnn = _read_older(torch._C._get_cudnn_allow_tf32, True)
    at_default = _at_default() if cuda and not _RAW else set()
    defaults = set(at_default) if cudnn else set()
    at_default.clear()

    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    if cuda:
        torch._C._set_cudnn_allow_tf32(tf32)
    for switch in _SWITCHES[device_type]:
        _set(*switch, "tf32" if tf32 else "ieee")

    def undo() -> None:
        torch.set_float32_matmul_precision(matmul)
        if cuda:
            torch._C._set_cudnn_allow_tf32(cudnn)
        for switch, value in before.items():
            # A value that was inherited from a broader switch should go on following it.
            _set(*switch, "none")
            if _get(*switch, **_RAW) != value:
                _set(*switch, value, **_RAW)
        at_default.update(defaults)

    return undo


@functools.cache
def _at_default() -> set[Switch]:
    """Those that the user has left at that default. The first call must come before any is replaced."""
    broadest = _get("generic", "all")
    _set("generic", "all", "none")
    broad = _get("cuda", "all")
    _set("cuda", "all", "ieee")
    following = {switch for switch in _SWITCHES["cuda"] if _get(*switch) == "ieee"}
    _set("cuda", "all", "none")
    found = {switch for switch in following if _get(*switch) == "tf32"}
    _set("cuda", "all", broad)
    _set("generic", "all", broadest)
    if found:
        torch._C._set_fp32_precision_setter = _set_for_user  # type: ignore[assignment]
    return found


def _set_for_user(backend: str, op: str, precision: str) -> None:
    at_default = _at_default()
    if not _read_older(torch._C._get_cudnn_allow_tf32, True):  # The user has turned them off by the older API.
        at_default.clear()
    _set(backend, op, precision)
    at_default.discard((backend, op))
    for switch in at_default:
        _set(*switch, "none")
        if _get(*switch) == "none":
            _set(*switch, "tf32")


def _read_older(read: Callable[[], Value], default: Value) -> Value:
    try:
        return read()
    except RuntimeError:  # Only the newer API was used, so the older is still at its default.
        return default


setting = SharedSetting(_apply)
