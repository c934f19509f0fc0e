"""A linear layer and its cross-entropy, a chunk of tokens at a time. `reference/linear_cross_entropy.py` defines it.

`chunks` computes the losses and the gradients, and `operator` ties that to autograd and to the compiler.
"""

from mezzo.kernels.linear_cross_entropy.operator import loss

__all__ = ["loss"]
