"""The images to learn from: a user's folder, or coloured handwritten digits."""

import functools
from collections import Counter
from pathlib import Path

import numpy as np

from mezzo.recipes.latent.captioned import Folder, Item, fit, opened
from mezzo.recipes.latent.digits import COLOURS, Digits, paint, real_digits
from mezzo.recipes.latent.examples import Dataset, Examples, Judge, on_disk
from mezzo.recipes.latent.text import NUMBER_WORDS
from mezzo.recipes.unet.judge import matches
from mezzo.recipes.unet.settings import UNetSettings

# N images, C colour channels, H height, W width.

TEMPLATES = (
    "a {colour} {word}",
    "{colour} {numeral}",
    "the digit {word} in {colour}",
    "a handwritten {numeral}, {colour} on black",
    "{word}, {colour}",
    "a picture of a {colour} number {numeral}",
    "the number {word} drawn in {colour} ink",
)


def load_images(settings: UNetSettings, scratch: Path) -> Dataset:
    if settings.data:
        return read_folder(settings.data, settings.image_size, scratch)
    return coloured_digits(settings.image_size, scratch)


def read_folder(data: str, size: int, scratch: Path) -> Dataset:
    def decode(item: Item) -> np.ndarray:
        with opened(item.path) as image:
            image.draft(None, (2 * size, 2 * size))  # A large JPEG decodes several times faster at a reduced size.
            return fit(image, size, size)

    folder = Folder(data, "images, each with a caption in a .txt file of the same name")
    items = [Item(path, [path], folder.caption(path.parent, path.name, path.stem)) for path in folder.pictures]
    return folder.read(items, decode, (3, size, size), scratch)


def coloured_digits(size: int, scratch: Path) -> Dataset:
    *sources, digest = real_digits()
    train, held_out = (_captioned(digits, size, scratch) for digits in sources)
    return Dataset(train, held_out, digest, Judge("digit and colour right", functools.partial(matches, train)))


def _captioned(digits: Digits, size: int, scratch: Path) -> Examples:
    """Each numeral takes the colours in turn, so that every pairing is about as common."""
    pixels_NCHW = on_disk((len(digits.labels_N), 3, size, size), np.uint8, scratch)
    captions, seen = [], Counter[int]()
    for index, numeral in enumerate(digits.labels_N.tolist()):
        colour = list(COLOURS)[(numeral + seen[numeral]) % len(COLOURS)]
        seen[numeral] += 1
        pixels_NCHW[index] = paint(digits.enlarged(size, slice(index, index + 1))[0], colour)
        template = TEMPLATES[index % len(TEMPLATES)]
        captions.append(template.format(colour=colour, numeral=numeral, word=NUMBER_WORDS[numeral]))
    return Examples(pixels_NCHW, captions)
