"""The embedded data's source: the UCI handwritten digits (Alpaydin and Kaynak, 1998), which scikit-learn ships."""

import hashlib
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits

# N digits, C colour channels, H height, W width.

COLOURS = {
    "red": (255, 0, 0),
    "green": (0, 255, 0),
    "blue": (0, 0, 255),
    "yellow": (255, 255, 0),
    "cyan": (0, 255, 255),
    "magenta": (255, 0, 255),
}
HOLD_OUT_EVERY = 7


@dataclass(frozen=True)
class Digits:
    ink_NHW: np.ndarray
    """8 by 8, from 0 to 1."""
    labels_N: np.ndarray

    def enlarged(self, size: int, which: slice = slice(None)) -> np.ndarray:
        """The ink of all the digits, or of some, at `size` by `size`."""
        ink_N1HW = F.interpolate(torch.from_numpy(self.ink_NHW[which])[:, None], size, mode="bicubic")
        return ink_N1HW[:, 0].clamp(0, 1).numpy()


def real_digits() -> tuple[Digits, Digits, str]:
    """Those to train on, those held out, and a digest of both."""
    source = load_digits()
    ink_NHW, held = source.images / 16, np.arange(len(source.target)) % HOLD_OUT_EVERY == 0
    digest = hashlib.sha256(source.images.astype(np.uint8).tobytes()).hexdigest()
    return Digits(ink_NHW[~held], source.target[~held]), Digits(ink_NHW[held], source.target[held]), digest


def paint(ink: np.ndarray, colour: str) -> np.ndarray:
    """Ink of any shape as bytes on black, with the colour channels as a new first axis."""
    return np.asarray(np.multiply.outer(COLOURS[colour], ink).round(), np.uint8)


def name_colour(pixels: np.ndarray) -> str | None:
    """The colour that one picture or clip is drawn in, or None if it is blank or near none of them."""
    channels = pixels.reshape(3, -1) / 255
    lit = channels[:, channels.max(0) > 0.25]
    if not lit.size:
        return None
    brightness = lit.max(0)
    for name, rgb in COLOURS.items():
        # Pixel by pixel: the mean of a red patch and a green one is yellow.
        if np.abs(lit - np.outer(rgb, brightness) / 255).max(0).sum() < brightness.sum() / 3:
            return name
    return None
