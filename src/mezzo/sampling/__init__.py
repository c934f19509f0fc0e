"""Draws, steppers and guidance. The network runs in low precision, and all that adds up around it in fp32 or wider.

Example:
    >>> denoise = mezzo.sampling.guided(lambda x, sigma: x * 0 + 1, lambda x, sigma: x * 0, scale=3)
    >>> mezzo.sampling.euler(denoise, torch.zeros(1, 2), sigmas=[1.0, 0.5, 0.0], predicts="clean")
    tensor([[3., 3.]])
"""

from mezzo.sampling.draws import categorical
from mezzo.sampling.steppers import ddim, euler, guided, plms

__all__ = ["categorical", "ddim", "euler", "guided", "plms"]
