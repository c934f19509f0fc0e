"""The loss's Triton kernel against the plain head and loss in float64."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mezzo import MezzoError, linear_cross_entropy
from mezzo.kernels.reference.linear_cross_entropy import Options
from tests.engine.test_linear_loss import assert_close, plain, small_chunks

pytest.importorskip("triton")
from mezzo.kernels.triton import cross_entropy

pytestmark = pytest.mark.triton

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@settings(max_examples=20)
@given(
    words=st.sampled_from([2, 4095, 4096, 9001]),
    dtype=st.sampled_from(DTYPES),
    label_smoothing=st.sampled_from([0.0, 0.2]),
    scale=st.sampled_from([1.0, 0.3]),
    soft_cap=st.sampled_from([None, 30.0]),
    size=st.sampled_from([1, 100]),
)
def test_the_losses_and_gradients_are_exact(place, words, dtype, label_smoothing, scale, soft_cap, size):
    logits = (size * torch.randn(3, words, generator=torch.Generator().manual_seed(words))).to(dtype)
    targets = torch.tensor([words - 1, -100, 0])
    shares = torch.tensor([64.0, 0.0, -32.0])
    exact = logits.double().requires_grad_()
    values = exact * scale if soft_cap is None else soft_cap * torch.tanh(exact * scale / soft_cap)
    losses = torch.nn.functional.cross_entropy(values, targets, reduction="none", label_smoothing=label_smoothing)
    losses.backward(shares.double())
    found = logits.to(place, copy=True)
    options = Options(dtype, -100, label_smoothing, scale, soft_cap)
    without_gradient = cross_entropy.run(found, targets.to(place), None, options)
    assert torch.equal(found.cpu(), logits)
    found_losses = cross_entropy.run(found, targets.to(place), scale * shares.to(place), options)
    assert torch.equal(found_losses, without_gradient)
    torch.testing.assert_close(found_losses.cpu().double(), losses, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(found.cpu().double(), exact.grad, rtol=torch.finfo(dtype).eps, atol=5e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_words_count_for_nothing_and_a_nan_spreads(place, dtype):
    logits = torch.zeros(2, 4100, dtype=dtype, device=place)
    logits[0, :4096] = -torch.inf
    logits[1, 5] = torch.nan
    targets = torch.full((2,), 4099, device=place)
    losses = cross_entropy.run(logits, targets, torch.ones(2, device=place), Options(dtype))
    assert losses[0].exp().item() == pytest.approx(4)
    assert logits[0, 4095:].tolist() == [0, 0.25, 0.25, 0.25, -0.75]
    assert losses[1].isnan()
    assert logits[1].isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_loss_takes_it(through_triton, monkeypatch, dtype):
    def results(loss_of, dtype):
        hidden, weight, bias = inputs = [part.to(through_triton, dtype).requires_grad_() for part in operands]
        loss = loss_of(hidden, weight, torch.arange(6, device=through_triton), bias=bias, ignore_index=2)
        return [loss, *torch.autograd.grad(loss, inputs)]

    operands = [torch.randint(-2, 3, shape) / 4 for shape in ((6, 8), (50, 8), (50,))]
    with small_chunks(rows=4):
        assert_close(results(linear_cross_entropy, dtype), results(plain, torch.float64), dtype)
        right = cross_entropy.run
        monkeypatch.setattr(cross_entropy, "run", lambda *args: 1.01 * right(*args))
        with pytest.raises(MezzoError, match="disagrees with its reference"):
            results(linear_cross_entropy, dtype)


BUILD = """
import json, torch
from tests.kernels.triton import build, test_cross_entropy as tests
for dtype, options in zip(tests.DTYPES, [{}, {"soft_cap": 30.0}, {"label_smoothing": 0.1}]):
    operands = torch.zeros(2, 65536, dtype=dtype), torch.zeros(2).long(), torch.ones(2), tests.Options(dtype, **options)
    print(json.dumps(build.describe(*build.build(lambda: tests.cross_entropy.run(*operands), 90))))
"""


def test_it_compiles_for_a_gpu_moves_memory_in_vectors_and_spills_nothing():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    lines = subprocess.check_output([sys.executable, "-c", BUILD], env=environment, text=True).splitlines()
    builds = list(map(json.loads, lines))
    assert [(found["spilled"], found["vector_bytes_stored"] >= 16) for found in builds] == [(0, True)] * 3
