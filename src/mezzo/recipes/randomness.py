"""Random choices that depend on the seed and a batch's number alone, so that a resumed run repeats them."""

import functools

import numpy as np
import torch


def generator_for(seed: int, purpose: str, number: int = 0) -> torch.Generator:
    """A stream of its own for each purpose and number. It is on the CPU, so a seed means the same on every device."""
    (state,) = np.random.SeedSequence([seed, number, *purpose.encode()]).generate_state(1, np.uint64)
    return torch.Generator().manual_seed(int(state))


def batch_indices(count: int, size: int, seed: int, batch: int) -> list[int]:
    """Which of `count` examples are in a batch. Each comes once before any comes again."""
    places = (divmod(place, count) for place in range(batch * size, (batch + 1) * size))
    return [int(_shuffled(count, seed, epoch)[place]) for epoch, place in places]


@functools.lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> np.ndarray:
    return torch.randperm(count, generator=generator_for(seed, "order", epoch)).numpy()
