import pytest
import torch

from tests.integrations.accelerate_loop import ORDERS, build, isolated, share_of_change, train, weights
from tests.support import relative_error


def train_and_resume(precision, order, folder):
    with isolated():
        run = build(precision, order, mixed="bf16", checkpointing=True)
        assert isinstance(run.model, torch.nn.parallel.DistributedDataParallel)
        first = train(run), weights(run)
        run.accelerator.save_state(folder)
        run.accelerator.wait_for_everyone()
        train(run)
        whole = weights(run)
        run = build(precision, order, mixed="bf16", checkpointing=True)
        run.accelerator.load_state(folder)
        train(run)
        return *first, whole, weights(run)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("precision", ["fp16", "bf16-split", "bf16-compact", "bf16-minimal"])
def test_two_ranks_train_as_one_does_in_fp32_and_resume(on_ranks, precision, order, tmp_path):
    with isolated():
        exact = build(None, batch=8)
        exact_norms, exact_weights = train(exact), weights(exact)
    ours, theirs = on_ranks(2, train_and_resume, precision, order, tmp_path)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    norms, found, whole, resumed = ours
    assert relative_error(norms, exact_norms) < 2**-6
    assert 0.85 < share_of_change(found, exact_weights) < 1.15
    assert torch.equal(resumed, whole)
