"""The formats that hold weights and moments in 16 and 8 bits, and optimiser steps over them in one pass.

`formats` describes what is stored, `rules` holds the arithmetic of a step, and `reference` defines the rest in
plain PyTorch. The CPU kernel (`launch`, `kernel` and `blocks`) needs numba, and loads with the first call.
"""

from mezzo.formats import Packed
from mezzo.kernels.reference.noise import Key
from mezzo.kernels.steps.conversions import join, pack, packed_zeros, round_stochastically, split, unpack
from mezzo.kernels.steps.optimizers import Slot, adam, sgd

__all__ = [
    "Key",
    "Packed",
    "Slot",
    "adam",
    "join",
    "pack",
    "packed_zeros",
    "round_stochastically",
    "sgd",
    "split",
    "unpack",
]
