import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo.recipes.data import batch_indices, generator_for


@given(st.integers(1, 30), st.integers(1, 50), st.integers(0, 2**63 - 1))
def test_each_example_comes_once_in_an_epoch(count, size, seed):
    stream = [index for batch in range(count) for index in batch_indices(count, size, seed, batch)]
    assert all(sorted(stream[start : start + count]) == list(range(count)) for start in range(0, len(stream), count))


def test_epochs_and_seeds_have_orders_of_their_own():
    assert len({tuple(batch_indices(20, 20, seed, epoch)) for seed in range(3) for epoch in range(3)}) == 9


def test_streams_repeat_and_differ():
    def draws():
        keys = [(seed, purpose, number) for seed in (0, 1, 2**32) for purpose in "ab" for number in (0, 1)]
        return [torch.rand(1, generator=generator_for(*key)).item() for key in keys]

    assert draws() == draws()
    assert len(set(draws())) == 12
