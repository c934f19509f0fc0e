"""What a script's ops need beyond the engine's rules: the matmuls of a model's methods, and a second try."""

import re
from collections.abc import Callable
from typing import Any

import torch

from mezzo._torch.modes import call_from_mode
from mezzo.engine.op_table import is_matmul_function
from mezzo.engine.region import outside_regions
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors, tensors_in, widen
from mezzo.tools.run import methods
from mezzo.tools.run.state import Run

_NO_KERNEL = re.compile(r"not implemented for '|[Uu]nsupported (dtype|ScalarType)|[Ll]ow precision")
_MISMATCH = re.compile(r"dtype|[Ss]calar type|did not match")


class Arithmetic:
    def __init__(self, run: Run) -> None:
        self._run = run

    def run(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():
            return call_from_mode(func, args, kwargs)
        try:
            if self._is_methods_matmul(func):
                with self._run.as_model():
                    return map_tensors(widen, func(*args, **kwargs))  # The method may return it.
            return func(*args, **kwargs)
        except (RuntimeError, TypeError) as error:
            again = self._second_try(func, args, kwargs, str(error))
            if again is None:
                raise
        return again()

    def _is_methods_matmul(self, func: Op) -> bool:
        """As in `model.forward(x)`, whose start and end PyTorch does not show."""
        run = self._run
        return is_matmul_function(func) and run.lowers and run.may_enter_model and methods.is_called_by_method()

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


def _clamped(value: Any, dtype: torch.dtype) -> Any:
    limit = torch.finfo(dtype).max
    return (
        max(-limit, min(limit, value)) if type(value) in (int, float) and limit < abs(value) < float("inf") else value
    )
