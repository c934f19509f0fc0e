"""What a recipe gives to the shared training loop, to `mezzo sample` and to `mezzo memory`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from mezzo import Runtime
from mezzo.recipes.settings import SampleSettings, TrainSettings

# What a recipe needs besides its settings and weights once the data is gone, such as a vocabulary. JSON.
Assets = dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    """The loss on held-out data, and the recipe's own measure of quality there."""

    loss: float
    measure: str
    quality: float
    """Only the final evaluation's is reported, so the others may leave it NaN."""


class Task(ABC):
    """A model with its data. The loop prepares `model` and hands it back to the methods."""

    model: nn.Module
    assets: Assets
    data_digest: str
    """Changes whenever the data's content does."""
    earlier: "Stage | None" = None

    def begin(self) -> None:  # noqa: B027  (Most tasks have nothing to do here.)
        """Called before the first batch, once the earlier stage is trained."""

    @abstractmethod
    def loss(self, model: Callable[..., Tensor], batch: int) -> tuple[Tensor, int]:
        """The mean loss on the run's `batch`-th batch, and the number of items in that mean.

        A batch depends on its number and the seed alone, so a checkpoint needs no loader state.
        """

    def outputs(self, model: Callable[..., Tensor], batch: int) -> Tensor:
        """What the model answers on the way to that batch's loss. The loss itself averages errors away."""
        outputs: list[Tensor] = []

        def recording(*args: Any, **kwargs: Any) -> Tensor:
            outputs.append(model(*args, **kwargs))
            return outputs[-1]

        self.loss(recording, batch)
        return outputs[0]

    @abstractmethod
    def evaluate(self, model: Callable[..., Tensor], *, final: bool) -> Evaluation:
        """Measure held-out data: a quick, fixed subset unless `final`. Leaves torch's random state alone."""

    @abstractmethod
    def preview(self, model: Callable[..., Tensor]) -> bytes:
        """A file of samples, from the same draws each time. Leaves torch's random state alone."""


@dataclass(frozen=True)
class Stage:
    """A model that a task builds on, such as an autoencoder. The same loop trains it first, in a subfolder."""

    name: str
    task: Task
    settings: TrainSettings


@dataclass(frozen=True)
class Sample:
    content: bytes
    """The file."""
    text: str
    """What to print."""


@dataclass(frozen=True)
class Blueprint:
    """A task's shapes, without its weights or data."""

    build_model: Callable[[], nn.Module]
    loss: Callable[[nn.Module, int], Tensor]
    """The loss on a made-up batch of the given size."""


@dataclass(frozen=True, kw_only=True)
class Recipe:
    train_settings: type[TrainSettings]
    sample_settings: type[SampleSettings]
    # Of the files that hold previews and samples.
    suffix: str
    # (settings, runtime, the run's folder, the assets if resuming from a checkpoint)
    task: Callable[[Any, Runtime, Path, Assets | None], Task]
    # (train settings, sample settings, runtime, the run's folder, the assets)
    sample: Callable[[Any, Any, Runtime, Path, Assets], Sample]
    # (train settings)
    blueprint: Callable[[Any], Blueprint]
