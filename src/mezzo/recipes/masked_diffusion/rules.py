"""The hidden rules of the embedded quizzes. Each gives what every one of its variants makes of every grid."""

from collections.abc import Callable

import numpy as np

from mezzo.recipes.masked_diffusion.grids import BACKGROUND, OUTSIDE

# V variants, N grids, H rows, W columns.

INKS = np.arange(BACKGROUND + 1, OUTSIDE, dtype=np.uint8)
SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))
CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))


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
