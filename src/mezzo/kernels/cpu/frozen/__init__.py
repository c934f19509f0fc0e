"""Frozen matrices in 8 and 4 bits on a CPU, as `reference.frozen` defines them. These modules need numba."""
