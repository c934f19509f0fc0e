"""The routes that only a large tensor takes, made to take small ones."""

import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mezzo.kernels.cpu import cross_entropy, pages
from tests.support import OpLog, cpu_runtime, derivatives, relative_error


@pytest.fixture(scope="class")
def all_are_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "LARGE_BYTES", 0)
        patch.setattr(pages, "_madvise", None)
        patch.setattr(cross_entropy, "_CHUNK_ELEMENTS", 100)
        yield


def in_bf16(function):
    return cpu_runtime("bf16").autocast()(function)


@pytest.mark.usefixtures("all_are_large")
class TestCrossEntropy:
    @given(
        st.integers(2, 12),
        st.integers(2, 70),
        st.sampled_from(["mean", "sum", "none"]),
        st.sampled_from([-100, 1]),
        st.sampled_from([torch.float32, torch.bfloat16]),
    )
    def test_the_loss_and_its_gradient_match_float64(self, rows, classes, reduction, ignored, dtype):
        generator = torch.Generator().manual_seed(rows)
        logits = (3 * torch.randn(rows, classes, generator=generator) + 100).to(dtype).requires_grad_()
        targets = torch.randint(classes, (rows,), generator=generator)
        targets[0] = ignored
        targets[1] = 0
        options = {"reduction": reduction, "ignore_index": ignored}
        with OpLog() as log:
            loss = in_bf16(F.cross_entropy)(logits, targets, **options)
            weights = torch.rand(loss.shape, generator=generator)
            (grad,) = torch.autograd.grad(loss, logits, weights)
        assert (loss.dtype, log.dtypes("_log_softmax_backward_data")) == (torch.float32, [])
        wide = logits.double()
        exact = F.cross_entropy(wide, targets, **options)
        torch.testing.assert_close(loss, exact.float())
        torch.testing.assert_close(grad, torch.autograd.grad(exact, wide, weights.double())[0].to(dtype))

    @pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2}, {"weight": torch.arange(1.0, 31)}])
    def test_options_and_second_derivatives_are_pytorchs(self, options):
        logits = torch.randn(7, 30, requires_grad=True)
        targets = torch.tensor([3, -100, 29, 0, 3, 8, 1])

        def loss(logits):
            return F.cross_entropy(logits, targets, **options)

        assert max(map(relative_error, derivatives(in_bf16(loss), [logits]), derivatives(loss, [logits]))) < 1e-5

    def test_ignoring_every_row_gives_nan_with_no_gradient(self):
        logits = torch.randn(3, 5, requires_grad=True)
        loss = in_bf16(F.cross_entropy)(logits, torch.full((3,), -100))
        loss.backward()
        assert loss.isnan()
        assert not logits.grad.any()

    def test_a_target_out_of_range_is_refused(self):
        with pytest.raises(IndexError, match="out of bounds"):
            in_bf16(F.cross_entropy)(torch.randn(2, 5), torch.tensor([0, 5]))


@pytest.mark.usefixtures("all_are_large")
class TestCastsAndTables:
    def test_a_cast_keeps_the_layout_and_both_derivatives(self):
        x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last).requires_grad_()
        found, expected = (
            derivatives(cast, [x]) for cast in (lambda x: pages.cast(x, torch.bfloat16), torch.Tensor.bfloat16)
        )
        assert found[0].stride() == x.stride()
        assert all(map(torch.equal, found, expected))

    @pytest.mark.parametrize("padding", [None, 2, -1])
    def test_a_tables_gradients_are_pytorchs(self, padding):
        table = nn.Parameter(torch.randn(6, 4))
        tokens = torch.tensor([[2, 5, 0], [2, 0, 0]])

        def embed(table):
            return F.embedding(tokens, table, padding)

        with OpLog() as log:
            found = derivatives(in_bf16(embed), [table])
        assert log.dtypes("embedding_dense_backward") == []
        torch.testing.assert_close(found, derivatives(embed, [table]))


@pytest.mark.skipif(
    sys.platform != "linux" or not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages"
)
def test_a_large_tensor_asks_for_huge_pages():
    tensor = pages.empty(torch.empty(0), (2**24,))
    middle = tensor.data_ptr() + tensor.nbytes // 2
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
