"""Which `backward()` calls of an fp16 program are a training loop's, whose gradients only a step reads.

A site is the call stack of a pass into empty gradients. Its first pass is watched until the next step is over. If the
user's code has not read a `.grad` by then, a later pass from there may overflow and leave the step to skip.
"""

import inspect
import weakref
from collections.abc import Callable, Iterable
from types import FrameType

from torch import Tensor, nn

from mezzo._torch import hooks
from mezzo._torch.compiler import leave_uncompiled
from mezzo.engine.loss_scale import CEILING, LossScale
from mezzo.engine.records import peek

# Good steps since the scale last changed. Until then an overflow is likely, and a repeat saves the step.
_SETTLED = 2


class CallSites:
    def __init__(self, scale: LossScale) -> None:
        self._scale = scale
        self._latest: dict[int, int] = {}  # The count of good steps at each site's latest pass.
        self._read: set[int] = set()
        self._watched: set[int] = set()
        self._watched_at = self._progress()
        self._step_depth = 0  # A closure's pass is inside a step.
        self._mended: list[float] = []  # The scales on which watched passes ended after an overflow.

    def is_training(self, site: int) -> bool:
        """Of a pass that is about to start there."""
        self._scale.fitted = CEILING  # That of an earlier pass, such as a saliency map's, says nothing about training.
        steps = self._scale.good_steps
        follows_step = self._latest.get(site, steps) != steps
        self._latest[site] = steps
        return follows_step and steps >= _SETTLED and site not in self._read

    def watch(self, site: int, fitted: float) -> None:
        """After a pass that could be repeated, and has ended on this scale.

        A resumed run knows no site, and must repeat an undisturbed one. So at a settled scale, an overflow that only a
        step would have met skips that step, though the repeat has mended it.
        """
        if fitted < self._scale.value and self._scale.good_steps >= _SETTLED:
            self._scale.note(1.0)
            self._mended.append(fitted)
        else:
            self._scale.fitted = fitted
        self._watched.add(site)
        self._watched_at = self._progress()
        self._step_depth = hooks.step_depth()
        _watch.add(self)

    def has_stepped(self) -> bool:
        """Since the passes that are being watched."""
        return self._watched_at != self._progress()

    def _progress(self) -> tuple[int, float]:
        return self._scale.good_steps, self._scale.value

    def see_read(self, reader: FrameType) -> None:
        """PyTorch's own code clips and clears, which an overflow does no harm to unless it is told to raise."""
        if str(reader.f_globals.get("__name__")).startswith(("torch.", "mezzo.")):
            if not hooks.raises_on_non_finite_norm(reader):
                return
        elif hooks.step_depth() > self._step_depth:
            return
        self._read |= self._watched
        if self._mended and not self.has_stepped():
            self._scale.note(-len(self._mended))
            self._scale.fitted = self._mended[-1]
        self.stop_watching()

    def stop_watching(self) -> None:
        self._watched.clear()
        self._mended.clear()
        _watch.watchers.discard(self)
        _watch.end_if_unused()


def current_site(models: Iterable[nn.Module]) -> int:
    """One loop may train a model and then measure it, so the models' modes count too."""
    parts: list[object] = [model.training for model in models]
    frame = inspect.currentframe()
    while frame is not None:
        parts.append((id(frame.f_code), frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(parts))


class _Watch:
    """On every parameter's `.grad`. It costs a Python call for each read, so it lasts no longer than it must."""

    def __init__(self) -> None:
        self.watchers: weakref.WeakSet[CallSites] = weakref.WeakSet()
        self._undo: Callable[[], None] | None = None

    def add(self, sites: CallSites) -> None:
        self.watchers.add(sites)
        self._undo = self._undo or hooks.watch_reads(nn.Parameter, "grad", self._see_read)

    def end_if_unused(self) -> None:
        if self._undo is not None and not self.watchers:
            self._undo()
            self._undo = None

    @leave_uncompiled
    def _see_read(self, parameter: Tensor, reader: FrameType) -> None:
        engine = peek(parameter).engine
        sites = None if engine is None else engine.call_sites
        if sites is not None and sites in self.watchers:
            sites.see_read(reader)


_watch = _Watch()


def before_pass() -> None:
    """End the watch on passes whose step is over."""
    for sites in list(_watch.watchers):
        if sites.has_stepped():
            sites.stop_watching()
    _watch.end_if_unused()  # An engine may have been freed.
