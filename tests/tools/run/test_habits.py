"""Less common habits of scripts, each of which could go wrong without a word."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo._torch.patch_points import HAS_TORCHSCRIPT
from tests.support import flat, relative_error, small_network
from tests.tools.run.support import BF16, FP32, launched, old_spellings


def saliency():
    model, x = small_network(), torch.randn(4, 8, requires_grad=True)
    for _ in range(2):
        (100 * model(x)).sum().backward()
    return flat([x.grad, model[0].weight.grad])


def leaf_inside_a_checkpoint():
    model, x, offset = small_network(), torch.randn(4, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    checkpoint(lambda x: model(x + offset), x, use_reentrant=True).mean().backward()
    return flat([x.grad, offset.grad])


def gradient_of_an_activation():
    model = small_network()
    hidden = model[0](torch.randn(4, 8)).float()
    model[1:](hidden).mean().backward(inputs=[hidden])
    return hidden.grad


@pytest.mark.parametrize("script", [saliency, leaf_inside_a_checkpoint, gradient_of_an_activation])
def test_gradients_under_the_hidden_scale_are_those_of_fp32(script):
    wanted = script()
    torch.manual_seed(0)
    with launched("fp16"):
        found = script()
    assert relative_error(found, wanted) < 0.01


def test_an_optimiser_that_steps_inside_backward_skips_an_overflow():
    with launched("fp16"):
        layer = nn.Linear(8, 1, bias=False)
        start, optimizer = layer.weight.detach().clone(), torch.optim.SGD(layer.parameters(), lr=1e-3)
        layer.weight.register_post_accumulate_grad_hook(lambda _: optimizer.step() or optimizer.zero_grad())
        for _ in range(6):
            layer(torch.ones(4, 8)).sum().backward()
    assert layer.weight.isfinite().all()
    assert (layer.weight < start).all()


def test_halves_from_numpy_become_fp32_and_an_overridden_cast_still_copies():
    with launched("fp32"):
        halves, x = np.full(2, 300, np.float16), torch.ones(2)
        moved = torch.from_numpy(halves).cuda(), torch.as_tensor(halves, device="cuda")
        assert [(each * each).tolist() for each in moved] == [[9e4, 9e4]] * 2
        x.half().zero_()
    assert x.tolist() == [1, 1]


def test_a_bare_half_parameter_is_trained_in_fp32():
    with launched("bf16"):
        prompt = nn.Parameter(torch.ones(2).half())
        torch.optim.SGD([prompt], lr=1e-4)
    assert prompt.dtype is FP32


def test_a_model_that_was_evaluated_first_is_widened_when_training_begins():
    with launched("bf16-true"):
        model, target, x = small_network(), small_network(), torch.randn(4, 8)
        with torch.no_grad():
            model(x), target(x)
        assert target[0].weight.dtype is BF16
        torch.optim.AdamW(model.parameters())
        snapshot = model[0].weight.detach().cuda().cpu()
        snapshot += 1e-5
    assert (model[0].weight.dtype, target[0].weight.dtype) == (BF16, FP32)
    assert (snapshot - model[0].weight).mean().item() == pytest.approx(1e-5, rel=0.01)


def test_an_unpickled_optimiser_takes_lean_steps_and_fp32_gradients():
    model = small_network()
    saved = pickle.dumps((model, torch.optim.SGD(model.parameters(), lr=1e-5)))
    with launched("bf16-split"):
        lean, optimizer = pickle.loads(saved)
        for _ in range(300):
            lean[0].bias.grad = torch.ones(16)
            optimizer.step()
    assert lean[0].bias.dtype is BF16
    assert (model[0].bias - lean[0].bias).mean().item() == pytest.approx(3e-3, rel=0.1)


@old_spellings
def test_generators_pickle_and_scalers_give_their_settings():
    with launched("bf16"):
        generator = torch.Generator("cuda").manual_seed(3)
        saved = pickle.dumps(copy.deepcopy(generator))
        assert torch.amp.GradScaler("cuda", init_scale=8.0).state_dict()["scale"] == 8
    assert pickle.loads(saved).initial_seed() == 3


@old_spellings
@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this release has no TorchScript")
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_models_trace():
    with launched("bf16"):
        model, x = small_network(), torch.randn(4, 8)
        traced = torch.jit.trace(model, x)
    assert torch.equal(traced(x), model(x))
