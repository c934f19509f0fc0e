"""A linear layer and its cross-entropy, a chunk of tokens at a time. `reference/linear_cross_entropy.py` defines it.

`chunks` has the matmuls, `softmax` the step between them, and `operator` ties those to autograd and the compiler.
"""

from mezzo.kernels.linear_cross_entropy.operator import loss, summarise

__all__ = ["loss", "summarise"]
