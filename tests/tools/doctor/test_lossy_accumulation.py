import functools

import pytest
import torch
import torch.nn.functional as F

from tests.tools.doctor import support
from tests.tools.doctor.support import (
    BF16,
    FP32,
    assert_blames,
    assert_silent,
    every_context,
    examine,
    figure,
    ones,
    run_in,
    small_and_sampled,
)

caught = functools.partial(support.caught, "lossy-accumulation")


# A bf16 sum stops at 256 times its terms, so a few large ones first keep these loops short.
TERMS = [1.0] * 2 + [127.0] * 2 + [1.0] * 28


@pytest.mark.parametrize("inference", [False, True])
def test_a_count_that_sticks_at_256(inference):
    def program(faulty):
        with torch.inference_mode(inference):
            total = torch.zeros((), dtype=BF16 if faulty else FP32)  # shown
            for term in TERMS:
                total += term  # blamed

    assert f"32 terms this bf16 sum is 256, where fp32 gives {sum(TERMS):.0f}" in caught(program)


@small_and_sampled
def test_a_sum_that_is_bound_anew(size):
    def program(faulty):
        total = torch.zeros(size, dtype=BF16 if faulty else FP32)
        for term in TERMS:
            total = total + term  # blamed

    assert f"is 256, where fp32 gives {sum(TERMS):.0f}" in caught(program)


def test_gradients_summed_over_micro_batches():
    def program(faulty):
        weight = ones(4, BF16 if faulty else FP32)
        for term in TERMS:
            (weight * term).sum().backward()  # blamed

    message = caught(program)
    assert message.startswith("In backward")
    assert figure("is 256, where fp32 gives #", message) == pytest.approx(sum(TERMS), abs=2)


@every_context
def test_a_scan_whose_spacing_passes_its_terms(context):
    def program(faulty):
        return torch.full((1024,), 0.25, dtype=BF16 if faulty else FP32).cumsum(0)  # blamed

    unchanged = (program(True).diff() == 0).float().mean().item()
    message = assert_blames(examine(run_in, context, lambda: program(True)), "lossy-accumulation", program)
    assert "reaches 256" in message
    assert figure("#% of them", message) == round(100 * unchanged)
    assert_silent(run_in, context, lambda: program(False))


def test_a_kernel_that_adds_into_its_output():
    def program(faulty):
        totals = torch.zeros(2, dtype=BF16 if faulty else FP32)  # shown
        totals.index_put_((torch.zeros(1000).long(),), totals.new_ones(1000), accumulate=True)  # blamed

    assert "total is 256, where fp32 gives 1000" in caught(program)


def test_the_gradient_of_a_frequent_embedding():
    def program(faulty):
        table = ones((2, 4), BF16 if faulty else FP32)
        rows = F.embedding(torch.zeros(1000).long(), table)  # blamed
        rows.sum().backward()

    assert "total is 256, where fp32 gives 1000" in caught(program)


def test_reductions_with_an_fp32_total_are_no_fault():
    def program():
        x = torch.randn(4, 5000).bfloat16()
        return x.abs().sum(), x.mean(-1), (x - x.mean()).sum(), x.softmax(-1).cumsum(-1)

    assert_silent(program)


@pytest.mark.parametrize("draw", [torch.rand, torch.randn])
def test_a_short_sum_is_no_fault(draw):
    assert_silent(lambda: sum(draw(32, 16).bfloat16()))


def test_a_sum_that_stays_at_zero_is_no_fault():
    assert_silent(lambda: sum(torch.zeros(8, 4, dtype=BF16)))


def test_kahan_summation_is_no_fault():
    def program():
        total, excess = torch.zeros(2, 4, dtype=BF16)
        for term in TERMS:
            corrected = term - excess
            after = total + corrected
            excess = (after - total) - corrected
            total = after
        assert total[0] == sum(TERMS)

    assert_silent(program)
