"""From a loss to an optimiser step: accumulation, loss scaling, clipping and skipping."""

from mezzo.training.updater import Step, Updater

__all__ = ["Step", "Updater"]
