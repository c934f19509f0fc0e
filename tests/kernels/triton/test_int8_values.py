import pytest
import torch

from mezzo.errors import MezzoError
from mezzo.kernels import int8
from mezzo.kernels.reference import int8 as reference

pytest.importorskip("triton")
from mezzo.kernels.triton import int8 as kernels

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_the_kernels_give_the_references_bits(place, dtype):
    assert int8.compare((kernels.encode, kernels.decode), dtype, place) is None


def test_a_wrong_kernel_is_refused_at_its_first_use(through_triton, monkeypatch):
    monkeypatch.setattr(int8, "has_vectors", lambda: False)
    values = torch.randn(70, device=through_triton)
    assert torch.equal(int8.encode(values)[0].cpu(), reference.encode(values.cpu())[0])
    monkeypatch.setattr(kernels, "decode", lambda values, codes, scales: values.zero_())
    with pytest.raises(MezzoError, match="decoded from int8 differ"):
        int8.encode(values)
