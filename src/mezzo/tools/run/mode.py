"""The function mode that every op of a script passes: first its devices and dtypes, then its arithmetic.

A mode, and not replaced functions, because TorchScript and the compiler know PyTorch's functions by identity.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental.proxy_tensor  # torch.autocast reads this module under any function mode.
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from mezzo._torch.compiler import leave_uncompiled
from mezzo.kernels.operands import Args, Kwargs, Op
from mezzo.tools.run.arithmetic import Arithmetic
from mezzo.tools.run.changes import caller
from mezzo.tools.run.handlers import Handlers, handler_name
from mezzo.tools.run.moves import Moves
from mezzo.tools.run.state import Run


class ScriptMode(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run, self.moves, arithmetic = run, Moves(run), Arithmetic(run)
        self.rules, self._handlers = arithmetic.policy_rules, Handlers(run, self.moves, arithmetic)
        self.is_on = True

    @leave_uncompiled
    def __torch_function__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or (not torch.compiler.is_compiling() and self._is_ours()):
            return func(*args, **kwargs)
        return getattr(self._handlers, handler_name(func) or "any")(func, args, kwargs)

    def _is_ours(self) -> bool:
        """The backward functions of mezzo's own kernels, which have chosen their dtypes."""
        return self.run.position.in_backward and str(caller().f_globals.get("__name__")).startswith("mezzo.")

    @contextmanager
    def present(self, wanted: bool = True) -> Iterator[None]:
        """Put the mode on this thread's stack, or take it off the top."""
        stack = _get_current_function_mode_stack()
        if (self in stack) is wanted:
            yield
            return
        _set_stack([*stack, self] if wanted else [mode for mode in stack if mode is not self])
        try:
            yield
        finally:
            # The script may have set a default device meanwhile, which is a mode too.
            _set_stack([mode for mode in _get_current_function_mode_stack() if mode is not self] if wanted else stack)


def _set_stack(modes: list[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
