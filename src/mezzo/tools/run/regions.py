"""A script's autocast regions and scalers, on the chosen device and under the chosen policy."""

import ast
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from mezzo._torch import patch_points
from mezzo.engine import region
from mezzo.engine.rules import Rules, Scope
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF
from mezzo.tools.run import methods
from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Run
from mezzo.tools.script import expressions
from mezzo.tools.script.patches import Patch, around, with_arguments
from mezzo.tools.script.places import Owner, Place, owner_of


def whole_script(run: Run) -> AbstractContextManager[None]:
    """The region that a thread is in from start to end. With no policy, its rules follow the script's own autocast."""
    if run.has_runtime:
        return nullcontext()
    return region.applied(Scope(Rules(run.device, None)) if run.engine is None else run.engine.scope)


@contextmanager
def restoring_switches(run: Run) -> Iterator[None]:
    """Some scripts enter an autocast region at the top, and never leave it."""
    kinds = (run.device.type, "cuda")
    switches = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
    caches = torch.is_autocast_cache_enabled()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        for kind, enabled, dtype in switches:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)


def patches(run: Run) -> list[Patch]:
    def device(name: str) -> str:
        return run.device.type if str(name).startswith("cuda") else name

    def switch(original: Callable[..., Any], *args: Any) -> Any:
        result = original(*args)
        _mirror(run)
        return result

    def load_scaler(original: Callable[..., Any], scaler: GradScaler, state_dict: dict[str, Any]) -> None:
        if state_dict:  # One that was saved in another precision is empty.
            original(scaler, state_dict)

    def save_scaler(original: Callable[..., Any], scaler: GradScaler) -> Any:
        """One that was turned off still gives its settings, which scripts read and later runs load."""
        with patch_points.as_constructed(scaler):
            return original(scaler)

    table = [
        around(GradScaler, "state_dict", save_scaler),
        around(torch.autocast, "__init__", functools.partial(_make_region, run)),
        around(GradScaler, "__init__", functools.partial(_make_scaler, run)),
        around(GradScaler, "load_state_dict", load_scaler),
    ]
    if run.redirects:
        table += [around(torch.autocast, name, switch) for name in ("__enter__", "__exit__")]
        table.append(with_arguments(*patch_points.custom_fwd_cast(), device_type=device))
    return table


def _mirror(run: Run) -> None:
    """Scripts and `custom_fwd` ask whether CUDA's autocast is on, so its switches follow the device's."""
    enabled = torch.is_autocast_enabled(run.device.type)
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype(run.device.type) if enabled else torch.float16)


def _make_region(
    run: Run,
    original: Callable[..., None],
    autocast: Any,
    /,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    is_cuda = isinstance(device_type, str) and device_type.startswith("cuda")
    if not is_cuda and device_type != run.device.type:
        return original(autocast, device_type, dtype, enabled, cache_enabled)
    frame = caller("autocast_mode.py", "typing_extensions.py", "warnings.py")
    is_default = is_cuda and run.overriding is not None  # The switches hold the policy's dtype by now.
    dtype = dtype or (torch.float16 if is_default else torch.get_autocast_dtype("cuda" if is_cuda else device_type))
    enabled = bool(enabled) and dtype in HALF
    policy = run.overriding
    change = None
    if is_insider(frame):
        # Checkpointing restores a state that was overridden already. The compiler enters the script's regions itself.
        enabled, dtype = (enabled, dtype) if policy is None else (enabled and run.lowers, policy.compute)
    elif policy is None:
        change = f"autocast for cuda moved to {run.device.type}" if is_cuda and run.redirects and enabled else None
    elif enabled or (run.lowers and not _is_in_model(run) and _is_a_switch(frame.f_code, frame.f_lasti)):
        was = f"to {Format.of(dtype)}" if enabled else "that a setting left off"
        change = None if enabled and dtype is policy.compute else f"autocast {was} became {Format.of(policy.compute)}"
        enabled = run.lowers
        dtype = policy.compute
    elif run.lowers:
        change = "autocast was off, so the region stayed in fp32"
    if change is not None:
        run.changes.note(change)
    # The op rules keep the copies of weights, and drop them when a weight changes. Autocast's own cache does not.
    return original(autocast, run.device.type, dtype if dtype in HALF else None, enabled, False)


def _is_in_model(run: Run) -> bool:
    return run.in_model or (not torch.compiler.is_compiling() and methods.is_called_by_method())


@functools.lru_cache(maxsize=1024)
def _is_a_switch(code: CodeType, instruction: int) -> bool:
    """`autocast(enabled=args.amp)` is a script's choice of precision. `enabled=False` guards some arithmetic."""
    node = expressions.node_at(Place.at(code, instruction))
    if owner_of(code.co_filename) is not Owner.USER or not isinstance(node, ast.Call):
        return False
    arguments = [*node.args, *(keyword.value for keyword in node.keywords)]
    return not any(ast.unparse(argument) in ("False", "0", "torch.float32", "torch.float") for argument in arguments)


def _make_scaler(
    run: Run, original: Callable[..., None], scaler: GradScaler, /, device: str = "cuda", *args: Any, **kwargs: Any
) -> None:
    original(scaler, run.device.type if str(device).startswith("cuda") else device, *args, **kwargs)
    if scaler.is_enabled() and run.overriding is not None and not run.overriding.scale_loss:
        patch_points.disable(scaler)
        run.changes.note(f"the GradScaler was turned off, as {run.overriding.name} needs none")
