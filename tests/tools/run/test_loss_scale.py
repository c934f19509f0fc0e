"""Under fp16, a script that has no scaler."""

import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import flat, relative_error, small_network
from tests.tools.run.support import gradient_of, launched, loss_of, train

TINY = 1e-7


def in_fp16_and_fp32(script):
    model = small_network()
    expected = script(copy.deepcopy(model))
    with launched("fp16"):
        return script(model), expected


def assert_as_in_fp32(script):
    assert 0 < relative_error(*in_fp16_and_fp32(script)) < 0.01


@pytest.mark.parametrize("factor", [2.0**14, 2.0**20])
def test_a_loss_that_is_scaled_by_hand_fits_at_once_in_a_pass_that_cannot_be_repeated(factor):
    def script(model):
        torch.optim.SGD(model.parameters())
        model[0].weight.register_post_accumulate_grad_hook(lambda weight: None)
        (loss_of(lambda x: model(x) / 64) * factor).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_tiny_gradients_survive_in_true_units():
    def script(model):
        (loss_of(model) * TINY).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)
    with launched(), torch.autocast("cuda"):
        assert script(small_network()).count_nonzero() < 20


def test_a_disabled_scaler_counts_as_none():
    def script(model):
        torch.amp.GradScaler("cpu", enabled=False).scale(loss_of(model) * TINY).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_clipping_sees_true_units():
    def script(model):
        loss_of(model).backward()
        return nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    assert_as_in_fp32(script)


def test_a_hook_on_a_weight_sees_true_units():
    def script(model):
        seen = []
        model[0].weight.register_hook(seen.append)
        loss_of(model).backward()
        return seen[0]

    assert_as_in_fp32(script)


def test_gradients_accumulate():
    def script(model):
        for seed in range(3):
            (loss_of(model, seed) * TINY).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_an_input_gets_its_gradient_from_a_given_seed():
    def script(model):
        x = torch.ones(2, 8, requires_grad=True)
        model(x).float().backward(torch.full((2, 4), TINY))
        return x.grad

    assert_as_in_fp32(script)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_weights_are_unscaled_once(reentrant):
    def script(model):
        (loss_of(lambda x: checkpoint(model[1:], model[0](x), use_reentrant=reentrant)) * TINY).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_autograd_grad_keeps_tiny_gradients_and_retries_large_ones():
    for factor in (TINY, 100):
        assert_as_in_fp32(lambda model, by=factor: flat(torch.autograd.grad(loss_of(model) * by, model.parameters())))


def test_a_gradient_penalty():
    def script(model):
        x = torch.ones(4, 8, requires_grad=True)
        [slope] = torch.autograd.grad(model(x).float().sum(), x, create_graph=True)
        (slope.square().mean() / 4).backward()
        return model[0].weight.grad

    assert_as_in_fp32(script)


def test_a_hand_written_step():
    def script(model):
        before = flat(model.parameters())
        for seed in range(3):
            model.zero_grad()
            (loss_of(model, seed) / 4).backward()
            for weight in model.parameters():
                weight.data -= weight.grad
        return flat(model.parameters()) - before

    assert_as_in_fp32(script)


def test_a_loss_that_is_scaled_by_hand_is_not_scaled_again():
    def script(model):
        (loss_of(model) * 1024).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_a_closure_is_scaled_and_lowered():
    def script(model):
        def closure():
            (loss := loss_of(model) * TINY).backward()
            return loss

        before = flat(model.parameters())
        torch.optim.SGD(model.parameters(), 1 / TINY).step(closure)
        return flat(model.parameters()) - before

    assert_as_in_fp32(script)


@pytest.mark.parametrize("with_closure", [False, True])
def test_an_overflow_skips_the_step_until_the_scale_fits(caplog, with_closure):
    with launched("fp16"):
        model = small_network()
        train(model, torch.optim.SGD(model.parameters()), [0])  # Until a step, a pass that overflows is repeated.
        loss_of(model).backward()
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.5)
        before = flat(model.parameters())

        def closure():
            optimizer.zero_grad(set_to_none=False)  # A pass that adds to gradients is not repeated.
            (loss_of(model) * 100).backward()

        skipped = 0
        while not optimizer.state and skipped < 12:
            assert torch.equal(flat(model.parameters()), before)
            optimizer.step(closure if with_closure else closure())
            skipped += not optimizer.state
    assert 0 < skipped < 12
    assert flat(model.parameters()).isfinite().all()
    assert not torch.equal(flat(model.parameters()), before)
    assert caplog.text.count("Skipped a step, as its gradient overflowed fp16") == skipped


def test_an_overflow_in_one_micro_batch_skips_the_whole_step_and_no_other():
    with launched("fp16"):
        model = small_network()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        train(model, optimizer, [0])
        before = flat(model.parameters())
        for factor in (100, 0.1):
            (loss_of(model) * factor).backward()
        optimizer.step()
        assert torch.equal(flat(model.parameters()), before)
        train(model, optimizer, [0])
        assert not torch.equal(flat(model.parameters()), before)


def test_an_overflow_in_a_gradient_that_is_thrown_away_skips_nothing():
    """As a generator's loss leaves one in the discriminator."""
    with launched("fp16"):
        model = small_network()
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), flat(model.parameters())
        (loss_of(model) * 100).backward()
        train(model, optimizer, [0])
    assert not torch.equal(flat(model.parameters()), before)


def test_an_overflow_does_not_harm_a_hand_written_step():
    with launched("fp16"):
        model = small_network()
        (loss_of(model) * 100).backward()
    assert gradient_of(model).isfinite().all()
    assert gradient_of(model).any()


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_an_overflow_does_not_harm_a_hand_written_step_in_a_process_group(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # A process group replaces it for good.
    with launched("fp16"):
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        try:
            model = small_network()
            (loss_of(model) * 100).backward()
        finally:
            torch.distributed.destroy_process_group()
    assert gradient_of(model).isfinite().all()


def test_a_loss_with_a_large_weight_is_not_taken_for_a_scaled_one():
    def script(model):
        (loss_of(model) * TINY * 255).backward()
        return gradient_of(model)

    assert_as_in_fp32(script)


def test_a_retained_gradient_is_in_true_units():
    def script(model):
        hidden = model[0](torch.ones(8, 8))
        hidden.retain_grad()
        (model[1:](hidden).float().mean() / 4).backward()
        return hidden.grad

    assert_as_in_fp32(script)


def test_a_line_search_converges():
    with launched("fp16"):
        model = nn.Linear(8, 4)
        optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn="strong_wolfe", max_iter=8)

        def closure():
            optimizer.zero_grad()
            (loss := loss_of(model)).backward()
            return loss

        first = optimizer.step(closure)
    assert loss_of(model) < first / 10
