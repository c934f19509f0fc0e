"""The functions of PyTorch's that are patched, or looked for on the stack, to follow what no op shows.

A patch on a function that PyTorch no longer calls would do nothing, so each is checked when it is asked for.
"""

import functools
import importlib
import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.autograd.function import BackwardCFunction
from torch.utils.data._utils import fetch, worker

from mezzo._torch.hooks import unsupported
from mezzo._torch.modes import without_modes
from mezzo.errors import MezzoError

HAS_TORCHSCRIPT = "script" in vars(torch.jit)
"""`torch.jit.script`, `trace` and `load` are gone from 2.16."""
parse_to = torch._C._nn._parse_to


class PatchPoint(NamedTuple):
    owner: Any
    name: str

    @property
    def code(self) -> CodeType:
        """PyTorch's own, beneath any patch."""
        code: CodeType = inspect.unwrap(getattr(self.owner, self.name)).__code__
        return code


def backward_entry() -> PatchPoint:
    """Every `backward` and `autograd.grad` enters autograd's engine through this."""
    return _checked(torch.autograd, "_engine_run_backward", torch.autograd)


def module_call() -> PatchPoint:
    return _checked(nn.Module, "_call_impl", nn.modules.module)


def show_module_call_to_compiler() -> None:
    """The compiler skips `module_call` unless it is patched, and takes a patch older than its import for PyTorch's."""
    modules: Any = importlib.import_module("torch._dynamo.variables.nn_module")
    if not hasattr(modules, "unpatched_nn_module_call_impl"):
        raise _unsupported(PatchPoint(modules, "unpatched_nn_module_call_impl"))
    modules.unpatched_nn_module_call_impl = inspect.unwrap(modules.unpatched_nn_module_call_impl)


def module_cast() -> PatchPoint:
    return _checked(nn.Module, "_apply", nn.modules.module)


def default_device() -> torch.device | None:
    """The very object that `torch.set_default_device` or `with torch.device(...)` holds."""
    device: torch.device | None = torch.utils._device.CURRENT_DEVICE
    return device


def trace_checks() -> list[PatchPoint]:
    """Where `torch.jit.trace` checks its graph."""
    return [_checked(torch.jit._trace, "_check_trace", torch.jit._trace)] if HAS_TORCHSCRIPT else []


def script_from_above(options: dict[str, Any], frames: int) -> dict[str, Any]:
    """Options for `torch.jit.script` through so many more frames. It looks a class's names up in its caller's."""
    return options | {"_frames_up": options.get("_frames_up", 0) + frames}


def custom_fwd_cast() -> PatchPoint:
    return _checked(torch.amp.autocast_mode, "_cast", torch.amp.autocast_mode)


def sync_batch_norm_check() -> PatchPoint:
    """Where DDP refuses a `SyncBatchNorm` on a CPU."""
    return _checked(nn.parallel.DistributedDataParallel, "_passing_sync_batchnorm_handle", nn.parallel.distributed)


def dataset_fetches() -> list[PatchPoint]:
    """Where a data loader runs a dataset's code, in its own process or in a worker."""
    return [_checked(kind, "fetch", worker) for kind in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)]


def autocast_entry() -> PatchPoint:
    """Not `torch.autocast.__enter__` itself, since TorchScript compiles that from its source."""
    return _checked(torch, "autocast_increment_nesting", torch.amp.autocast_mode)


def autocast_exit() -> PatchPoint:
    return _checked(torch, "autocast_decrement_nesting", torch.amp.autocast_mode)


def autocast_cuda_check() -> PatchPoint:
    """Called by an autocast that is asked to be on for CUDA, before it may turn itself off."""
    return _checked(torch.cuda.amp.common, "amp_definitely_not_available", torch.amp.autocast_mode)


def autocast_in(frame: FrameType) -> torch.autocast | None:
    """The autocast that this frame is making, entering or leaving, if any."""
    found = frame.f_locals.get("self") if frame.f_code.co_name in ("__init__", "__enter__", "__exit__") else None
    return found if isinstance(found, torch.autocast) else None


def autocast_settings(autocast: torch.autocast) -> tuple[str, torch.dtype, bool]:
    """Its device type, its dtype, and whether it is on."""
    return autocast.device, autocast.fast_dtype, bool(autocast._enabled)


def loss_scale(scaler: GradScaler) -> float:
    """`scaler.get_scale()`, without a call that a patch would take for the script's."""
    return scaler._init_scale if scaler._scale is None else scaler._scale.item()


def disable(scaler: GradScaler) -> None:
    scaler._enabled = False


@contextmanager
def as_constructed(scaler: GradScaler) -> Iterator[None]:
    """Undo `disable` for a block."""
    was_enabled = scaler._enabled
    scaler._enabled = hasattr(scaler, "_init_scale")
    try:
        yield
    finally:
        scaler._enabled = was_enabled


def custom_backward_entry() -> PatchPoint:
    """Runs an `autograd.Function`'s backward. Its caller is C++, so only `check_custom_backward_entry` can tell."""
    return PatchPoint(BackwardCFunction, "apply")


@functools.cache
def check_custom_backward_entry() -> None:
    """This runs a backward pass, which starts autograd's threads. Call it only where the script is about to."""
    entry = custom_backward_entry()

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor) -> Tensor:
            return x.clone()

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            if not any(frame.f_code is entry.code for frame, _ in traceback.walk_stack(sys._getframe())):
                raise _unsupported(entry)
            return gradient

    with without_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        torch.autograd.graph._engine_run_backward((Probe.apply(x),), (x.detach(),), False, False, (x,), True, False)


def _checked(owner: Any, name: str, caller: Any) -> PatchPoint:
    point = PatchPoint(owner, name)
    if not hasattr(owner, name) or name not in _names_used_by(caller):
        raise _unsupported(point)
    return point


@functools.cache
def _names_used_by(module: Any) -> set[str]:
    """The globals and attributes that its functions use. They are read from its file, which no patch has changed."""
    names: set[str] = set()
    waiting = list(module.__loader__.get_code(module.__name__).co_consts)
    while waiting:
        code = waiting.pop()
        if isinstance(code, CodeType):
            waiting += code.co_consts
            if code.co_flags & inspect.CO_NEWLOCALS:  # The names in a class's body are those that it defines.
                names.update(code.co_names)
    return names


def _unsupported(point: PatchPoint) -> MezzoError:
    return unsupported(f"{point.owner.__name__}.{point.name}")
