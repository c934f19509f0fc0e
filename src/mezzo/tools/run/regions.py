"""A script's autocast regions and scalers, on the chosen device and under the chosen policy."""

import ast
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler

from mezzo.hardware import Format
from mezzo.kernels.operands import HALF
from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Run
from mezzo.tools.script import expressions
from mezzo.tools.script.patches import Patch, around, with_arguments
from mezzo.tools.script.places import Owner, Place, owner_of


@contextmanager
def whole_script(run: Run) -> Iterator[None]:
    """The policy's own region, which a thread is in from start to end."""
    dtype = run.policy.compute if run.policy is not None and run.lowers else None
    with torch.autocast(run.device.type, dtype, enabled=run.lowers, cache_enabled=False):
        yield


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
        was_enabled, scaler._enabled = scaler._enabled, hasattr(scaler, "_init_scale")
        try:
            return original(scaler)
        finally:
            scaler._enabled = was_enabled

    table = [
        around(GradScaler, "state_dict", save_scaler),
        around(torch.autocast, "__init__", functools.partial(_make_region, run)),
        around(GradScaler, "__init__", functools.partial(_make_scaler, run)),
        around(GradScaler, "load_state_dict", load_scaler),
    ]
    if run.redirects:
        table += [around(torch.autocast, name, switch) for name in ("__enter__", "__exit__")]
        table.append(with_arguments(torch.amp.autocast_mode, "_cast", device_type=device))
    return table


def _mirror(run: Run) -> None:
    """Scripts and `custom_fwd` ask whether CUDA's autocast is on, so its switches follow the device's."""
    enabled = torch.is_autocast_enabled(run.device.type)
    torch.set_autocast_enabled("cuda", enabled)
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype(run.device.type) if enabled else torch.float16)


def _make_region(
    run: Run,
    original: Callable[..., None],
    region: Any,
    /,
    device_type: str,
    dtype: torch.dtype | None = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    is_cuda = isinstance(device_type, str) and device_type.startswith("cuda")
    if not is_cuda and device_type != run.device.type:
        return original(region, device_type, dtype, enabled, cache_enabled)
    frame = caller("autocast_mode.py", "typing_extensions.py", "warnings.py")
    is_default = is_cuda and run.overriding is not None  # The switches hold the policy's dtype by now.
    dtype = dtype or (torch.float16 if is_default else torch.get_autocast_dtype("cuda" if is_cuda else device_type))
    enabled, policy = bool(enabled) and dtype in HALF, run.overriding
    change = None
    if is_insider(frame):
        # Checkpointing restores a state that was overridden already. The compiler enters the script's regions itself.
        enabled, dtype = (enabled, dtype) if policy is None else (enabled and run.lowers, policy.compute)
    elif policy is None:
        change = f"autocast for cuda moved to {run.device.type}" if is_cuda and run.redirects and enabled else None
    elif enabled or (run.lowers and not run.position.in_model and _is_a_switch(frame.f_code, frame.f_lasti)):
        was = f"to {Format.of(dtype)}" if enabled else "that a setting left off"
        change = None if enabled and dtype is policy.compute else f"autocast {was} became {Format.of(policy.compute)}"
        enabled, dtype = run.lowers, policy.compute
    elif run.lowers:
        change = "autocast was off, so the region stayed in fp32"
    if change is not None:
        run.changes.note(change)
    # The op rules keep the copies of weights, and drop them when a weight changes. Autocast's own cache does not.
    return original(region, run.device.type, dtype if dtype in HALF else None, enabled, False)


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
    if scaler._enabled and run.overriding is not None and not run.overriding.scale_loss:
        scaler._enabled = False
        run.changes.note(f"the GradScaler was turned off, as {run.overriding.name} needs none")
