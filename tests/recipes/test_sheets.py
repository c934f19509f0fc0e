import io

import numpy as np
from PIL import Image, ImageSequence

from mezzo.recipes import sheets


def test_tiles_keep_their_pixels_and_order_under_any_label():
    tiles = np.random.default_rng(0).integers(256, size=(5, 3, 16, 32), dtype=np.uint8)
    sheet = np.asarray(Image.open(io.BytesIO(sheets.png(tiles, ["", "\x1b[0m $x$", "\u8d64" * 500, "a\nb", "e"]))))
    assert np.array_equal(sheet[8:72:4, 8:136:4], np.moveaxis(tiles[0], 0, -1))
    assert np.array_equal(sheet[8:72:4, 144:272:4], np.moveaxis(tiles[1], 0, -1))
    assert np.array_equal(sheet[125:189:4, 8:136:4], np.moveaxis(tiles[4], 0, -1))


def test_a_gif_plays_every_frame_in_order_for_ever():
    clips = np.zeros((2, 3, 4, 8, 8), np.uint8)
    clips[0, 0] = np.array([0, 80, 160, 240])[:, None, None]
    gif = Image.open(io.BytesIO(sheets.gif(clips, ["a", "b"])))
    assert gif.info["loop"] == 0
    assert [frame.convert("RGB").getpixel((20, 20))[0] for frame in ImageSequence.Iterator(gif)] == [0, 80, 160, 240]
