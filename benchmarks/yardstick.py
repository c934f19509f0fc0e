"""A fixed piece of work to time beside a measurement, so that a machine's drift can be told from a program's growth."""

import time

import torch

SIZE, PRODUCTS = 256, 8


class Yardstick:
    def __init__(self):
        self._matrix, self._out = torch.ones(SIZE, SIZE), torch.empty(SIZE, SIZE)

    def seconds(self):
        """Of CPU time. It allocates nothing, so a program that fragments the heap does not slow it too."""
        self._multiply()  # Brings the operands back into the cache.
        started = time.process_time()
        for _ in range(PRODUCTS):
            self._multiply()
        return time.process_time() - started

    def _multiply(self):
        torch.mm(self._matrix, self._matrix, out=self._out)
