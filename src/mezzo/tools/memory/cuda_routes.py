"""Having a dry run take the routes of a CUDA device: mezzo's own, PyTorch's, and the compiler's for fp8."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from mezzo import hardware
from mezzo._torch import as_on_cuda
from mezzo._torch.shared_setting import SharedSetting
from mezzo.kernels.operands import tensors_in
from mezzo.policy import Policy
from mezzo.tools.memory import dry_run


@contextmanager
def taking_cuda_routes() -> Iterator[None]:
    """On this thread, for the runtimes that are made inside the block."""
    token = hardware.sizing_for_cuda.set(True)
    try:
        with _pytorchs_choices.held(None):
            yield
    finally:
        hardware.sizing_for_cuda.reset(token)


def _stands_for_cuda(operand: Tensor | None) -> bool:
    """An operand with values is small, and its op is computed, which needs a CPU's kernel."""
    running = dry_run.running() if hardware.sizing_for_cuda.get() else None
    return running is not None and (operand is None or not running.has_values(operand))


def fusing_casts(policy: Policy) -> AbstractContextManager[None]:
    return _fused_casts.held(None) if policy.fp8 and hardware.sizing_for_cuda.get() else nullcontext()


def _fuse_casts(_: None) -> Callable[[], None]:
    from mezzo.engine import fp8_linear

    run = fp8_linear.run

    def run_as_if_compiled(function: Any, tensors: tuple[Tensor, ...], flags: tuple[bool, ...], native: bool) -> Any:
        running = dry_run.running()
        if running is None or not (native and hardware.sizing_for_cuda.get()):
            return run(function, tensors, flags, native)
        with running.fusing() as results:
            returned = run(function, tensors, flags, native)
            results += tensors_in((returned,), {})
        return returned

    fp8_linear.run = run_as_if_compiled
    return lambda: setattr(fp8_linear, "run", run)


_pytorchs_choices = SharedSetting[None](lambda _: as_on_cuda.install(_stands_for_cuda))
_fused_casts = SharedSetting(_fuse_casts)
