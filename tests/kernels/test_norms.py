import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo.engine.gradients import total_norm
from mezzo.kernels.cpu import eligibility, norms
from tests.support import HALF_DTYPES, OpLog

pytestmark = pytest.mark.skipif(not eligibility.has_vectors(), reason="needs AVX2")


@given(st.lists(st.integers(1, 50_000), min_size=1, max_size=4), st.sampled_from(list(HALF_DTYPES.values())))
def test_the_norm_is_float64s_at_any_sizes_and_layouts(sizes, dtype):
    generator = torch.Generator().manual_seed(sizes[0])
    tensors = [(300 * torch.randn(size, 3, generator=generator)).to(dtype) for size in sizes]
    tensors += [tensors[0].T, tensors[0][:, 1]]
    torch.testing.assert_close(torch.ops.mezzo.total_norm(tensors), norms.reference(tensors), rtol=1e-5, atol=0)


@pytest.mark.parametrize("last", [1.0, torch.inf, torch.nan])
def test_the_updaters_norm_takes_one_pass_and_sees_the_last_element(last):
    gradient = torch.ones(norms.MIN_ELEMENTS + 1, dtype=torch.bfloat16)
    gradient[-1] = last
    with OpLog() as log:
        norm = total_norm([gradient], gradient.device)
    assert (len(log.dtypes("total_norm")), log.dtypes("copy_")) == (1, [])
    torch.testing.assert_close(norm, norms.reference([gradient]), rtol=1e-7, atol=0, equal_nan=True)
