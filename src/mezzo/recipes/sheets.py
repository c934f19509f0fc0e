"""Pictures and clips side by side, with their labels."""

import functools
import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

# N tiles, C colour channels, F frames, H height, W width. Pixels are bytes.

PAPER = (24, 24, 27)
INK = (228, 228, 231)
GAP = 8
LINE = 15
NARROW_LETTER = 5
SMALLEST_TILE = 128
FRAME_MILLISECONDS = 120


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Pillow's own has no accents, Greek or Cyrillic."""
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def png(tiles_NCHW: np.ndarray, labels: Sequence[str]) -> bytes:
    return encode(_lay_out(tiles_NCHW, labels), "png")


def gif(clips_NCFHW: np.ndarray, labels: Sequence[str]) -> bytes:
    first, *rest = (_lay_out(tiles_NCHW, labels) for tiles_NCHW in np.moveaxis(clips_NCFHW, 2, 0))
    return encode(first, "gif", save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0)


def encode(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _lay_out(tiles_NCHW: np.ndarray, labels: Sequence[str]) -> Image.Image:
    zoom = math.ceil(SMALLEST_TILE / tiles_NCHW.shape[-1])
    tiles_NHWC = np.moveaxis(tiles_NCHW, 1, -1).repeat(zoom, 1).repeat(zoom, 2)
    count, height, width, _ = tiles_NHWC.shape
    columns = min(count, max(4, math.isqrt(count)))
    wrapped = [_wrap(label, width) for label in labels]
    across, down = width + GAP, height + GAP + LINE * max(map(len, wrapped))

    sheet = Image.new("RGB", (GAP + columns * across, GAP + math.ceil(count / columns) * down), PAPER)
    pen = ImageDraw.Draw(sheet)
    for place, (tile_HWC, lines) in enumerate(zip(tiles_NHWC, wrapped, strict=True)):
        left, top = GAP + place % columns * across, GAP + place // columns * down
        sheet.paste(Image.fromarray(tile_HWC), (left, top))
        for number, line in enumerate(lines):
            pen.text((left, top + height + 2 + number * LINE), line, INK, font(11))
    return sheet


def _wrap(label: str, width: int) -> list[str]:
    """Up to three lines that fit. A label is cut first, since measuring a long one is slow."""
    for letters in range(width // NARROW_LETTER, 3, -1):
        lines = textwrap.wrap(label[: 4 * letters], letters, max_lines=3, placeholder="...")
        if all(font(11).getlength(line) <= width for line in lines):
            return lines
    return []
