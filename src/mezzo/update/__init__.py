"""From a loss to an optimiser step: accumulation, loss scaling, clipping and skipping."""

from mezzo.update.updater import Step, Updater

__all__ = ["Step", "Updater"]
