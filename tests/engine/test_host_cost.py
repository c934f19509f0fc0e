"""On a GPU, Python is the bottleneck, so a step and a token may enter mezzo only so often."""

import pytest

pytest.importorskip("transformers")

from benchmarks.host_cost import calls, workload


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-split", "bf16-true", "bf16-compact"])
@pytest.mark.parametrize("loop", workload.LOOPS)
def test_a_step_makes_at_most_2000_calls(precision, loop, cuda):
    counted = calls.for_a_step(precision, loop, cuda)
    assert 0 < counted.total() <= 2000, counted.most_common(10)


def test_a_generated_token_makes_at_most_500_calls(cuda):
    counted = calls.for_a_token("bf16-true", cuda)
    assert 0 < counted.total() <= 500, counted.most_common(10)
