"""The 4-bit formats, and Adam on them."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mezzo import formats
from mezzo.formats import FP32, SIGNED4, UNSIGNED4
from mezzo.kernels import steps
from mezzo.kernels.cpu import steps as cpu_steps
from mezzo.kernels.steps import Key, Packed, Slot, batched, checks, plain
from mezzo.kernels.steps.work import Variant
from mezzo.policy import UINT4
from tests.support import relative_error

CPU = torch.device("cpu")
KEY = Key(seed=1, step=2, parameter=3)
VARIANTS = [variant for variant in checks.variants() if {SIGNED4, UNSIGNED4} & set(variant.formats)]

any_bits = st.lists(st.integers(-(2**31), 2**31 - 1), max_size=40)
edges = st.lists(st.floats(width=32), min_size=1, max_size=40)


def repacked(values, signed, key=KEY):
    return steps.unpack(steps.pack(values, signed, key, 1, UINT4), signed)


def stored_by_each_route(make_work):
    results = []
    for run in (cpu_steps.run, batched.run, plain.run):
        work = make_work()
        run(work)
        results.append([tensor.view(torch.uint8).tolist() for row in work.tensors for tensor in row if len(tensor)])
    return results


def adam(gradients, dtype, betas=(0.9, 0.999)):
    """Each step at a rate of 1, and the moments."""
    weight = torch.zeros_like(gradients[0])
    moments = tuple(steps.packed_zeros(weight.shape, CPU, dtype) if dtype else weight.clone() for _ in range(2))
    options = {"lr": 1.0, "eps": 1e-30, "weight_decay": 0.0, "decoupled": True, "maximize": False, "grad_factor": 1.0}
    moves = []
    for step, grad in enumerate(gradients, 1):
        steps.adam([Slot(weight.zero_(), None, grad, moments, Key(7, step, 0), step)], betas=betas, **options)
        moves.append(weight.clone())
    return torch.stack(moves), moments


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_stored_bits_mean_what_the_docs_say():
    codes = torch.tensor([0x10, 0xF3, 0x08], dtype=torch.uint8)
    signed = steps.unpack(Packed(codes, torch.tensor([0x3F00], dtype=torch.int16), torch.Size([5])), signed=True)
    assert signed[:4].tolist() == [0, 0.5, 3, -14]
    assert signed[4].isnan()
    scales = torch.tensor([126 << 3 | 7], dtype=torch.int16)
    assert steps.unpack(Packed(codes, scales, torch.Size([5])), signed=False).tolist() == [0, 1, 4, 2**14, 2**7]
    assert SIGNED4.nbytes(32) == UNSIGNED4.nbytes(32) == 18


@settings(max_examples=25)
@given(st.sampled_from(VARIANTS), st.lists(st.integers(0, 300), max_size=3))
def test_every_route_steps_any_sizes_as_the_reference_does(variant, sizes):
    kernel, in_buckets, expected = (checks.sample(variant, CPU, (999, *sizes), counted=False) for _ in range(3))
    cpu_steps.run(kernel)
    batched.run(in_buckets)
    plain.run(expected)
    assert checks.mismatch(kernel, expected) is None
    assert checks.mismatch(in_buckets, expected) is None


@given(st.booleans(), any_bits, edges)
def test_any_values_are_stored_alike_by_every_route_and_then_stay_as_they_are(signed, bits, floats):
    values = torch.cat([torch.tensor(bits, dtype=torch.int32).view(torch.float32), torch.tensor(floats)])

    def make_work():
        work = checks.sample(Variant("copy", (FP32, formats.PACKED_FORMATS[UINT4][signed])), CPU, (len(values),))
        work.tensors[0][0].copy_(values)
        return work

    kernel, *others = stored_by_each_route(make_work)
    assert others == [kernel] * 2
    once = repacked(values, signed)
    assert torch.equal(once.isfinite(), values.isfinite())
    # A checkpoint that holds the values in bf16 relies on this.
    twice = repacked(once.bfloat16().float(), signed, Key(4, 5, 6))
    torch.testing.assert_close(twice, once, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("signed", [True, False])
def test_packing_a_million_values_again_changes_none(signed):
    once = repacked(random(2**15, 32) * torch.logspace(-25, 25, 2**15)[:, None], signed)
    assert torch.equal(repacked(once.bfloat16().float(), signed, Key(4, 5, 6)), once)


@pytest.mark.parametrize("signed", [True, False])
def test_rounding_has_no_bias(signed):
    block = torch.logspace(0, -2, 32) * 1.1 * (random(32).sign() if signed else 1)
    mean = repacked(block.repeat(2**15, 1), signed).double().mean(0)
    torch.testing.assert_close(mean, block.double(), rtol=0.03, atol=0)
    assert relative_error(mean, block) < 2e-3


def test_a_second_moment_beside_an_outlier_is_raised_and_never_flushed():
    values = torch.tensor([1.0, 1e-6, 1e-38, 0.0] * 8 + [1e-6] * 32)
    found = repacked(values, signed=False)
    assert found[:4].tolist() == [1, 2**-14, 2**-14, 0]
    assert relative_error(found[32:], values[32:]) < 2**-4


def test_the_moments_of_a_quiet_row_decay():
    gradients = torch.zeros(1000, 2048)
    gradients[0] = random(2048)
    moves, (first, second) = adam(gradients, UINT4)
    exact_moves, (_, exact) = adam(gradients, None)
    assert not steps.unpack(first, signed=True).any()
    assert steps.unpack(second, signed=False).sum() == pytest.approx(exact.sum().item(), rel=0.1)
    assert moves.sum(0).abs().mean() == pytest.approx(exact_moves.sum(0).abs().mean().item(), rel=0.2)


def test_rounding_adds_little_to_the_noise_of_the_gradients():
    gradients = random(1500, 1024) + 0.05
    found, exact = (adam(gradients, dtype)[0].sum(0) for dtype in (UINT4, None))
    assert found.mean() == pytest.approx(exact.mean().item(), rel=0.1)
    assert (found / found.mean()).var() < 1.6 * (exact / exact.mean()).var()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.95)])
def test_no_step_beside_an_outlier_is_larger_than_adam_allows(betas):
    sizes = torch.full((32,), 3e-3)
    sizes[0] = 1
    moves, _ = adam((random(100, 256, 32) + 1) * sizes, UINT4, betas)
    beta1, beta2 = betas
    ratio = (1 - beta1) / math.sqrt((1 - beta2) * (1 - beta1**2 / beta2))
    for step, move in enumerate(moves, 1):
        assert move.abs().max() <= 1.0001 * ratio * math.sqrt(1 - beta2**step) / (1 - beta1**step)


@pytest.mark.parametrize("betas", list(itertools.product((0.0, 0.9, 0.99), (0.0, 0.5, 0.999))))
def test_the_bound_leaves_exact_moments_alone(betas):
    # Equal values have the finest grids, and growing ones come nearest to the bound.
    gradients = torch.logspace(0, 1, 20)[:, None].repeat(1, 4096)
    found, exact = (adam(gradients, dtype, betas)[0].mean(1) for dtype in (UINT4, None))
    torch.testing.assert_close(found, exact, rtol=0.1, atol=0)
