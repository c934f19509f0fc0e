"""Whether an image shows the digit and the colour that its caption names."""

from collections.abc import Collection, Sequence

import numpy as np
from PIL import Image
from sklearn.svm import SVC

from mezzo.recipes.latent.digits import COLOURS, name_colour
from mezzo.recipes.latent.examples import Examples
from mezzo.recipes.latent.text import NUMBER_WORDS, words

# N images, C colour channels, H height, W width.


def matches(real: Examples, pixels_NCHW: np.ndarray, captions: Sequence[str]) -> np.ndarray:
    """The digits are read by a classifier that has seen the `real` ones and nothing else."""
    classifier = SVC(C=10, random_state=0)  # Unseeded, it draws from NumPy's global state, which checkpoints hold.
    classifier.fit(_strokes(real.pixels), [_named(caption, NUMBER_WORDS) for caption in real.captions])
    seen = zip(classifier.predict(_strokes(pixels_NCHW)), map(name_colour, pixels_NCHW), strict=True)
    asked = ((_named(caption, NUMBER_WORDS), _named(caption, COLOURS)) for caption in captions)
    return np.array([found == wanted for found, wanted in zip(seen, asked, strict=True)])


def _named(caption: str, choices: Collection[str]) -> str:
    (word,) = (word for word in words(caption) if word in choices)
    return word


def _strokes(pixels_NCHW: np.ndarray) -> np.ndarray:
    """Each image's ink, of whatever colour, at the 8 by 8 of the source."""
    shrunk = (Image.fromarray(pixels_CHW.max(0)).resize((8, 8), Image.Resampling.BOX) for pixels_CHW in pixels_NCHW)
    return np.stack([np.asarray(image).ravel() / 255 for image in shrunk])
