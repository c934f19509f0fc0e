"""What a quiz is made of, and the embedded quizzes: random grids under a random hidden rule."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# N quizzes or grids, X examples, G the four grids, P a quiz's two pairs, H rows, W columns, C = H * W,
# V the rules' variants.

# A quiz's four grids, in order: an example of a hidden rule f, then a question and its answer.
GRIDS = ("A", "f(A)", "B", "f(B)")
LAST = GRIDS.index("f(B)")
SMALLEST_SIZE = 3
LARGEST_SIZE = 30

# ARC's ten colours, of which the first is the background, and one for the cells beyond a smaller grid's edge.
COLOURS = 11
BACKGROUND = 0
OUTSIDE = 10
INKS = np.arange(BACKGROUND + 1, OUTSIDE, dtype=np.uint8)
SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))
CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))

MOST_RECTANGLES = 4
HELD_OUT_ONE_IN = 8
# Training also sees what a user's tasks may hold: grids that need padding, and scattered cells.
SMALLER_SHARE = 0.4
SCATTERED_SHARE = 0.15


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


def recolour(grids_NHW: np.ndarray) -> np.ndarray:
    """One colour becomes another."""
    old_V, new_V = (INKS[places] for places in np.nonzero(INKS[:, None] != INKS))
    return _paint(grids_NHW, grids_NHW == old_V[:, None, None, None], new_V[:, None, None, None])


def move(grids_NHW: np.ndarray) -> np.ndarray:
    """Everything moves one cell up, down, left or right. What crosses the edge is lost."""
    return _paint(grids_NHW, grids_NHW != OUTSIDE, _shifted(grids_NHW, SIDES))


def grow(grids_NHW: np.ndarray) -> np.ndarray:
    """Every shape spreads one cell up, down, left or right, over the background."""
    return _paint(grids_NHW, grids_NHW == BACKGROUND, _shifted(grids_NHW, SIDES))


def frame(grids_NHW: np.ndarray) -> np.ndarray:
    """The background that touches a shape, even by a corner, takes one colour."""
    touching_NHW = (_shifted(grids_NHW, SIDES + CORNERS) != BACKGROUND).any(0)
    return _paint(grids_NHW, touching_NHW & (grids_NHW == BACKGROUND), INKS[:, None, None, None])


def mirror(grids_NHW: np.ndarray) -> np.ndarray:
    """The grid turns over, top to bottom or left to right."""
    return np.stack([_upside_down(grids_NHW), _upside_down(grids_NHW.swapaxes(1, 2)).swapaxes(1, 2)])


# Each rule gives what every one of its variants makes of every grid.
RULES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    rule.__name__: rule for rule in (recolour, move, grow, frame, mirror)
}


def _paint(grids_NHW: np.ndarray, where: np.ndarray, colours: np.ndarray) -> np.ndarray:
    painted_VNHW: np.ndarray = grids_NHW * ~where + colours * where  # np.where is several times slower on bytes.
    return painted_VNHW


def _shifted(grids_NHW: np.ndarray, offsets: tuple[tuple[int, int], ...]) -> np.ndarray:
    """The shapes alone, moved by each offset."""
    N, H, W = grids_NHW.shape
    padded = np.full((N, H + 2, W + 2), BACKGROUND, grids_NHW.dtype)
    padded[:, 1:-1, 1:-1] = np.where(grids_NHW == OUTSIDE, BACKGROUND, grids_NHW)
    return np.stack([padded[:, 1 - down : 1 - down + H, 1 - right : 1 - right + W] for down, right in offsets])


def _upside_down(grids_NHW: np.ndarray) -> np.ndarray:
    H = grids_NHW.shape[1]
    heights_N1 = (grids_NHW[:, :, 0] != OUTSIDE).sum(1, keepdims=True)
    # Negative places wrap round to the rows outside, which so stay below.
    return np.take_along_axis(grids_NHW, (heights_N1 - 1 - np.arange(H))[:, :, None], axis=1)


def is_held_out(grid_HW: np.ndarray) -> bool:
    """Whether this may be A or B of a held-out quiz. If so, it is never A or B in training."""
    return zlib.crc32(grid_HW.tobytes()) % HELD_OUT_ONE_IN == 0


def draw_quizzes(rules: Sequence[str], size: int, generator: torch.Generator, *, held_out: bool) -> Tensor:
    """A quiz for each of `rules`. Either of its pairs fits just one variant of one rule, so it has one answer."""
    wanted_N = np.array([list(RULES).index(rule) for rule in rules])
    quizzes_NGHW = np.empty((len(rules), 4, size, size), np.uint8)
    missing = np.arange(len(rules))
    while len(missing):
        inputs_NHW = _draw_inputs(2 * len(missing), size, generator, held_out)
        outputs_NHW, sound_N = _apply(wanted_N[missing], inputs_NHW, generator)
        quizzes_NGHW[missing] = np.stack([inputs_NHW, outputs_NHW], 1).reshape(-1, 4, size, size)
        missing = missing[~sound_N]
    return torch.from_numpy(quizzes_NGHW).long()


def follows_a_rule(quiz_GHW: Tensor) -> bool:
    """Whether one variant of one rule takes both inputs to their outputs."""
    inputs_PHW, outputs_PHW = quiz_GHW[0::2].numpy(), quiz_GHW[1::2].numpy()
    return any((rule(inputs_PHW) == outputs_PHW).all((1, 2, 3)).any() for rule in RULES.values())


def _apply(rules_N: np.ndarray, inputs: np.ndarray, generator: torch.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The outputs of two inputs a quiz, under a variant of its rule, and whether nothing else explains either."""
    N = len(rules_N)
    by_rule = [rule(inputs) for rule in RULES.values()]
    rules_V = np.repeat(np.arange(len(RULES)), [len(variants) for variants in by_rule])
    outcomes_VNPC = np.concatenate(by_rule).reshape(len(rules_V), N, 2, -1)
    usable_VN = (outcomes_VNPC != inputs.reshape(N, 2, -1)).any(3).all(2) & (rules_V[:, None] == rules_N)
    chosen_N = (usable_VN + _uniform(usable_VN.shape, generator)).argmax(0)
    outputs_NPC = outcomes_VNPC[chosen_N, np.arange(N)]
    explanations_NP = (outcomes_VNPC == outputs_NPC).all(3).sum(0)
    return outputs_NPC.reshape(inputs.shape), usable_VN.any(0) & (explanations_NP == 1).all(1)


def _draw_inputs(count: int, size: int, generator: torch.Generator, held_out: bool) -> np.ndarray:
    kept: list[np.ndarray] = []
    while len(kept) < count:
        grids_NHW = _draw_grids(2 * count, size, generator, varied=not held_out)
        kept += [grid_HW for grid_HW in grids_NHW if is_held_out(grid_HW) == held_out]
    return np.stack(kept[:count])


def _draw_grids(count: int, size: int, generator: torch.Generator, varied: bool) -> np.ndarray:
    """One or more rectangles, which may overlap, on a background."""

    def between(low: int, high: int | np.ndarray, *shape: int) -> np.ndarray:
        return np.asarray(low + _uniform((count, *shape), generator) * (high - low + 1), dtype=int)

    def sometimes(share: float) -> np.ndarray:
        return _uniform((count, 1, 1), generator) < share * varied

    def covered(starts_N2: np.ndarray, lengths_N2: np.ndarray) -> np.ndarray:
        offsets = np.arange(size) - starts_N2[..., None]
        rows_NH, columns_NW = ((offsets >= 0) & (offsets < lengths_N2[..., None])).swapaxes(0, 1)
        cells_NHW: np.ndarray = rows_NH[:, :, None] & columns_NW[:, None]
        return cells_NHW

    extents_N2 = np.where(sometimes(SMALLER_SHARE)[:, 0], between(SMALLEST_SIZE, size, 2), size)
    grids_NHW = np.full((count, size, size), BACKGROUND)
    rectangles_N11 = between(1, MOST_RECTANGLES, 1, 1)
    for number in range(MOST_RECTANGLES):
        sides_N2 = between(1, (extents_N2 + 1) // 2, 2)
        cells_NHW = covered(between(0, extents_N2 - sides_N2, 2), sides_N2) & (number < rectangles_N11)
        grids_NHW = np.where(cells_NHW, between(1, len(INKS), 1, 1), grids_NHW)

    speckled_NHW = _uniform(grids_NHW.shape, generator) < _uniform((count, 1, 1), generator)
    grids_NHW = np.where(sometimes(SCATTERED_SHARE), speckled_NHW * between(1, len(INKS), size, size), grids_NHW)
    return np.where(covered(0 * extents_N2, extents_N2), grids_NHW, OUTSIDE).astype(np.uint8)


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> np.ndarray:
    return torch.rand(shape, generator=generator).numpy()
