"""What a quiz is made of."""

from dataclasses import dataclass

import torch
from torch import Tensor

# N quizzes, X examples, G the four grids, H rows, W columns.

# A quiz's four grids, in order: an example of a hidden rule f, then a question and its answer.
GRIDS = ("A", "f(A)", "B", "f(B)")
LAST = GRIDS.index("f(B)")
SMALLEST_SIZE, LARGEST_SIZE = 3, 30

# ARC's ten colours, of which the first is the background, and one for the cells beyond a smaller grid's edge.
COLOURS = 11
BACKGROUND, OUTSIDE = 0, 10


@dataclass(frozen=True)
class Question:
    """A grid to generate, posed as a quiz for each example of its rule."""

    name: str
    quizzes_XGHW: Tensor
    hidden: int = LAST
    answer_is_known: bool = True


@dataclass(frozen=True)
class Attempt:
    question: Question
    answer_HW: Tensor
    right: bool | None
    """None where the answer is not known."""


def mark(hidden_N: Tensor, quizzes_NGHW: Tensor) -> Tensor:
    """True for each cell of the one grid in each quiz that is to be generated."""
    return (hidden_N[:, None] == torch.arange(len(GRIDS)))[:, :, None, None].expand_as(quizzes_NGHW)
