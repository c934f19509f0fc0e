"""Whether a clip of one shape on black has the colour and the motion that its caption names, from its pixels alone."""

import math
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
    heading_A = np.array(DIRECTIONS[direction])
    along_F = moved_FA @ heading_A
    distance, straight_FA = along_F[-1], np.linspace(0, along_F[-1] * heading_A, len(along_F))
    if distance < TRAVEL / 2 * min(ink_FHW.shape[1:]):
        return None
    if np.abs(moved_FA - straight_FA).max() > distance / 4 or np.diff(along_F).min() < -distance / 16:
        return None
    # A fade from one place to another moves the centre just as steadily, but its frames match best unshifted.
    gap = math.ceil((len(ink_FHW) - 1) / 4)
    for earlier_HW, later_HW in zip(ink_FHW[:-gap], ink_FHW[gap:], strict=True):
        shift_A, likeness = _best_shift(earlier_HW, later_HW)
        if shift_A @ heading_A <= abs(shift_A @ heading_A[::-1]) or likeness < LEAST_LIKENESS:
            return None
    return direction


def _best_shift(earlier_HW: np.ndarray, later_HW: np.ndarray) -> tuple[np.ndarray, float]:
    """The shift that best turns one frame into the other, and the cosine between the two after it."""
    overlaps_HW = np.fft.ifft2(np.fft.fft2(later_HW) * np.fft.fft2(earlier_HW).conj()).real
    sides_A = np.array(overlaps_HW.shape)
    shift_A = (np.unravel_index(overlaps_HW.argmax(), overlaps_HW.shape) + sides_A // 2) % sides_A - sides_A // 2
    return shift_A, float(overlaps_HW.max() / (np.linalg.norm(earlier_HW) * np.linalg.norm(later_HW)))
