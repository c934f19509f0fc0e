"""PyTorch's switches for how exactly fp32 matmuls are computed.

There are two APIs for them, and reading the older raises once the newer disagrees with it. So both are set,
and both are put back.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import backends

from mezzo._torch.shared_setting import SharedSetting

Value = TypeVar("Value")

_SWITCHES: dict[str, tuple[Any, ...]] = {
    "cuda": (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn),  # type: ignore[attr-defined]
    "cpu": (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),  # type: ignore[attr-defined]
}


def already_set(device_type: str, tf32: bool) -> bool:
    wanted = ("tf32",) if tf32 else ("ieee", "none")
    return all(switch.fp32_precision in wanted for switch in _SWITCHES.get(device_type, ()))


def _apply(request: tuple[str, bool]) -> Callable[[], None]:
    device_type, tf32 = request
    if already_set(device_type, tf32):
        return lambda: None
    cuda = device_type == "cuda"
    # The older API's matmul switch sets the newer one's for both devices.
    switches = {backends.cuda.matmul, _SWITCHES["cpu"][0], *_SWITCHES[device_type]}
    before = {switch: switch.fp32_precision for switch in switches}
    matmul = _read_older(torch.get_float32_matmul_precision, "highest")
    cudnn = _read_older(lambda: backends.cudnn.allow_tf32, True)

    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    if cuda:
        backends.cudnn.allow_tf32 = tf32
    for switch in _SWITCHES[device_type]:
        switch.fp32_precision = "tf32" if tf32 else "ieee"

    def undo() -> None:
        torch.set_float32_matmul_precision(matmul)
        if cuda:
            backends.cudnn.allow_tf32 = cudnn
        for switch, value in before.items():
            # A value that was inherited from a broader switch should go on following it.
            switch.fp32_precision = "none"
            if switch.fp32_precision != value:
                switch.fp32_precision = value

    return undo


def _read_older(read: Callable[[], Value], default: Value) -> Value:
    try:
        return read()
    except RuntimeError:  # Only the newer API was used, so the older is still at its default.
        return default


setting = SharedSetting(_apply)
