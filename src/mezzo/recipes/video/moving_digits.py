"""The embedded data, coloured digits that slide across the frame, and its judge."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from mezzo.errors import UsageError
from mezzo.recipes.data import generator_for
from mezzo.recipes.latent.data import (
    COLOURS,
    Dataset,
    Digits,
    Examples,
    Judge,
    name_colour,
    on_disk,
    paint,
    real_digits,
)
from mezzo.recipes.latent.text import NUMBER_WORDS, words
from mezzo.recipes.video.settings import VideoSettings

# N digits or clips, C colour channels, F frames, H height, W width, A the two axes of a frame.

TEMPLATES = (
    "a {colour} {word} moving {direction}",
    "{colour} {numeral} moves {direction}",
    "{colour} {word} moving {direction}",
    "a {colour} digit {numeral} going {direction}",
    "the number {word} in {colour} slides {direction}",
    "a {colour} {numeral} moving {towards}",
)
TOWARDS = {"left": "to the left", "right": "to the right", "up": "upwards", "down": "downwards"}
# Of the frame's shorter side.
DIGIT_SIZE = 3 / 4
START_SPACING = 1 / 8
FEWEST_FRAMES = 3
SHORTEST_SIDE = 16
BYTE_LIMIT = 2**32
# One pairing of colour and direction in this many is held out for each digit, so no held-out caption is trained on.
HOLD_OUT_EVERY = 7

DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
TRAVEL = 1 / 4
"""How far an embedded digit moves in a clip, as a share of the frame's shorter side."""
DARK = 0.25
LEAST_INK = 0.02
MOST_FLICKER = 1.5
LEAST_LIKENESS = 0.8


def moving_digits(settings: VideoSettings, scratch: Path) -> Dataset:
    _, frames, height, width = settings.pixel_shape
    if frames < FEWEST_FRAMES or min(height, width) < SHORTEST_SIDE:
        raise UsageError(
            f"The moving digits need at least {FEWEST_FRAMES} frames of {SHORTEST_SIDE} by {SHORTEST_SIDE}. "
            "Raise 'frames', 'frame_height' or 'frame_width', or give --data."
        )
    size = settings.embedded_clips * 3 * frames * height * width
    if size > BYTE_LIMIT:
        raise UsageError(
            f"The moving digits would take {size / 2**30:,.1f} GiB at this size, over the limit of "
            f"{BYTE_LIMIT // 2**30}. Give --data, or lower 'embedded_clips'."
        )
    train, held_out, digest = real_digits()
    return Dataset(
        _film(train, settings.embedded_clips, settings, scratch, held_out=False),
        _film(held_out, max(1, settings.embedded_clips // 10), settings, scratch, held_out=True),
        digest,
        Judge("share with the right colour and direction", matches),
    )


def _film(digits: Digits, count: int, settings: VideoSettings, scratch: Path, *, held_out: bool) -> Examples:
    _, frames, *sides = settings.pixel_shape
    size, spacing, travel = (int(share * min(sides)) for share in (DIGIT_SIZE, START_SPACING, TRAVEL))
    ink_NHW = digits.enlarged(size, slice(count))
    pixels = on_disk((count, *settings.pixel_shape), np.uint8, scratch)
    captions = []
    draws = torch.rand(count, 4, generator=generator_for(0, "moving digits", held_out)).tolist()
    for place, (pairing, template, *start_A) in enumerate(draws):
        label = int(digits.labels_N[place % len(ink_NHW)])
        pairings = _pairings(label, held_out)
        colour, direction = pairings[int(pairing * len(pairings))]
        path_FA = np.outer(np.arange(frames) * travel // (frames - 1), DIRECTIONS[direction])
        path_FA -= path_FA.min(0)
        starts_A = (np.array(sides) - size - path_FA.max(0)) // spacing + 1
        path_FA += spacing * (starts_A * start_A).astype(int)
        painted = paint(ink_NHW[place % len(ink_NHW)], colour)
        clip = np.zeros(settings.pixel_shape, np.uint8)
        for frame, (top, left) in enumerate(path_FA):
            clip[:, frame, top : top + size, left : left + size] = painted
        pixels[place] = clip
        names = {"numeral": label, "word": NUMBER_WORDS[label], "direction": direction, "towards": TOWARDS[direction]}
        captions.append(TEMPLATES[int(template * len(TEMPLATES))].format(colour=colour, **names))
    return Examples(pixels, captions)


def _pairings(label: int, held_out: bool) -> list[tuple[str, str]]:
    everything = enumerate(itertools.product(COLOURS, DIRECTIONS))
    return [pairing for number, pairing in everything if ((number + label) % HOLD_OUT_EVERY == 0) == held_out]


def matches(clips_NCFHW: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """Whether each clip has the colour and the motion that its caption names, from its pixels alone."""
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
    distance = along_F[-1]
    straight_FA = np.linspace(0, along_F[-1] * heading_A, len(along_F))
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
