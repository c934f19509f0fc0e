"""A picture of quizzes with the model's answers, each marked right or wrong."""

import io
import math
from collections.abc import Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from mezzo.recipes.masked_diffusion.grids import GRIDS, OUTSIDE, Attempt
from mezzo.recipes.sheets import INK, PAPER, font

# H rows, W columns. Lengths are in pixels.

# ARC's customary colours.
PALETTE = ("#000000", "#0074d9", "#ff4136", "#2ecc40", "#ffdc00", "#aaaaaa", "#f012be", "#ff851b", "#7fdbff", "#870c25")
CARD, RULING, FAINT = "#2a2a2f", "#45454d", "#a1a1aa"
VERDICTS: dict[bool | None, tuple[str, str]] = {
    True: ("right", "#4ade80"),
    False: ("wrong", "#f87171"),
    None: ("", FAINT),
}
TICK, CROSS = [((0, 6), (4, 10), (11, 1))], [((1, 1), (10, 10)), ((1, 10), (10, 1))]
GAP, MARGIN, TITLE, CAPTION, ARROW = 8, 12, 26, 28, 26
SIDE, SMALLEST_CELL, CARDS_ACROSS = 90, 6, 5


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
    sheet.save(file := io.BytesIO(), "png")
    return file.getvalue()


class _Card:
    def __init__(self, width: int, height: int, cell: int) -> None:
        self.image, self.cell = Image.new("RGB", (width, height), CARD), cell
        self.pen = ImageDraw.Draw(self.image)
        self.large, self.small = font(14), font(11)

    def draw(self, attempt: Attempt) -> None:
        question, side = attempt.question, len(attempt.answer_HW) * self.cell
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
