"""Answering questions with the sampler, judging the answers, and showing the result in words and as a picture."""

import json
import math
from collections.abc import Callable, Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from mezzo.recipes.data import generator_for
from mezzo.recipes.masked_diffusion.model import generate
from mezzo.recipes.masked_diffusion.quizzes import GRIDS, OUTSIDE, Attempt, Question, follows_a_rule, mark
from mezzo.recipes.masked_diffusion.settings import QuizSampleSettings
from mezzo.recipes.sheets import INK, PAPER, encode, font

# N quizzes, B batch, X examples, G the four grids, H rows, W columns.

# ARC's customary colours.
PALETTE = ("#000000", "#0074d9", "#ff4136", "#2ecc40", "#ffdc00", "#aaaaaa", "#f012be", "#ff851b", "#7fdbff", "#870c25")
CARD = "#2a2a2f"
RULING = "#45454d"
FAINT = "#a1a1aa"
VERDICTS: dict[bool | None, tuple[str, str]] = {
    True: ("right", "#4ade80"),
    False: ("wrong", "#f87171"),
    None: ("", FAINT),
}
TICK = [((0, 6), (4, 10), (11, 1))]
CROSS = [((1, 1), (10, 10)), ((1, 10), (10, 1))]
# In pixels.
GAP = 8
MARGIN = 12
TITLE = 26
CAPTION = 28
ARROW = 26
SIDE = 90
SMALLEST_CELL = 6
CARDS_ACROSS = 5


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


def draw_sheet(attempts: Sequence[Attempt]) -> bytes:
    """A PNG with a card for each attempt. A wrong one also shows the grid that was expected."""
    size = len(attempts[0].answer_HW)
    cell = max(SMALLEST_CELL, SIDE // size)
    grids_across = 3 if any(attempt.right is False for attempt in attempts) else 2
    width = 2 * MARGIN + grids_across * (size * cell + ARROW) - ARROW
    height = MARGIN + TITLE + 2 * (size * cell + CAPTION)
    columns = min(len(attempts), CARDS_ACROSS)
    rows = math.ceil(len(attempts) / columns)

    sheet = Image.new("RGB", (GAP + columns * (width + GAP), GAP + rows * (height + GAP)), PAPER)
    for place, attempt in enumerate(attempts):
        card = _Card(width, height, cell)
        card.draw(attempt)
        sheet.paste(card.image, (GAP + place % columns * (width + GAP), GAP + place // columns * (height + GAP)))
    return encode(sheet, "png")


class _Card:
    def __init__(self, width: int, height: int, cell: int) -> None:
        self.image = Image.new("RGB", (width, height), CARD)
        self.cell = cell
        self.pen = ImageDraw.Draw(self.image)
        self.large = font(14)
        self.small = font(11)

    def draw(self, attempt: Attempt) -> None:
        question = attempt.question
        side = len(attempt.answer_HW) * self.cell
        self._title(question.name, attempt.right)
        for place, (name, grid_HW) in enumerate(zip(GRIDS, question.quizzes_XGHW[0], strict=True)):
            left, top = MARGIN + place % 2 * (side + ARROW), TITLE + CAPTION + place // 2 * (side + CAPTION)
            if place % 2:
                self._arrow(left - ARROW // 2, top + side // 2)
            if place != question.hidden:
                self._grid(grid_HW, left, top, name)
                continue
            colour = VERDICTS[attempt.right][1]
            self.pen.rectangle((left - 4, top - 4, left + side + 4, top + side + 4), outline=colour, width=2)
            self._grid(attempt.answer_HW, left, top, f"model's {name}")
            if attempt.right is False:
                self._grid(grid_HW, MARGIN + 2 * (side + ARROW), top, "expected")

    def _title(self, name: str, right: bool | None) -> None:
        word, colour = VERDICTS[right]
        left = self.image.width - MARGIN - round(self.pen.textlength(word, self.large))
        self.pen.text((left, MARGIN - 3), word, colour, self.large)
        if right is not None:
            left -= 17
            for stroke in TICK if right else CROSS:
                self.pen.line([(left + x, MARGIN + 1 + y) for x, y in stroke], colour, 2)
        name = name[-64:]  # The end tells tasks apart where they share a folder.
        while self.pen.textlength(name, self.large) > left - MARGIN - GAP:
            name = "..." + name[4:]
        self.pen.text((MARGIN, MARGIN - 3), name, INK, self.large)

    def _arrow(self, x: int, y: int) -> None:
        self.pen.line((x - 7, y, x, y), FAINT, 1)
        self.pen.polygon((x, y - 4, x + 6, y, x, y + 4), FAINT)

    def _grid(self, grid_HW: Tensor, left: int, top: int, caption: str) -> None:
        for row, colours in enumerate(grid_HW.tolist()):
            for column, colour in enumerate(colours):
                x, y = left + column * self.cell, top + row * self.cell
                if colour != OUTSIDE:
                    self.pen.rectangle((x, y, x + self.cell, y + self.cell), PALETTE[colour], RULING)
        self.pen.text((left, top - 21), caption, FAINT, self.small)
