"""The function mode that every op of a script passes: first its devices and dtypes, then its arithmetic.

A mode, and not replaced functions, because TorchScript and the compiler know PyTorch's functions by identity.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from mezzo._torch import modes
from mezzo._torch.autograd import is_in_backward
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.patch_points import backward_entry
from mezzo.kernels.operands import Args, Kwargs, Op
from mezzo.tools.run.arithmetic import Arithmetic
from mezzo.tools.run.changes import caller
from mezzo.tools.run.handlers import Handlers, handler_name
from mezzo.tools.run.moves import Moves
from mezzo.tools.run.seeds import Seeds
from mezzo.tools.run.state import Run
from mezzo.tools.script.patches import Patch, around


class ScriptMode(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self.run = run
        self.moves = Moves(run)
        self.seeds = Seeds(run.device)
        self._handlers = Handlers(run, self.moves, self.seeds, Arithmetic(run))
        self.is_on = True

    @leave_uncompiled
    def __torch_function__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or (not torch.compiler.is_compiling() and self._is_ours()):
            return func(*args, **kwargs)
        return getattr(self._handlers, handler_name(func) or "any")(func, args, kwargs)

    def _is_ours(self) -> bool:
        """The backward functions of mezzo's own kernels, which have chosen their dtypes."""
        return is_in_backward() and str(caller().f_globals.get("__name__")).startswith("mezzo.")

    def present(self, wanted: bool = True) -> AbstractContextManager[None]:
        return modes.function_mode(self, wanted)

    def patches(self) -> list[Patch]:
        def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # `Tensor.backward` came through the mode, which is therefore off. Recomputation needs it on again.
            with self.present():
                return original(*args, **kwargs)

        return [around(*backward_entry(), backward)]
