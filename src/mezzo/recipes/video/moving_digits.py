"""The embedded data: coloured digits that slide across the frame."""

import itertools
from pathlib import Path

import numpy as np
import torch

from mezzo.errors import UsageError
from mezzo.recipes.latent.digits import COLOURS, Digits, paint, real_digits
from mezzo.recipes.latent.examples import Dataset, Examples, Judge, on_disk
from mezzo.recipes.latent.text import NUMBER_WORDS
from mezzo.recipes.randomness import generator_for
from mezzo.recipes.video.judge import DIRECTIONS, TRAVEL, matches
from mezzo.recipes.video.settings import VideoSettings

# N digits, F frames, H height, W width, A the two axes of a frame.

TEMPLATES = (
    "a {colour} {word} moving {direction}",
    "{colour} {numeral} moves {direction}",
    "{colour} {word} moving {direction}",
    "a {colour} digit {numeral} going {direction}",
    "the number {word} in {colour} slides {direction}",
    "a {colour} {numeral} moving {towards}",
)
TOWARDS = {"left": "to the left", "right": "to the right", "up": "upwards", "down": "downwards"}
DIGIT_SIZE, START_SPACING = 3 / 4, 1 / 8  # Of the frame's shorter side.
FEWEST_FRAMES, SHORTEST_SIDE, BYTE_LIMIT = 3, 16, 2**32
# One pairing of colour and direction in this many is held out for each digit, so no held-out caption is trained on.
HOLD_OUT_EVERY = 7


def moving_digits(settings: VideoSettings, scratch: Path) -> Dataset:
    _, frames, height, width = settings.pixel_shape
    if frames < FEWEST_FRAMES or min(height, width) < SHORTEST_SIDE:
        raise UsageError(
            f"The moving digits need at least {FEWEST_FRAMES} frames of {SHORTEST_SIDE} by {SHORTEST_SIDE}. "
            "Raise 'frames', 'frame_height' or 'frame_width', or give --data."
        )
    if (size := settings.embedded_clips * 3 * frames * height * width) > BYTE_LIMIT:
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
    pixels, captions = on_disk((count, *settings.pixel_shape), np.uint8, scratch), []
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
