"""Searching for the layers that a model needs in fp32."""

from mezzo.tools.tune.tuner import tune

__all__ = ["tune"]
