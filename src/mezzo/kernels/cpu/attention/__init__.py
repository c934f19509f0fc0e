"""Scaled dot-product attention in bf16, for x86 CPUs from AVX2 on.

`reference` defines the result, `eligibility` says when the kernel runs, and `operators` ties it to autograd
and `torch.compile`. `decoding` does both for the kernel of a few queries, which takes fp16 too. The other modules
need numba, and load with the first call.
"""

from mezzo.kernels.cpu.attention.decoding import decode
from mezzo.kernels.cpu.attention.eligibility import applies, dropout_as_in_fp32, supported
from mezzo.kernels.cpu.attention.operators import attend

__all__ = ["applies", "attend", "decode", "dropout_as_in_fp32", "supported"]
