"""Scaled dot-product attention in bf16, for CPUs with AVX-512 bf16.

`reference` defines the result, `eligibility` says when the kernel runs, and `operators` ties it to autograd
and `torch.compile`. The other modules need numba, and load with the first call.
"""

from mezzo.kernels.attention.eligibility import applies, supported
from mezzo.kernels.attention.operators import attend

__all__ = ["applies", "attend", "supported"]
