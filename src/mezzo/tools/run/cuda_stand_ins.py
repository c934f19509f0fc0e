"""`torch.cuda` as a script sees it on another device. PyTorch's own code still sees the real one."""

import contextlib
import os
import sys
import time
import types
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo import hardware
from mezzo.tools.run import casts
from mezzo.tools.run.changes import is_insider
from mezzo.tools.run.refusals import NeedsCuda
from mezzo.tools.run.seeds import Seeds
from mezzo.tools.run.state import Run
from mezzo.tools.script.patches import Patch

_NOTHING = """
    empty_cache init ipc_collect set_stream set_sync_debug_mode
    reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached reset_accumulated_memory_stats
    set_per_process_memory_fraction reset_peak_host_memory_stats reset_accumulated_host_memory_stats
"""
_ZERO = """
    memory_allocated max_memory_allocated memory_reserved max_memory_reserved memory_cached max_memory_cached
    utilization memory_usage device_memory_used clock_rate power_draw temperature get_sync_debug_mode
"""
_LEGACY = "Float Double Half BFloat16 Long Int Short Char Byte Bool"
# What `torch.accelerator` calls by another name than `torch.cuda` does.
_RENAMED = {
    "current_device_index": "current_device",
    "current_device_idx": "current_device",
    "set_device_index": "set_device",
    "set_device_idx": "set_device",
    "device_index": "device",
    "get_memory_info": "mem_get_info",
    "empty_host_cache": "empty_cache",
    "Graph": "CUDAGraph",
}
# Scripts test for this to choose bf16 and TF32, both of which mezzo gives on any device.
_CAPABILITY = 8, 0


class Event:
    """Work on the device is done by the time it is waited for, so the host's clock times it."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._time: float | None = None

    def record(self, stream: object = None) -> None:
        _synchronize()
        self._time = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if self._time is None or end_event._time is None:
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        return 1e3 * (end_event._time - self._time)

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...
    def wait(self, stream: object = None) -> None: ...


class Stream(torch.Stream):
    """There is one queue of work, so every order that streams could ask for already holds."""

    device = torch.device("cuda", 0)

    def __new__(cls, *args: Any, **kwargs: Any) -> "Stream":
        return super().__new__(cls, device="cpu")  # PyTorch parses an op's arguments before any mode sees them.

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None: ...

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self) -> None: ...
    def wait_stream(self, stream: object) -> None: ...
    def wait_event(self, event: object) -> None: ...


class Graph:
    """A class, as the real ones are, since libraries name them in annotations and in `isinstance`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NeedsCuda("A CUDA graph")


def patches(run: Run, seeds: Seeds) -> list[Patch]:
    cuda = _cuda(run) | seeds.stand_ins()
    accelerator = {name: cuda[name] for name in cuda if hasattr(torch.accelerator, name)}
    accelerator |= {"current_accelerator": lambda check_available=False: torch.device("cuda")}
    accelerator |= {name: cuda[cuda_name] for name, cuda_name in _RENAMED.items() if hasattr(torch.accelerator, name)}
    ranges = dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), _returning(0))
    return [
        *seeds.patches(),
        _facade(torch.cuda, cuda),
        _facade(torch.accelerator, accelerator),
        *_at_home(torch.cuda, cuda),
        *_at_home(torch.accelerator, accelerator),
        _facade(torch.cuda.nvtx, ranges | {"range": contextlib.contextmanager(lambda *args, **kwargs: (yield))}),
        _facade(torch.cuda.profiler, {"start": _returning(None), "stop": _returning(None)}),
    ]


def _cuda(run: Run) -> dict[str, Any]:
    current = [0]
    stream = Stream()
    name = f"{hardware.device_name(run.device)} ({run.device.type}, in place of CUDA)"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**34
    major, minor = _CAPABILITY
    properties = types.SimpleNamespace(name=name, total_memory=memory, major=major, minor=minor, uuid=None)
    properties.multi_processor_count = os.cpu_count()
    properties.warp_size = 32

    def set_device(device: Any) -> None:
        current[0] = max(device, 0) if isinstance(device, int) else torch.device(device).index or 0

    def is_available() -> bool:
        run.changes.note("CUDA was said to be available")
        return True

    return {
        **dict.fromkeys(_NOTHING.split(), _returning(None)),
        **dict.fromkeys(_ZERO.split(), _returning(0)),
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "is_initialized"), _returning(True)),
        **dict.fromkeys(("stream", "device", "device_of", "StreamContext"), Stream),
        **dict.fromkeys(("current_stream", "default_stream"), _returning(stream)),
        **dict.fromkeys(("CUDAGraph", "graph"), Graph),
        **{f"{kind}Tensor": _legacy_type(run, f"{kind}Tensor") for kind in _LEGACY.split()},
        "is_available": is_available,
        "device_count": _device_count,
        "current_device": lambda: current[0],
        "set_device": set_device,
        "synchronize": lambda device=None: _synchronize(),
        "get_device_name": _returning(name),
        "get_device_properties": _returning(properties),
        "get_device_capability": _returning(_CAPABILITY),
        "mem_get_info": _returning((memory, memory)),
        "memory_stats": lambda device=None: defaultdict(int),
        "memory_summary": _returning("Memory is counted only on CUDA."),
        "memory_snapshot": lambda *args, **kwargs: [],
        "get_allocator_backend": _returning("native"),
        "get_per_process_memory_fraction": _returning(1.0),
        "is_current_stream_capturing": _returning(False),
        "make_graphed_callables": lambda callables, *args, **kwargs: callables,
        "default_generators": (torch.default_generator,) * _device_count(),
        "Event": Event,
        "Stream": Stream,
    }


def _facade(module: types.ModuleType, stand_ins: dict[str, Any]) -> Patch:
    """Give the module a class that answers each reader in its own way. No function in it is replaced."""

    def entry(name: str) -> property:
        def read(module: types.ModuleType) -> Any:
            is_real = is_insider(sys._getframe(1)) and name in vars(module)
            return vars(module)[name] if is_real else stand_ins[name]

        def write(module: types.ModuleType, value: Any) -> None:
            stand_ins[name] = value

        return property(read, write)

    return Patch(
        module, "__class__", lambda kind: type(kind.__name__, (kind,), {name: entry(name) for name in stand_ins})
    )


def _at_home(package: types.ModuleType, stand_ins: dict[str, Any]) -> list[Patch]:
    """The same stand-ins in the submodules that define them, as in `torch.cuda.random.get_rng_state`."""
    homes: defaultdict[str, dict[str, Any]] = defaultdict(dict)
    for name, stand_in in stand_ins.items():
        homes[getattr(vars(package).get(name), "__module__", "")][name] = stand_in
    return [_facade(sys.modules[home], homes[home]) for home in homes if home.startswith(f"{package.__name__}.")]


def _legacy_type(run: Run, name: str) -> type:
    on_cpu = getattr(torch, name)

    class Legacy(type):
        def __call__(cls, *args: Any, device: object = None) -> Tensor:
            dtype = casts.overridden(run, on_cpu.dtype)
            kind = torch.FloatTensor if dtype is not on_cpu.dtype else on_cpu
            made: Tensor = kind(*(arg.to("cpu", kind.dtype) if isinstance(arg, Tensor) else arg for arg in args))
            return made.to("cuda", on_cpu.dtype)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, Tensor) and value.dtype is on_cpu.dtype and value.device.type == run.device.type

    return Legacy(name, (), {"__module__": "torch.cuda", "dtype": on_cpu.dtype, "is_cuda": True})


def _device_count() -> int:
    """One for each local rank, or for each GPU that the user has listed, for scripts that start their own ranks."""
    listed = [name for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]
    return max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")), len(listed))


def _returning(value: object) -> Callable[..., Any]:
    return lambda *args, **kwargs: value


def _synchronize() -> None:
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
