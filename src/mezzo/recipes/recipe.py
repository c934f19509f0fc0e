"""What a recipe gives to the shared training loop, to `mezzo sample` and to `mezzo memory`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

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


class Task(Protocol):
    """A model with its data. The loop prepares `model` and hands it back to the methods."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def assets(self) -> Assets: ...

    @property
    def data_digest(self) -> str:
        """Changes whenever the data's content does."""

    def loss(self, model: Callable[..., Tensor], batch: int) -> tuple[Tensor, int]:
        """The mean loss on the run's `batch`-th batch, and the number of items in that mean.

        A batch depends on its number and the seed alone, so a checkpoint needs no loader state.
        """

    def evaluate(self, model: Callable[..., Tensor], *, final: bool) -> Evaluation:
        """Measure held-out data: a quick, fixed subset unless `final`. Leaves torch's random state alone."""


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
    # (settings, runtime, a folder for nameless temporary files, the assets if resuming from a checkpoint)
    task: Callable[[Any, Runtime, Path, Assets | None], Task]
    # (train settings, sample settings, runtime, the checkpoint, the assets)
    sample: Callable[[Any, Any, Runtime, Path, Assets], str]
    # (train settings)
    blueprint: Callable[[Any], Blueprint]
