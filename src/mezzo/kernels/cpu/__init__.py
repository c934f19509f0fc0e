"""Fast routes for the CPU."""

from mezzo.kernels.cpu.python_builtins import plain_builtins

__all__ = ["plain_builtins"]
