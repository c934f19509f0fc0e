import itertools

import numpy as np
import pytest
import torch

from mezzo.recipes.masked_diffusion.data import Embedded, embedded_questions
from mezzo.recipes.masked_diffusion.quizzes import OUTSIDE, RULES, draw_quizzes, is_held_out
from mezzo.recipes.masked_diffusion.settings import QuizSettings

INKS = range(1, 10)


def plain_outcomes(grid):
    """Every variant of every rule on an unpadded grid, written cell by cell."""

    def at(y, x):
        return grid[y][x] if 0 <= y < len(grid) and 0 <= x < len(grid[0]) else 0

    def each(colour):
        return [[colour(y, x) for x in range(len(grid[0]))] for y in range(len(grid))]

    outcomes = {("mirror", "rows"): grid[::-1], ("mirror", "columns"): [row[::-1] for row in grid]}
    for old, new in itertools.permutations(INKS, 2):
        outcomes["recolour", old, new] = [[new if cell == old else cell for cell in row] for row in grid]
    for dy, dx in [(0, 1), (0, -1), (1, 0), (-1, 0)]:
        outcomes["move", dy, dx] = each(lambda y, x, dy=dy, dx=dx: at(y - dy, x - dx))
        outcomes["grow", dy, dx] = each(lambda y, x, dy=dy, dx=dx: at(y, x) or at(y - dy, x - dx))
    near = each(lambda y, x: any(at(y + dy, x + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)))
    for ink in INKS:
        outcomes["frame", ink] = each(lambda y, x, ink=ink: at(y, x) or ink * near[y][x])
    return outcomes


def unpadded(grid):
    return [[cell for cell in row if cell != OUTSIDE] for row in grid.tolist() if row[0] != OUTSIDE]


@pytest.mark.parametrize(("size", "held_out"), [(3, False), (3, True), (6, False), (6, True), (10, False)])
def test_either_pair_fits_one_variant_of_the_named_rule_so_there_is_one_answer(size, held_out):
    rules = list(RULES) * 25
    for rule, quiz in zip(rules, draw_quizzes(rules, size, torch.Generator(), held_out=held_out), strict=True):
        a, fa, b, fb = map(unpadded, quiz)
        (variant,) = (variant for variant, outcome in plain_outcomes(a).items() if outcome == fa)
        assert [other for other, outcome in plain_outcomes(b).items() if outcome == fb] == [variant]
        assert variant[0] == rule
        assert a != fa
        assert b != fb
        assert torch.equal(quiz[0::2] == OUTSIDE, quiz[1::2] == OUTSIDE)


@pytest.mark.parametrize(("rule", "least"), [("recolour", 40), ("move", 4), ("grow", 4), ("frame", 9), ("mirror", 2)])
def test_a_rule_comes_in_variants_that_only_the_example_tells_apart(rule, least):
    seen = set()
    for a, fa, _, _ in draw_quizzes([rule] * 100, 6, torch.Generator(), held_out=True).tolist():
        seen |= {variant for variant, outcome in plain_outcomes(a).items() if outcome == fa}
    assert len(seen) >= least


def test_no_input_of_a_held_out_quiz_is_ever_an_input_in_training():
    # There are so few grids of this size that chance alone would share many.
    data = Embedded(QuizSettings(grid_size=3, eval_quizzes=300, batch_size=300, seed=5))
    held_out = torch.cat([question.quizzes_XGHW for question in data.held_out])
    first, second, unseen = (
        {grid.tobytes() for grid in quizzes[:, 0::2].flatten(0, 1).numpy().astype(np.uint8)}
        for quizzes in (data.batch(0), data.batch(1), held_out)
    )
    assert first & second
    assert not unseen & (first | second)
    assert all(is_held_out(np.frombuffer(grid, np.uint8)) for grid in unseen)


def test_a_batch_depends_on_its_number_and_the_seed_and_the_held_out_quizzes_on_neither():
    data, same, other = (Embedded(QuizSettings(seed=seed, eval_quizzes=5)) for seed in (1, 1, 2))
    state = torch.get_rng_state()
    same.batch(0)
    assert torch.equal(data.batch(7), same.batch(7))
    assert not torch.equal(data.batch(7), data.batch(8))
    assert not torch.equal(data.batch(7), other.batch(7))
    assert data.digest == other.digest
    assert torch.equal(state, torch.get_rng_state())


def test_training_sees_every_smaller_shape_and_held_out_quizzes_are_all_full():
    grids = draw_quizzes(list(RULES) * 60, 6, torch.Generator(), held_out=False)[:, 0]
    assert {np.shape(unpadded(grid)) for grid in grids} == set(itertools.product(range(3, 7), repeat=2))
    assert all((question.quizzes_XGHW != OUTSIDE).all() for question in embedded_questions(60, 6, seed=0))
