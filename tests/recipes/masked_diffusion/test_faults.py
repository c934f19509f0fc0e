"""What went wrong in the original: each fault in plain PyTorch, and then its absence here."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F

from mezzo import Runtime
from mezzo.recipes.masked_diffusion.model import QuizTransformer, denoising_loss, generate
from mezzo.recipes.masked_diffusion.quizzes import COLOURS, LAST, mark
from tests.support import Call, flat, relative_error


@pytest.fixture
def model():
    return QuizTransformer(grid_size=3, layers=1, heads=2, width=16)


def loss_of(model, quizzes):
    return denoising_loss(model, quizzes, quizzes.flip(2), mark(torch.full((len(quizzes),), LAST), quizzes))


def some_quizzes(count):
    return torch.randint(COLOURS, (count, 4, 3, 3))


def test_bf16_gets_no_loss_scale_since_one_changes_nothing(model):
    quizzes = some_quizzes(4)

    def plain_gradient(scale):
        with torch.autocast("cpu", torch.bfloat16):
            loss = 1e-8 * loss_of(model, quizzes)  # Far below the range of fp16.
        return flat(torch.autograd.grad(scale * loss, list(model.parameters()))) / scale

    def factor_on_the_loss(precision):
        rt = Runtime(precision, "cpu")
        factors = []
        prepared = copy.deepcopy(model)
        prepared, optimizer = rt.prepare(prepared, torch.optim.SGD(prepared.parameters()))
        with rt.autocast():
            loss = loss_of(prepared, quizzes)
        # A tensor's hook would see true units.
        loss.grad_fn.register_prehook(lambda gradients: factors.append(gradients[0]))
        rt.updater(optimizer)(loss)
        return factors[0]

    assert plain_gradient(1).any()
    assert torch.equal(plain_gradient(torch.amp.GradScaler("cpu").get_scale()), plain_gradient(1))
    assert factor_on_the_loss("bf16") == 1
    assert factor_on_the_loss("fp16") > 1


def test_updating_a_scaler_on_every_micro_batch_raises(model):
    scaler = torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of(model, some_quizzes(2))
    scaler.scale(loss).backward()
    with pytest.raises(AssertionError, match="No inf checks were recorded"):
        scaler.update()


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 2**-5), ("fp16", 2**-8)])
def test_calling_update_on_every_micro_batch_takes_the_whole_batchs_step(model, precision, tolerance):
    quizzes, before = some_quizzes(6), flat(model.parameters())
    expected = flat(torch.autograd.grad(loss_of(model, quizzes), list(model.parameters())))
    rt = Runtime(precision, "cpu")
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    update, stepped = rt.updater(optimizer, accumulate=3), []
    for part in quizzes.split([1, 2, 3]):
        with rt.autocast():
            loss = loss_of(model, part)
        stepped.append(update(loss, weight=len(part)).stepped)
    assert stepped == [False, False, True]
    assert relative_error(before - flat(model.parameters()), expected) < tolerance


def confident(lead):
    """A model whose bf16 logits put colour 0 ahead of the others by `lead`."""
    logits = (lead * (torch.arange(COLOURS) == 0)).bfloat16()
    return Call(lambda _, noised, marks: logits.expand(*noised.shape, COLOURS))


def test_the_loss_of_bf16_logits_keeps_fp32_accuracy():
    model, quizzes = confident(8), torch.zeros(8, 4, 6, 6, dtype=torch.long)
    exact = math.log1p(10 * math.exp(-8))
    assert F.cross_entropy(model(quizzes, None).flatten(0, 3), quizzes.flatten()) == 0
    rt = Runtime("bf16", "cpu")
    with rt.autocast():
        assert loss_of(rt.prepare(model), quizzes).item() == pytest.approx(exact, rel=1e-4)


def test_draws_from_bf16_logits_give_rare_colours_their_chance():
    model, quizzes = confident(8), torch.zeros(500, 4, 10, 10, dtype=torch.long)
    marks = torch.ones_like(quizzes, dtype=torch.bool)
    expected = quizzes.numel() * 10 / (10 + math.exp(8))

    def sigmas_off(drawn):
        return abs(drawn.count_nonzero() - expected) / math.sqrt(expected)

    logits = model(quizzes, marks)
    # The Gumbel trick. Uniform noise in bf16 comes no nearer to 1 than 2**-8, which a rare colour needs to win.
    # It is rounded here, since releases of PyTorch draw bf16 in different ways.
    uniform = torch.rand(logits.shape).bfloat16().clamp(max=1 - 2**-8)
    assert sigmas_off((logits - (-uniform.log()).log()).argmax(-1)) > 10
    prepared = Runtime("bf16-true", "cpu").prepare(model)
    assert sigmas_off(generate(prepared, quizzes, marks, steps=1, temperature=1, generator=torch.Generator())) < 4
