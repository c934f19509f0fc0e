"""Linear layers and convolutions on 16-bit operands on a CPU: summed in fp32, and rounded once.

`routes` says which calls come here, and `operator` holds the reference and ties the kernels to autograd.
`convolution` does both for `conv2d`. The kernels' modules need numba, and load with the first call.
"""

from mezzo.kernels.cpu.matmul.flops import register_flops
from mezzo.kernels.cpu.matmul.routes import MOST_UNROUTED, attempt

__all__ = ["MOST_UNROUTED", "attempt", "register_flops"]
