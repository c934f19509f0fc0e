"""The name under which the recipes import `Experiment`."""

from mezzo.tools.compare.comparison import Experiment as Contest

__all__ = ["Contest"]
