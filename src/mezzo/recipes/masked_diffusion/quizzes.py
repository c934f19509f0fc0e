"""The embedded quizzes: random grids under a random rule."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mezzo.recipes.masked_diffusion.grids import BACKGROUND, OUTSIDE, SMALLEST_SIZE
from mezzo.recipes.masked_diffusion.rules import INKS, RULES

# N quizzes or grids, G the four grids, P a quiz's two pairs, H rows, W columns, C = H * W, V the rules' variants.

MOST_RECTANGLES = 4
HELD_OUT_ONE_IN = 8
# Training also sees what a user's tasks may hold: grids that need padding, and scattered cells.
SMALLER_SHARE, SCATTERED_SHARE = 0.4, 0.15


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
