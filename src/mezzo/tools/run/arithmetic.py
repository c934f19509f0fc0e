"""What a script's ops need beyond the engine's rules: tables that stay in fp32, and a second try after a crash."""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mezzo._torch.autograd import is_in_backward
from mezzo._torch.modes import call_from_mode
from mezzo.engine.op_table import is_matmul_function
from mezzo.engine.region import outside_regions
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors, tensors_in, widen
from mezzo.tools.run.state import Run

_NO_KERNEL = re.compile(r"not implemented for '|[Uu]nsupported (dtype|ScalarType)|[Ll]ow precision")
_MISMATCH = re.compile(r"dtype|[Ss]calar type|did not match")
_CONSTRUCTORS = ("__init__", "__post_init__", "reset_parameters", "_init_weights")


class Arithmetic:
    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():
            return call_from_mode(func, args, kwargs)
        try:
            if self._is_table(func, args):
                return self._run.call_as_written(func, *args, **kwargs)
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            again = self._second_try(func, args, kwargs, str(error))
            if again is None:
                raise
        return again()

    def _is_table(self, func: Op, args: tuple[Any, ...]) -> bool:
        """Matmuls that a script with no autocast never meant for 16 bits: initial weights, and tables of angles."""
        run = self._run
        if not (is_matmul_function(func) and run.lowers and torch.is_autocast_enabled(run.device.type)):
            return False
        operands = tensors_in(args, {})
        if any(operand.requires_grad or operand.dtype in HALF for operand in operands):
            return False
        if _is_outer(func, args, operands):
            return True
        if run.position.in_model or is_in_backward():
            return False
        if _is_constructing(sys._getframe()):
            return True
        run.changes.note("matmuls outside any model were lowered too")
        return False

    def _second_try(self, func: Op, args: Args, kwargs: Kwargs, said: str) -> Callable[[], Any] | None:
        """For an op that 16 bits or this device have broken. None if the error is the script's own."""
        halves = [tensor for tensor in tensors_in(args, kwargs) if tensor.dtype in HALF]
        name = getattr(func, "__name__", "")
        if not halves or name in ("backward", "grad") or kwargs.get("out") is not None:
            return None
        dtype = halves[0].dtype
        if self._run.lowers and "without overflow" in said:
            self._run.changes.note(f"a constant was held to {Format.of(dtype)}'s range")
            args = tuple(_clamped(value, dtype) for value in args)
            return lambda: func(*args, **{key: _clamped(value, dtype) for key, value in kwargs.items()})
        is_ours = self._run.overriding is not None and bool(_MISMATCH.search(said))
        if (
            not (is_ours or _NO_KERNEL.search(said))
            or name.startswith("__set")
            or (name.endswith("_") and "__" not in name)
        ):
            return None

        def widened() -> Any:
            wide_args, wide_kwargs = map_arguments(widen, args, kwargs)
            with outside_regions():
                result = func(*wide_args, **wide_kwargs)
            self._run.changes.note(f"{name} ran in fp32, as it cannot take {Format.of(dtype)} here")
            if self._run.overriding is not None:
                return result
            return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype is torch.float32 else tensor, result)

        return widened


def _is_outer(func: Op, args: tuple[Any, ...], operands: list[Tensor]) -> bool:
    """Whether the matmul sums nothing, as positions times frequencies does."""
    if func is torch.einsum and isinstance(args[0], str):
        inputs, arrow, output = args[0].partition("->")
        letters = [letter for letter in inputs if letter.isalpha()]
        return set(letters) <= set(output) if arrow else len(letters) == len(set(letters))
    is_matmul = getattr(func, "__name__", "").strip("_") in ("matmul", "mm", "bmm")
    return is_matmul and operands[0].ndim > 0 and operands[0].shape[-1] == 1


def _is_constructing(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code.co_name not in _CONSTRUCTORS:
        frame = frame.f_back
    return frame is not None and isinstance(frame.f_locals.get("self"), torch.nn.Module)


def _clamped(value: Any, dtype: torch.dtype) -> Any:
    limit = torch.finfo(dtype).max
    return (
        max(-limit, min(limit, value)) if type(value) in (int, float) and limit < abs(value) < float("inf") else value
    )
