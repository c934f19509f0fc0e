"""Answering questions with the sampler, judging the answers, and putting the result in words."""

import json
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mezzo.recipes.masked_diffusion.grids import GRIDS, OUTSIDE, Attempt, Question, mark
from mezzo.recipes.masked_diffusion.quizzes import follows_a_rule
from mezzo.recipes.masked_diffusion.sampler import generate
from mezzo.recipes.masked_diffusion.settings import QuizSampleSettings
from mezzo.recipes.randomness import generator_for

# N quizzes, B batch, X examples, G the four grids, H rows, W columns.


def solve(
    model: Callable[..., Tensor],
    questions: Sequence[Question],
    settings: QuizSampleSettings,
    batch_size: int,
    device: torch.device,
) -> list[Attempt]:
    quizzes_NGHW, marks_NGHW = pose(questions)
    generator = generator_for(settings.seed, "answers")
    filled = [
        generate(
            model,
            quizzes_BGHW.to(device),
            marks_BGHW.to(device),
            steps=settings.steps,
            temperature=settings.temperature,
            generator=generator,
        ).cpu()
        for quizzes_BGHW, marks_BGHW in zip(quizzes_NGHW.split(batch_size), marks_NGHW.split(batch_size), strict=True)
    ]
    by_question = torch.cat(filled).split([len(question.quizzes_XGHW) for question in questions])
    return [
        judge(question, consensus(filled_XGHW[:, question.hidden]))
        for question, filled_XGHW in zip(questions, by_question, strict=True)
    ]


def pose(questions: Sequence[Question]) -> tuple[Tensor, Tensor]:
    """All the questions' quizzes, and the marks of the cells to generate."""
    quizzes_NGHW = torch.cat([question.quizzes_XGHW for question in questions])
    hidden_N = torch.tensor([question.hidden for question in questions for _ in question.quizzes_XGHW])
    return quizzes_NGHW, mark(hidden_N, quizzes_NGHW)


def consensus(answers_XHW: Tensor) -> Tensor:
    """The answer that differs from the others in the fewest cells, since one example may not show all of a rule."""
    return answers_XHW[(answers_XHW[:, None] != answers_XHW).flatten(1).sum(1).argmin()]


def judge(question: Question, answer_HW: Tensor) -> Attempt:
    """An output must match in every cell. An input must lead to its output, as several may."""
    quiz_GHW = question.quizzes_XGHW[0].clone()
    right = torch.equal(answer_HW, quiz_GHW[question.hidden])
    if GRIDS[question.hidden] in ("A", "B"):
        quiz_GHW[question.hidden] = answer_HW
        right = follows_a_rule(quiz_GHW)
    return Attempt(question, answer_HW, right if question.answer_is_known else None)


def describe(attempt: Attempt) -> str:
    """A line with the verdict and the answer in ARC's form."""
    rows, columns = (attempt.answer_HW != OUTSIDE).nonzero().T.tolist()
    grid = attempt.answer_HW[: max(rows, default=-1) + 1, : max(columns, default=-1) + 1].tolist()
    verdict = {True: "right", False: "wrong", None: "unchecked"}[attempt.right]
    return f"{attempt.question.name}: {verdict} {json.dumps(grid, separators=(',', ':'))}"


def score(attempts: Sequence[Attempt]) -> str:
    verdicts = [attempt.right for attempt in attempts if attempt.right is not None]
    unchecked = len(attempts) - len(verdicts)
    if not verdicts:
        return f"Answered {unchecked}, with no known answer to check against."
    rest = f", and {unchecked} more with no known answer" if unchecked else ""
    return f"{sum(verdicts)} of {len(verdicts)} right ({sum(verdicts) / len(verdicts):.1%}){rest}."
