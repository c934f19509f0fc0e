"""Compile a numba kernel, and share its tasks among PyTorch's threads. Importing this imports numba.

PyTorch's OpenMP threads spin for a while after every op, so a second pool would compete with them for the
cores. Tasks therefore run on that same pool, and numba's own threading layer is never started.
"""

import ctypes
import functools
import gc
import hashlib
import inspect
import os
import re
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from llvmlite import ir

from mezzo._torch.openmp import find_openmp_parallel
from mezzo.kernels.cpu import plain_builtins, simd
from mezzo.kernels.cpu.simd import CACHE_LINE, I64, Value

with plain_builtins():
    import numba
    from numba import types
    from numba.extending import intrinsic

Job = TypeVar("Job", bound=NamedTuple)

# A thread claims a share of the tasks that are left: large chunks first for locality, small ones last for balance.
_SHARES_PER_THREAD = 4
_KEPT_SCRATCH_BYTES = 2**22

# What the threads of one run share, as indices into an array of int64.
_KERNEL, _JOB, _TASKS, _SHARES, _SCRATCH_BYTES, _NEXT_TASK, _NEXT_SCRATCH = range(7)


class _Scratch:
    """Like the workspaces of MKL and oneDNN it is no tensor, and PyTorch's allocator does not count it."""

    def __init__(self, size: int) -> None:
        self._memory = np.empty(size + CACHE_LINE, np.uint8)
        self.address = self._memory.ctypes.data + -self._memory.ctypes.data % CACHE_LINE


class _Kept(threading.local):
    """A calling thread's scratch, since fresh memory would cost each run its page faults."""

    def __init__(self) -> None:
        self.scratch = _Scratch(_KEPT_SCRATCH_BYTES)


_kept = _Kept()


class Kernel:
    """A function `(job: void pointer, task: int, scratch: address)`, compiled when first run.

    Tasks run in any order on any thread, so each must write to memory of its own, and cannot raise.
    """

    def __init__(self, function: Callable[[Any, int, int], None]) -> None:
        self._function = function

    @functools.cached_property
    def _compiled(self) -> Any:
        return _compile(self._function, types.void(types.voidptr, types.int64, types.int64))

    def run(self, job: np.ndarray[Any, Any] | tuple[int, ...], tasks: int, scratch_bytes: int = 0) -> None:
        """Run tasks 0 to `tasks - 1`. Each thread gets uninitialised scratch, aligned to a cache line.

        A tuple reaches the kernel as an array of int64.
        """
        threads = max(1, min(torch.get_num_threads(), tasks))
        scratch_bytes += -scratch_bytes % CACHE_LINE
        scratch = _kept.scratch if threads * scratch_bytes <= _KEPT_SCRATCH_BYTES else _Scratch(threads * scratch_bytes)
        held = array("q", job) if isinstance(job, tuple) else job
        address = held.buffer_info()[0] if isinstance(held, array) else held.ctypes.data
        shares = threads * _SHARES_PER_THREAD
        shared = array("q", (self._compiled.address, address, tasks, shares, scratch_bytes, 0, scratch.address))
        worker = _worker()
        if threads > 1 and _openmp_parallel is not None:
            _openmp_parallel(worker.address, shared.buffer_info()[0], threads, 0)
            return
        pointer = (ctypes.c_int64 * len(shared)).from_buffer(shared)
        if threads == 1:
            worker.ctypes(pointer)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(worker.ctypes, [pointer] * threads))


_EMITTERS: dict[str, Callable[[Value, Value, Value], None]] = {}


@functools.cache
def emitted(emit: Callable[..., None], *settings: object) -> Kernel:
    """The kernel whose task is the code that `emit(*settings, job, task, scratch)` emits through `simd`."""
    # numba caches by name, so the name spells out all that the code depends on.
    words = (emit.__module__.removeprefix("mezzo.kernels.cpu."), emit.__name__, *settings, simd.vector_width())
    name = re.sub(r"\W", "_", "_".join(map(str, words)))
    _EMITTERS[name] = functools.partial(emit, *settings)

    # numba's cache key includes what a function closes over, and a string pickles alike in every process.
    def run_task(job: Any, task: int, scratch: int) -> None:
        _task(name, job, task, scratch)

    run_task.__name__ = name
    return Kernel(run_task)


def read_job(kind: type[Job], address: Value) -> Job:
    """A named tuple that Python passed as an array of int64."""
    return kind._make(simd.load(address + 8 * index, I64) for index in range(len(kind._fields)))


@plain_builtins()
def _compile(function: Callable[..., None], signature: Any) -> Any:
    # numba's cache watches only a function's own file, though what it calls is compiled in too. The cache
    # entry is named after the function, so a digest of all kernel sources in that name keeps it fresh.
    kernels = Path(__file__).parents[1]
    folders = (Path(inspect.getfile(function)).parent, kernels)
    sources = sorted({kernels.with_name("formats.py"), *(file for top in folders for file in top.rglob("*.py"))})
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:12]}"
    try:
        compiled = numba.cfunc(signature, error_model="numpy", cache=True)(function)
    except Exception:
        # The cache is unwritable or damaged. A fault in the function itself is raised again here.
        compiled = numba.cfunc(signature, error_model="numpy")(function)
    if not compiled.cache_hits:
        gc.collect()  # numba's caught exceptions form cycles that hold every caller's frame, and so a step's tensors.
    return compiled


def _fetch_add_definition(typing_context: Any, array: Any, index: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array, index, amount = arguments
        return builder.atomic_rmw("add", builder.gep(array, [index]), amount, "monotonic")

    return types.int64(array, types.int64, types.int64), emit


def _call_definition(typing_context: Any, kernel: Any, job: Any, task: Any, scratch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        kernel, job, task, scratch = arguments
        job = builder.inttoptr(job, ir.IntType(8).as_pointer())
        kernel_type = ir.FunctionType(ir.VoidType(), [job.type, task.type, scratch.type])
        builder.call(builder.inttoptr(kernel, kernel_type.as_pointer()), [job, task, scratch])

    return types.void(types.int64, types.int64, types.int64, types.int64), emit


def _task_definition(typing_context: Any, name: Any, job: Any, task: Any, scratch: Any) -> Any:
    emit_task = _EMITTERS[name.literal_value]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, job, task, scratch = arguments
        emit_task(*(Value(builder, raw) for raw in (builder.ptrtoint(job, I64), task, scratch)))

    return types.void(name, job, task, scratch), emit


_fetch_add = intrinsic(_fetch_add_definition)
_call = intrinsic(_call_definition)
_task = intrinsic(prefer_literal=True)(_task_definition)


def _work(shared: Any) -> None:
    """Claim tasks until none is left, so that a slow or missing thread holds up nothing."""
    scratch = _fetch_add(shared, _NEXT_SCRATCH, shared[_SCRATCH_BYTES])
    last = 0
    while last < shared[_TASKS]:
        chunk = max(1, (shared[_TASKS] - _fetch_add(shared, _NEXT_TASK, 0)) // shared[_SHARES])
        first = _fetch_add(shared, _NEXT_TASK, chunk)
        last = min(first + chunk, shared[_TASKS])
        for task in range(first, last):
            _call(shared[_KERNEL], shared[_JOB], task, scratch)


@functools.cache
def _worker() -> Any:
    return _compile(_work, types.void(types.CPointer(types.int64)))


def _forget_openmp() -> None:
    """A forked child would wait forever for the OpenMP threads of its parent."""
    global _openmp_parallel
    _openmp_parallel = None


_openmp_parallel = find_openmp_parallel()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_openmp)
