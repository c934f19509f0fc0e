"""Each of a script's ops, under the op rules of the policy or of the script's own autocast region.

Autocast's switches hold all the state. So whatever restores them, as checkpointing does, restores the rules.
"""

import re
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from mezzo.engine.op_table import Rule, rule_for
from mezzo.engine.rules import Rules
from mezzo.hardware import Format
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors, tensors_in, widen
from mezzo.tools.run.state import Run

_NO_KERNEL = re.compile(r"not implemented for '|[Uu]nsupported (dtype|ScalarType)|[Ll]ow precision")
_MISMATCH = re.compile(r"dtype|[Ss]calar type|did not match")
_CONSTRUCTORS = ("__init__", "__post_init__", "reset_parameters", "_init_weights")


class Arithmetic:
    def __init__(self, run: Run) -> None:
        self._run, self._type = run, run.device.type
        self._by_dtype = {dtype: Rules(run.device, dtype) for dtype in (torch.float32, *HALF)}
        if run.policy is not None and run.policy.tf32:
            self._by_dtype[torch.float32] = Rules(run.device, torch.float32, tf32=True)
        self.policy_rules = None if run.policy is None else self._by_dtype[run.policy.compute]

    def run(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if torch.compiler.is_compiling():
            return self._ruled(func, args, kwargs)
        try:
            return self._ruled(func, args, kwargs)
        except (RuntimeError, TypeError) as error:
            if (again := self._second_try(func, args, kwargs, str(error))) is None:
                raise
        return again()

    def _ruled(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        rule, run = rule_for(func), self._run
        if run.has_runtime or rule is None:
            return func(*args, **kwargs)
        policy, is_eager = run.policy, not torch.compiler.is_compiling()
        if is_eager and (run.position.as_written or (policy is not None and self._is_table(rule, func, args))):
            with torch._C._DisableAutocast():
                return self._as_written(rule, func, args, kwargs)
        if policy is None and not torch.is_autocast_enabled(self._type):
            return self._as_written(rule, func, args, kwargs)
        rules = self._by_dtype[torch.get_autocast_dtype(self._type) if policy is None else policy.compute]
        if rules.compute is torch.float32 and not rules.tf32 and not _has_half(args, kwargs):
            return _plainly(rule, rules, func, args, kwargs)
        return rules.__torch_function__(func, (), args, kwargs)

    def _as_written(self, rule: Rule, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """No operand is cast, but a 16-bit product still takes the fast route."""
        if rule is Rule.PRODUCT and kwargs.get("out") is None:
            dtypes = {tensor.dtype for tensor in tensors_in(args, kwargs) if tensor.is_floating_point()}
            if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALF:
                return self._by_dtype[dtype].multiply(func, args, kwargs)
        return _plainly(rule, self._by_dtype[torch.float32], func, args, kwargs)

    def _is_table(self, rule: Rule, func: Op, args: tuple[Any, ...]) -> bool:
        """Products that a script with no autocast never meant for 16 bits: initial weights, and tables of angles."""
        if rule is not Rule.PRODUCT or not self._run.lowers or not torch.is_autocast_enabled(self._type):
            return False
        operands = tensors_in(args, {})
        if any(operand.requires_grad or operand.dtype in HALF for operand in operands):
            return False
        if _is_outer(func, args, operands):
            return True
        if self._run.position.in_model or self._run.position.in_backward:
            return False
        if _is_constructing(sys._getframe()):
            return True
        self._run.changes.note("products outside any model were lowered too")
        return False

    def _second_try(self, func: Op, args: Args, kwargs: Kwargs, said: str) -> Callable[[], Any] | None:
        """For an op that 16 bits or this device have broken. None if the error is the script's own."""
        halves = [tensor for tensor in tensors_in(args, kwargs) if tensor.dtype in HALF]
        name = getattr(func, "__name__", "")
        if not halves or name in ("backward", "grad") or kwargs.get("out") is not None:
            return None
        dtype, lowers = halves[0].dtype, self._run.lowers
        if lowers and "without overflow" in said:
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
            with torch._C._DisableAutocast():
                result = func(*wide_args, **wide_kwargs)
            self._run.changes.note(f"{name} ran in fp32, as it cannot take {Format.of(dtype)} here")
            if self._run.overriding is not None:
                return result
            return map_tensors(lambda tensor: tensor.to(dtype) if tensor.dtype is torch.float32 else tensor, result)

        return widened


def _plainly(rule: Rule, rules: Rules, func: Op, args: Args, kwargs: Kwargs) -> Any:
    return rules.__torch_function__(func, (), args, kwargs) if rule is Rule.PYTHON_METHOD else func(*args, **kwargs)


def _has_half(args: Args, kwargs: Kwargs) -> bool:
    return any(tensor.dtype in HALF for tensor in tensors_in(args, kwargs))


def _is_outer(func: Op, args: tuple[Any, ...], operands: list[Tensor]) -> bool:
    """Whether the product sums nothing, as positions times frequencies does."""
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
