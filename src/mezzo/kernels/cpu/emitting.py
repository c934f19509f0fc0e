"""Kernels that are written with `lanes`, and emitted as LLVM code. Importing this imports numba."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from numba import types
from numba.extending import intrinsic

from mezzo.kernels.cpu import simd
from mezzo.kernels.cpu.simd import I64, Value
from mezzo.kernels.cpu.threads import Kernel

Job = TypeVar("Job", bound=NamedTuple)

_EMITTERS: dict[str, Callable[[Value, Value, Value], None]] = {}


def emitted(name: str, emit: Callable[[Value, Value, Value], None]) -> Kernel:
    """The kernel whose task is what `emit(job, task, scratch)` emits. No other code may have the same name."""
    _EMITTERS[name] = emit

    # numba's cache key includes what a function closes over, and a string pickles alike in every process.
    def run_task(job: Any, task: int, scratch: int) -> None:
        _task(name, job, task, scratch)

    run_task.__name__ = name
    return Kernel(run_task)


def read_job(kind: type[Job], address: Value) -> Job:
    """A named tuple that Python passed as an array of int64."""
    return kind._make(simd.load(address + 8 * index, I64) for index in range(len(kind._fields)))


def _task_definition(typing_context: Any, name: Any, job: Any, task: Any, scratch: Any) -> Any:
    emit_task = _EMITTERS[name.literal_value]

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, job, task, scratch = arguments
        emit_task(*(Value(builder, raw) for raw in (builder.ptrtoint(job, I64), task, scratch)))

    return types.void(name, job, task, scratch), emit


_task = intrinsic(prefer_literal=True)(_task_definition)
