"""The table of every patch that a run makes, and the context in which they hold."""

import atexit
import dataclasses
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from mezzo import hardware, plan
from mezzo.distributed import users_ddp
from mezzo.engine import core, region
from mezzo.errors import muted, one_line
from mezzo.integrations import accelerate
from mezzo.policy import Policy
from mezzo.tools.run import children, cuda_stand_ins, device_patches, distributed, exports, regions
from mezzo.tools.run.mode import ScriptMode
from mezzo.tools.run.models import Models
from mezzo.tools.run.optimizers import Optimizers
from mezzo.tools.run.state import Run
from mezzo.tools.script.patches import Patch, applied, around


class Launch:
    """A device and a precision for somebody's script. Making one checks them."""

    def __init__(self, device: str | None, precision: str | Policy | None) -> None:
        if isinstance(precision, str) and os.path.isfile(precision):  # noqa: PTH113
            precision = os.path.abspath(precision)  # noqa: PTH100  A child process may start in another folder.
        self._asked = device, precision
        found = hardware.find_device(device or "auto")
        engine = None if precision is None else core.Engine(plan.make(precision, found, "single").policy, found)
        self.run = Run(found, engine)
        self._mode = ScriptMode(self.run)
        self._models = Models(self._mode)
        self._optimizers = Optimizers(self._mode, self._models)

    def table(self) -> list[Patch]:
        run = self.run
        device, precision = self._asked
        flags = [f"--device={device or 'auto'}", *[f"--precision={precision}"] * (precision is not None)]
        return [
            *(cuda_stand_ins.patches(run, self._mode.seeds) if run.redirects else ()),
            *device_patches.patches(self._mode),
            *distributed.patches(run),
            *exports.patches(run),
            *regions.patches(run),
            *self._models.patches(),
            *self._optimizers.patches(),
            *self._mode.patches(),
            *children.patches(run, self._in_thread, _Inheritance(device, run.policy), flags),
            around(plan, "make", self._make_plan),
            around(accelerate, "is_same_device", self._is_same_device),
        ]

    @contextmanager
    def applied(self) -> Iterator[None]:
        if not self.run.redirects and ":" in (self._asked[0] or ""):
            torch.cuda.set_device(self.run.device)
        core.install()
        users_ddp.install()
        self._mode.is_on = True
        environment = device_patches.without_hub_kernels() if self.run.redirects else nullcontext()
        with environment, applied(self.table()), self._models.hooked(), self._optimizers.hooked(), self._in_thread():
            try:
                yield
            finally:
                self._mode.is_on = False  # A thread that lives on keeps it on its stack.

    @contextmanager
    def _in_thread(self) -> Iterator[None]:
        with regions.restoring_switches(self.run), regions.whole_script(self.run), self._mode.present():
            yield

    def _make_plan(
        self, original: Callable[..., plan.Plan], precision: object, device: Any, strategy: str
    ) -> plan.Plan:
        """A script that uses mezzo itself gets the device and the policy through its own `Runtime`."""
        run = self.run
        run.has_runtime = True
        region.abandon()
        if run.policy is not None:
            run.changes.note(f"a Runtime was given {run.policy}")
        device = run.device if device == "auto" and run.redirects else self._mode.moves.device(device)
        return original(run.policy or precision, device, strategy)

    def _is_same_device(self, original: Callable[..., bool], named: Any, device: torch.device) -> bool:
        """An `Accelerator` names the device that the script sees."""
        return original(self._mode.moves.device(named), device)

    def summary(self) -> str:
        run = self.run
        lines = run.changes.lines()
        title = f"mezzo run: {run.policy or 'the precision of the script'} on {run.device}"
        title += "." if lines else ", with nothing to redirect or override."
        return "\n".join(map(one_line, [title, *(f"  {line}" for line in lines)]))


@dataclasses.dataclass(frozen=True)
class _Inheritance:
    device: str | None
    policy: Policy | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (self.device, self.policy)


_for_good = ExitStack()


def _inherit(device: str | None, policy: Policy | None) -> None:
    """In a spawned process, which is the script's until it ends."""
    with muted():  # The parent has given the notices.
        launch = Launch(device, policy)
    _for_good.enter_context(launch.applied())

    def summarise() -> None:
        process: Any = multiprocessing.current_process()
        if not process.daemon and process._identity == (1,) and launch.run.changes.lines():
            print(launch.summary(), file=sys.stderr)

    atexit.register(summarise)
