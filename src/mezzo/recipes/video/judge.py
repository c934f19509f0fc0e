"""Whether a clip of one shape on black has the colour and the motion that its caption names, from its pixels alone."""

from collections.abc import Sequence

import numpy as np

from mezzo.recipes.latent.digits import name_colour
from mezzo.recipes.latent.text import words

# N clips, C colour channels, F frames, H height, W width, A the two axes of a frame.

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
TRAVEL = 1 / 4
"""How far an embedded digit moves in a clip, as a share of the frame's shorter side."""
DARK = 0.25
LEAST_INK = 0.02
MOST_FLICKER = 1.5
LEAST_LIKENESS = 0.8


def matches(clips_NCFHW: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    verdicts = []
    for clip_CFHW, caption in zip(clips_NCFHW, captions, strict=True):
        named = {word.removesuffix("wards") for word in words(caption)}
        colours = {name_colour(frame_CHW) for frame_CHW in np.moveaxis(clip_CFHW, 1, 0)}
        verdicts.append(colours <= named and name_direction(clip_CFHW) in named)
    return np.array(verdicts)


def name_direction(clip_CFHW: np.ndarray) -> str | None:
    """Where the shape goes, or None unless it keeps its form and brightness and moves steadily along one axis."""
    ink_FHW = (clip_CFHW.max(0) / 255 - DARK).clip(0)
    mass_F = ink_FHW.mean((1, 2))
    if mass_F.min() < LEAST_INK or mass_F.max() > MOST_FLICKER * mass_F.min():
        return None
    centres_FA = np.einsum("fhw,ahw->fa", ink_FHW, np.indices(ink_FHW.shape[1:])) / ink_FHW.sum((1, 2))[:, None]
    moved_FA = centres_FA - centres_FA[0]
    direction = max(DIRECTIONS, key=lambda name: moved_FA[-1] @ DIRECTIONS[name])
    distance = moved_FA[-1] @ DIRECTIONS[direction]
    steady_FA = np.linspace(0, distance * np.array(DIRECTIONS[direction]), len(moved_FA))
    if distance < TRAVEL / 2 * min(ink_FHW.shape[1:]) or np.abs(moved_FA - steady_FA).max() > distance / 4:
        return None
    # A fade from one place to another moves the centre just as steadily, but no frame is then a shifted first one.
    for ink_HW, moved_A in zip(ink_FHW, moved_FA.round().astype(int), strict=True):
        if _likeness(ink_HW, np.roll(ink_FHW[0], moved_A, (0, 1))) < LEAST_LIKENESS:
            return None
    return direction


def _likeness(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.vdot(one, other) / (np.linalg.norm(one) * np.linalg.norm(other)))
