"""What every part of a run shares: what was asked for, what has been changed, and where each thread stands."""

import dataclasses
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo.hardware import Format, native_formats
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy
from mezzo.tools.run.changes import Changes
from mezzo.tools.run.hidden_scale import HiddenScale

STEP_CODE = torch.optim.Optimizer.profile_hook_step(print).__code__
"""Of the wrapper that runs every optimiser's step and its hooks."""


class Position(threading.local):
    in_model = False
    in_backward = False
    open_steps = 0
    """Counted by an optimiser's two hooks, and zero while its closure runs."""
    _is_exempt = False

    @property
    def as_written(self) -> bool:
        """Whether no policy lowers the arithmetic here: in an optimiser's step, or beneath `call_as_written`."""
        return self.open_steps > 0 or self._is_exempt

    def call_as_written(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, self._is_exempt = self._is_exempt, True
        try:
            with torch._C._DisableAutocast():
                return function(*args, **kwargs)
        finally:
            self._is_exempt = outer

    def forget_failed_steps(self) -> None:
        """A step that raised never reached its second hook."""
        if self.open_steps and not step_depth():
            self.open_steps = 0


@dataclasses.dataclass(eq=False)
class Run:
    device: torch.device
    policy: Policy | None
    """None lets the script's own choices stand."""
    changes: Changes = dataclasses.field(default_factory=Changes)
    position: Position = dataclasses.field(default_factory=Position)
    hidden_scale: HiddenScale = dataclasses.field(default_factory=HiddenScale)
    has_optimizer: bool = False
    has_runtime: bool = False
    """The script has made a `mezzo.Runtime`, which applies the policy from then on."""

    @property
    def redirects(self) -> bool:
        return self.device.type != "cuda"

    @property
    def overriding(self) -> Policy | None:
        return None if self.has_runtime else self.policy

    @property
    def native_tf32(self) -> bool:
        return self.policy is not None and self.policy.tf32 and Format.TF32 in native_formats(self.device)

    @property
    def lowers(self) -> bool:
        return self.overriding is not None and self.overriding.compute in HALF


def step_depth() -> int:
    """How many optimisers' steps the caller is inside. A wrapper's step holds that of the one it wraps."""
    return sum(frame.f_code is STEP_CODE for frame, _ in traceback.walk_stack(sys._getframe()))


def flag(tensor: Tensor, name: str) -> Any:
    """A note on a tensor's memory, which its views share and which no checkpoint stores."""
    return getattr(tensor.untyped_storage(), name, None) if is_plain(tensor) else None


def set_flag(tensor: Tensor, name: str, value: object) -> None:
    if is_plain(tensor):
        setattr(tensor.untyped_storage(), name, value)


def is_plain(tensor: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and torch._C._has_storage(tensor)
    )
