"""The ways to name CUDA that no op shows: checkpoints, generators, defaults, loaders and attention backends."""

import inspect
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.attention
from torch.nn.attention import SDPBackend
from torch.profiler import ProfilerActivity

from mezzo._torch.modes import DefaultDeviceMode
from mezzo._torch.patch_points import HAS_TORCHSCRIPT, script_from_above
from mezzo.tools.run import casts
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.moves import names_cuda
from mezzo.tools.run.state import storage_record
from mezzo.tools.script.patches import Patch, around, with_arguments

_HUB_KERNELS = "USE_HUB_KERNELS"
_NEEDS_THE_MODE = re.compile(r"cuda|half|float16")
# Narrower, since a module that is left as Python cannot be saved as TorchScript.
_ASKS_FOR_CUDA = re.compile(r"""(\.to\(|device ?= ?|torch\.device\()["']cuda|\.cuda\(""")


def patches(mode: ScriptMode) -> list[Patch]:
    run = mode.run
    device = mode.moves.device

    def restore(original: Callable[..., Any], storage: Any, location: Any) -> Any:
        is_cuda = names_cuda(location)
        restored = original(storage, str(device(location)) if is_cuda else location)
        storage_record(restored.untyped()).is_on_device = is_cuda
        return restored

    def move_storage(original: Callable[..., Any], storage: Any, *args: Any, **kwargs: Any) -> Any:
        moved = storage.to(device=device("cuda"))
        storage_record(moved.untyped()).is_on_device = True
        return moved

    def default_type(original: Callable[..., Any], kind: Any) -> None:
        named = casts.legacy_type(kind, torch.float32)
        if named is None:
            original(kind)
            return
        torch.set_default_dtype(named["dtype"])
        wanted = device(named["device"])
        mode.moves.has_cuda_type = names_cuda(named["device"])
        if wanted != torch.get_default_device():
            torch.set_default_device(wanted)

    def script(original: Callable[..., Any], /, obj: Any, *args: Any, **kwargs: Any) -> Any:
        # TorchScript comes back here for the functions that it meets, and some of PyTorch's own mention CUDA.
        if inspect.isfunction(obj) and not _is_pytorchs(obj) and _NEEDS_THE_MODE.search(_source(obj)):
            run.changes.note("a TorchScript function that names CUDA or 16 bits ran as Python")
            return obj
        if run.redirects and isinstance(obj, torch.nn.Module) and _computes_on_cuda(obj):
            run.changes.note("a TorchScript module that names CUDA ran as Python")
            return obj
        return original(obj, *args, **(script_from_above(kwargs, 2) if inspect.isclass(obj) else kwargs))

    def on_one_device(original: Callable[..., Any], /, module: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return module(*(inputs if isinstance(inputs, tuple) else (inputs,)), **kwargs.get("module_kwargs") or {})

    def without_cuda(activities: Any) -> Any:
        return activities and [
            *{ProfilerActivity.CPU if kind == ProfilerActivity.CUDA else kind for kind in activities}
        ]

    def any_backend(original: Callable[..., Any], backends: Any, *args: Any, **kwargs: Any) -> Any:
        listed = backends if isinstance(backends, list) else [backends]
        return original([*dict.fromkeys([*listed, SDPBackend.MATH])], *args, **kwargs)

    everywhere = [
        around(torch, "set_default_dtype", lambda original, d: original(casts.default_dtype(run, d))),
    ]
    if HAS_TORCHSCRIPT:
        everywhere += [
            # A trace is for export, so it records the model and not the policy.
            around(torch.jit, "trace", run.call_as_written),
            around(torch.jit, "script", script),
            with_arguments(torch.jit, "load", map_location=device),
        ]
    if not run.redirects:
        return everywhere
    return [
        *everywhere,
        around(torch.serialization, "default_restore_location", restore),
        around(torch.UntypedStorage, "cuda", move_storage),
        around(torch.TypedStorage, "cuda", move_storage),
        around(torch, "set_default_tensor_type", default_type),
        around(torch.nn.attention, "sdpa_kernel", any_backend),
        with_arguments(torch.backends.cuda, "enable_math_sdp", enabled=lambda _: True),
        around(torch.nn.parallel, "data_parallel", on_one_device),
        with_arguments(torch.profiler.profile, "__init__", activities=without_cuda),
        with_arguments(DefaultDeviceMode, "__init__", device=device),
        with_arguments(torch.utils.data.DataLoader, "__init__", pin_memory=lambda _: False),
        with_arguments(torch.random, "fork_rng", devices=lambda _: []),
        Patch(torch, "Generator", lambda real: _generator(real, device)),
    ]


@contextmanager
def without_hub_kernels() -> Iterator[None]:
    """Told of CUDA, Hugging Face's libraries would download CUDA kernels in place of their plain layers."""
    is_ours = _HUB_KERNELS not in os.environ
    os.environ.setdefault(_HUB_KERNELS, "NO")
    try:
        yield
    finally:
        if is_ours:
            os.environ.pop(_HUB_KERNELS, None)


def _generator(real: Any, redirect: Callable[[Any], Any]) -> type:
    class Redirecting(type(real)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return real(redirect(device)) if cls is kind else super().__call__(redirect(device))

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, real) if cls is kind else bool(super().__instancecheck__(value))

    kind: type = Redirecting(real.__name__, (real,), {"__module__": "torch"})  # Where pickle will look for it.
    return kind


def _computes_on_cuda(model: torch.nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    members = (item for kind in kinds if not _is_pytorchs(kind) for item in vars(kind).items())
    methods = (member for name, member in members if inspect.isfunction(member) and name != "__init__")
    return any(_ASKS_FOR_CUDA.search(_source(method)) for method in methods)


def _is_pytorchs(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] == "torch"


def _source(function: Callable[..., Any]) -> str:
    try:
        return inspect.getsource(function)
    except OSError:
        return ""
