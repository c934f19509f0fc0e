"""A runtime that times its steps and measures its layers, while the user's function sees an ordinary one."""

import statistics
import warnings
from contextlib import ExitStack, nullcontext
from time import perf_counter
from typing import Any

from torch import Tensor

from mezzo._torch.compiler import never_traced
from mezzo.runtime import Runtime
from mezzo.tools.compare.peak import Peak
from mezzo.tools.compare.ranges import Ranges
from mezzo.tools.compare.records import Trial
from mezzo.training.updater import Step, Updater

# These pay for compiling, for the optimiser's state and for growing the heap.
WARM_UP_STEPS = 3
EARLY_MEASURED_STEPS, MEASURED_EVERY = (1, 4, 16), 48


class Observer:
    """Keeps the steps on which ranges are measured out of the time and the peak."""

    def __init__(self, peak: Peak) -> None:
        self.peak, self.ranges = peak, Ranges()
        self.steps = self.skipped = 0
        self.unmatched: list[str] = []
        self.scales_penalty = False
        """Then a loss is not finite whenever the loss scale is too high, which the updater mends."""
        self.measuring = False
        self._seconds: list[float] = []
        self._step_began = 0.0
        self._clock: Updater | None = None
        self._instruments = ExitStack()

    @property
    def step_seconds(self) -> float | None:
        """The median, which an evaluation now and then does not move."""
        return statistics.median(self._seconds) if self._seconds else None

    def begin_step(self) -> None:
        step = self.steps + 1
        if not self.measuring and (step in EARLY_MEASURED_STEPS or step % MEASURED_EVERY == 0):
            self.measuring = True
            self._instruments.enter_context(self.peak.paused())
            self._instruments.enter_context(self.ranges.measuring())
        self._step_began = perf_counter()

    def see(self, updater: Updater, outcome: Step) -> None:
        if not (outcome.stepped or outcome.skipped):
            return
        self.skipped += outcome.skipped
        self.ranges.settle(outcome.skipped)
        self._clock = self._clock or updater  # With several, as in a GAN, a step is a turn of the first.
        if updater is self._clock:
            self.steps += 1
            # A skipped step is quicker than a real one.
            if self.steps > WARM_UP_STEPS and not (self.measuring or outcome.skipped):
                self._seconds.append(perf_counter() - self._step_began)
            self.stop_measuring()
            self.begin_step()

    def stop_measuring(self) -> None:
        self._instruments.close()
        self.measuring = False


class ObservedRuntime(Runtime):
    def __init__(self, trial: Trial, observer: Observer) -> None:
        super().__init__(trial.policy, trial.device, "single")
        self._observer = observer

    def prepare(self, /, *objects: Any, **options: Any) -> Any:
        with warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("always", "keep_fp32")
            prepared = super().prepare(*objects, **options)
        said = (str(warning.message) for warning in caught)
        self._observer.unmatched += [message for message in said if message.startswith("keep_fp32")]
        for model in self._models:
            self._observer.ranges.add(model)
        return prepared

    def updater(self, *arguments: Any, **options: Any) -> Updater:
        updater = _ObservedUpdater(super().updater(*arguments, **options), self._observer)
        if not self._observer.steps:
            self._observer.begin_step()
        return updater


class _ObservedUpdater(Updater):
    def __init__(self, plain: Updater, observer: Observer) -> None:
        vars(self).update(vars(plain))
        self._observer = observer

    @never_traced
    def __call__(self, loss: Tensor, weight: float | Tensor = 1, retain_graph: bool = False) -> Step:
        watched = self._observer.measuring and isinstance(loss, Tensor) and loss.requires_grad
        with self._observer.ranges.backward_of(loss) if watched else nullcontext():
            outcome = super().__call__(loss, weight, retain_graph)
        self._observer.see(self, outcome)
        return outcome

    @never_traced
    def grad(self, *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
        self._observer.scales_penalty = self._policy.scale_loss
        return super().grad(*arguments, **options)

    @never_traced
    def flush(self) -> Step:
        outcome = super().flush()
        self._observer.see(self, outcome)
        return outcome
