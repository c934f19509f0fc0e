"""From a loss to an optimiser step: accumulation, loss scaling, clipping and skipping."""

from mezzo.training.stepping import Step
from mezzo.training.updater import Updater

__all__ = ["Step", "Updater"]
