"""Draws, steppers and guidance. The network runs in low precision, and all that adds up around it in fp32 or wider."""

from mezzo.sampling.draws import categorical
from mezzo.sampling.steppers import ddim, euler, guided, plms

__all__ = ["categorical", "ddim", "euler", "guided", "plms"]
