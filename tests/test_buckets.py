import torch

from mezzo.buckets import as_bytes, in_buckets


def test_a_bucket_stays_within_the_limit_unless_it_is_one_item():
    assert list(in_buckets([9, 2, 3, 1, 9, 4], int, limit=5)) == [[9], [2, 3], [1], [9], [4]]
    assert not list(in_buckets([], int, limit=5))


def test_bytes_are_those_of_the_values_whatever_the_view():
    matrix, wave = torch.randn(3, 4), torch.randn(3, dtype=torch.complex64)
    for view in (matrix.T, matrix[1, 2], matrix[:1, 2], wave.conj(), wave.conj().imag):
        assert as_bytes(view).numpy().tobytes() == view.numpy(force=True).tobytes()
