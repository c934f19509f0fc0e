import numpy as np
import pytest
from sklearn.datasets import load_digits

from mezzo.recipes.latent.data import COLOURS, name_colour, paint, real_digits

TRAIN, HELD_OUT, DIGEST = real_digits()


def test_every_real_digit_is_either_trained_on_or_held_out():
    def rows(ink, labels):
        return sorted((int(label), image.tobytes()) for image, label in zip(ink, labels, strict=True))

    source = load_digits()
    train, held_out = (rows(part.ink_NHW * 16, part.labels_N) for part in (TRAIN, HELD_OUT))
    assert sorted(train + held_out) == rows(source.images, source.target)
    assert not set(train) & set(held_out)
    assert np.bincount(HELD_OUT.labels_N, minlength=10).min() >= 15


def test_the_digest_is_the_one_that_stored_runs_hold():
    assert DIGEST == "8f26b2bd9d135c256808f68f14fdabddde6d9c7f869ae419704b051f0f14b3b3"


def test_enlarged_digits_keep_their_strokes():
    large = HELD_OUT.enlarged(32)
    assert (large.min(), large.max()) == (0, 1)
    assert np.abs(large.reshape(-1, 8, 4, 8, 4).mean((2, 4)) - HELD_OUT.ink_NHW).mean() < 1 / 16  # One level of ink.
    np.testing.assert_array_equal(HELD_OUT.enlarged(32, slice(5, 7)), large[5:7])


@pytest.mark.parametrize("colour", COLOURS)
def test_a_painted_picture_or_clip_is_named_by_its_colour(colour):
    ink = HELD_OUT.enlarged(16)
    assert {name_colour(paint(picture, colour)) for picture in ink} == {colour}
    assert name_colour(paint(ink[:4], colour)) == name_colour(paint(ink[0] / 2, colour)) == colour


@pytest.mark.parametrize("rgb", [(0, 0, 0), (40, 0, 0), (255, 255, 255), (128, 128, 128), (255, 128, 0), (128, 0, 255)])
def test_a_blank_picture_or_another_colour_has_no_name(rgb):
    assert name_colour(np.multiply.outer(rgb, HELD_OUT.ink_NHW[0]).astype(np.uint8)) is None


def test_noise_or_a_patchwork_whose_mean_is_yellow_has_no_name():
    ink = HELD_OUT.ink_NHW[0]
    assert name_colour(np.concatenate([paint(ink, "red"), paint(ink, "green")], -1)) is None
    assert name_colour(np.random.default_rng(0).integers(256, size=(3, 16, 16), dtype=np.uint8)) is None
