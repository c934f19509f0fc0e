"""The model, the objective, the sampler and the judge."""

import copy
import dataclasses
import io
import tomllib
from importlib import resources

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageColor

from mezzo import Runtime
from mezzo.recipes.masked_diffusion import QuizSolving, build_model
from mezzo.recipes.masked_diffusion.data import embedded_questions
from mezzo.recipes.masked_diffusion.model import (
    QuizTransformer,
    add_noise,
    choose_marks,
    denoising_loss,
    generate,
    in_sight,
)
from mezzo.recipes.masked_diffusion.quizzes import COLOURS, LAST, OUTSIDE, Attempt, Question, mark
from mezzo.recipes.masked_diffusion.settings import QuizSampleSettings, QuizSettings
from mezzo.recipes.masked_diffusion.solving import PALETTE, consensus, describe, draw_sheet, judge, score, solve
from tests.support import flat, relative_error


@pytest.fixture
def model():
    model = QuizTransformer(grid_size=4, layers=2, heads=2, width=16)
    torch.nn.init.normal_(model.copy_head.weight, std=0.1)  # It starts at zero, which would hide any fault in it.
    return model


@pytest.fixture
def quizzes():
    return torch.randint(COLOURS, (4, 4, 4, 4))


@pytest.fixture
def marks(quizzes):
    return mark(torch.arange(4), quizzes)


def sure_of(quizzes):
    return 50.0 * F.one_hot(quizzes, COLOURS)


def test_a_cell_sees_the_whole_quiz_and_its_marks_but_no_other_quiz(model, quizzes, marks):
    before, changed = model(quizzes, marks), quizzes.clone()
    changed[0, LAST, -1, -1] = (changed[0, LAST, -1, -1] + 1) % COLOURS
    after = model(changed, marks)
    assert (after[0] != before[0]).any(-1).all()
    assert torch.equal(after[1:], before[1:])
    assert (model(quizzes, marks.flip(0)) != before).any(-1).all()


def test_what_is_learned_of_one_pair_holds_for_the_other(model, quizzes, marks):
    swapped = model(quizzes.roll(2, 1), marks.roll(2, 1))
    torch.testing.assert_close(swapped.roll(2, 1), model(quizzes, marks))


def test_the_cells_in_sight_are_the_other_grids():
    pair = 100 + torch.arange(32).view(1, 2, 4, 4)
    around = [OUTSIDE, OUTSIDE, OUTSIDE, 100, 101, 102, 104, 105, 106]
    assert in_sight(pair)[0, 0, 1, 1].tolist() == [*around, 100, 101, 102, 103, 101, 105, 109, 113]
    assert torch.equal(in_sight(pair)[..., 0, :], in_sight(pair.flip(1))[..., 1, :])


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2**-8), ("bf16", 2**-5), ("bf16-true", 2**-5)]
)
def test_the_loss_and_its_gradient_match_float64(model, quizzes, marks, precision, tolerance):
    noised = add_noise(quizzes, marks, 0.1, torch.Generator())
    reference = copy.deepcopy(model).double()
    reference.compare.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    expected = -reference(noised, marks).log_softmax(-1).gather(-1, quizzes[..., None])[marks].mean()
    rt = Runtime(precision, "cpu")
    with rt.autocast():
        loss = denoising_loss(rt.prepare(model), quizzes, noised, marks)
    assert relative_error(loss, expected) < tolerance
    gradients = (flat(torch.autograd.grad(y, list(m.parameters()))) for y, m in [(loss, model), (expected, reference)])
    assert relative_error(*gradients) < tolerance


def test_the_original_config_has_the_originals_size():
    values = tomllib.loads((resources.files("mezzo.recipes.masked_diffusion") / "original.toml").read_text())
    del values["recipe"]
    with torch.device("meta"):
        model = build_model(settings := QuizSettings.parse(values))
    assert settings.grid_size == 10
    assert sum(p.numel() for p in model.parameters()) == pytest.approx(37e6, rel=0.05)


@pytest.mark.parametrize(("share", "chances"), [(0, [0, 0.5, 0, 0.5]), (0.2, [0.1, 0.4, 0.1, 0.4]), (0.5, [0.25] * 4)])
def test_one_whole_grid_of_each_quiz_is_marked(share, chances):
    cells = choose_marks(torch.zeros(4000, 4, 3, 3), share, torch.Generator()).sum((2, 3))
    assert cells.sort(1).values.unique(dim=0).tolist() == [[0, 0, 0, 9]]
    assert (cells / 9).mean(0).tolist() == pytest.approx(chances, abs=0.025)


@pytest.mark.parametrize("prompt_noise", [0.0, 0.1])
def test_the_marked_grid_gets_a_random_level_of_noise_and_the_prompt_its_setting(prompt_noise):
    clean = torch.full((1000, 4, 10, 10), COLOURS)  # No random colour equals this.
    hit = add_noise(clean, mark(torch.full((1000,), LAST), clean), prompt_noise, torch.Generator()) != clean
    assert hit[:, :LAST].double().mean().item() == pytest.approx(prompt_noise, rel=0.02)
    levels = hit[:, LAST].double().mean((1, 2))
    assert levels.min() < 0.2
    assert levels.max() == 1


def test_sampling_falls_through_the_levels_and_never_reads_the_answer():
    quizzes = torch.zeros(200, 4, 6, 6, dtype=torch.long)
    marks, seen = mark(torch.arange(200) % 4, quizzes), []

    def model(noised, _):
        seen.append(noised)
        return sure_of(quizzes + 3)

    result = generate(model, quizzes, marks, steps=4, temperature=1.0, generator=torch.Generator())
    assert torch.equal(result, 3 * marks)
    assert not any(noised[~marks].any() for noised in seen)
    assert (seen[0][marks].bincount() / marks.sum()).tolist() == pytest.approx([1 / COLOURS] * COLOURS, abs=0.015)
    levels = [(noised[marks] != 3).double().mean().item() * COLOURS / (COLOURS - 1) for noised in seen]
    assert levels == pytest.approx([1, 0.75, 0.5, 0.25], abs=0.02)


def test_the_judge_rejects_any_one_wrong_cell():
    for question in embedded_questions(5, 6, seed=0):
        answer = question.quizzes_XGHW[0, LAST]
        assert judge(question, answer).right is True
        for slip in torch.eye(36, dtype=torch.long).view(36, 6, 6):
            assert judge(question, (answer + slip) % COLOURS).right is False
        assert judge(dataclasses.replace(question, answer_is_known=False), answer).right is None


def test_an_input_is_right_if_the_examples_rule_takes_it_to_its_output():
    def dot(row, column, colour=1):
        return colour * F.one_hot(torch.tensor(3 * row + column), 9).view(3, 3)

    moves_right = Question("move", torch.stack([dot(0, 0), dot(0, 1), dot(1, 0), dot(1, 1)])[None], hidden=2)
    assert judge(moves_right, dot(1, 0)).right
    assert judge(moves_right, dot(1, 0) + dot(2, 2, colour=5)).right  # That cell crosses the edge.
    assert not judge(moves_right, dot(0, 1)).right  # It would have to move down.
    assert not judge(moves_right, dot(1, 1)).right


def test_quality_is_the_share_that_the_sampler_gets_exactly_right():
    task = QuizSolving(QuizSettings(eval_quizzes=10, batch_size=3), Runtime("fp32", "cpu"), None, None)
    truth = torch.cat([question.quizzes_XGHW for question in task.data.held_out])
    beliefs = truth.clone()
    beliefs[[1, 4, 9], LAST, 0, 0] = OUTSIDE

    def model(noised, marks):
        return sure_of(beliefs[(noised[:, None, :LAST] == truth[:, :LAST]).flatten(2).all(2).int().argmax(1)])

    state = torch.get_rng_state()
    evaluation = task.evaluate(model, final=True)
    assert (evaluation.quality, evaluation.loss) == pytest.approx((0.7, 3 * 50 / 360))
    assert task.evaluate(lambda noised, marks: sure_of(noised), final=True).quality == 0
    assert np.isnan(task.evaluate(lambda noised, marks: torch.nan * sure_of(noised), final=True).quality)
    assert task.preview(model) == task.preview(model)
    assert torch.equal(state, torch.get_rng_state())


def test_examples_outvote_one_that_misleads():
    assert consensus(torch.tensor([[[9, 9, 9]], [[1, 2, 0]], [[1, 2, 3]], [[0, 2, 3]]])).tolist() == [[1, 2, 3]]

    def repeats_the_example(noised, marks):
        return sure_of(noised.roll(2, 1))

    questions = [
        Question("three", torch.tensor([[0, 5, 0, 7], [0, 7, 0, 7], [0, 7, 0, 7]])[..., None, None]),
        Question("one", torch.tensor([[0, 5, 0, 7]])[..., None, None]),
        Question("open", torch.tensor([[0, 2, 0, OUTSIDE]])[..., None, None], answer_is_known=False),
    ]
    attempts = solve(repeats_the_example, questions, QuizSampleSettings(steps=2), 2, torch.device("cpu"))
    assert list(map(describe, attempts)) == ["three: right [[7]]", "one: wrong [[5]]", "open: unchecked [[2]]"]
    assert score(attempts) == "1 of 2 right (50.0%), and 1 more with no known answer."


def test_a_sheet_shows_the_expected_grid_only_where_the_answer_is_wrong():
    question = Question("a name far too long for a card " * 9, torch.arange(1, 5).view(1, 4, 1, 1).expand(1, 4, 6, 6))

    def colours(right):
        image = Image.open(io.BytesIO(draw_sheet([Attempt(question, torch.full((6, 6), 6), right)])))
        large = {rgb for area, rgb in image.getcolors(2**16) if area > 1000}
        return [number for number, colour in enumerate(PALETTE) if ImageColor.getrgb(colour) in large]

    assert colours(True) == colours(None) == [1, 2, 3, 6]
    assert colours(False) == [1, 2, 3, 4, 6]
