from collections import Counter

import numpy as np
import pytest
from PIL import Image

from mezzo.cli import main
from mezzo.errors import UsageError
from mezzo.recipes.latent.data import COLOURS, name_colour, real_digits
from mezzo.recipes.latent.text import NUMBER_WORDS, words
from mezzo.recipes.unet.data import coloured_digits, read_folder
from tests.cli.inspection import summary


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return coloured_digits(32, tmp_path_factory.mktemp("scratch"))


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (640, 480), "red").save(folder / "IMG_1.JPG")
    Image.new("RGBA", (5, 9), (0, 0, 0, 0)).save(folder / "logo.png")
    Image.new("L", (40, 40), 0).save(folder / "logo.bmp")
    for name, caption in {"IMG_1": "red", "logo": "white", "logo.bmp": "black"}.items():
        (folder / f"{name}.txt").write_text(caption)
    return folder


def test_captions_say_what_is_drawn_and_every_pairing_is_common(digits):
    train, pairings = digits.train, Counter()
    for pixels, label, caption in zip(train.pixels, real_digits()[0].labels_N, train.captions, strict=True):
        pairing = name_colour(pixels), NUMBER_WORDS[label]
        assert set(words(caption)) & {*COLOURS, *NUMBER_WORDS} == set(pairing)
        pairings[pairing] += 1
    assert len(pairings) == 60
    assert min(pairings.values()) >= 20


def test_the_judge_accepts_real_digits_that_it_has_not_seen(digits):
    assert digits.judge.matches(digits.held_out.pixels, digits.held_out.captions).mean() > 0.98


def test_the_judge_rejects_another_digit_another_colour_and_what_is_no_digit(digits):
    pixels, captions = np.asarray(digits.held_out.pixels), digits.held_out.captions
    colours, labels = [name_colour(image) for image in pixels], real_digits()[1].labels_N
    next_digits = [f"{colour} {(label + 1) % 10}" for colour, label in zip(colours, labels, strict=True)]
    assert digits.judge.matches(pixels, next_digits).mean() < 0.01
    noise = np.random.default_rng(0).integers(256, size=pixels.shape, dtype=np.uint8)
    for wrong in (np.roll(pixels, 1, 1), pixels.max(1, keepdims=True).repeat(3, 1), 0 * pixels, 255 - pixels, noise):
        assert not digits.judge.matches(wrong, captions).any()
    in_the_right_colour = noise * pixels.any((2, 3), keepdims=True)
    assert digits.judge.matches(in_the_right_colour, captions).mean() < 0.15


def test_a_folder_pairs_each_image_with_its_caption(photos, tmp_path):
    data = read_folder(str(photos), 8, tmp_path)
    pixels = np.concatenate([data.train.pixels, data.held_out.pixels])
    assert pixels.shape == (3, 3, 8, 8)
    for image, caption in zip(pixels, [*data.train.captions, *data.held_out.captions], strict=True):
        assert np.abs(image.T - np.asarray(Image.new("RGB", (8, 8), caption), int)).max() <= 2


def test_a_photograph_that_is_cut_short_is_named(photos, tmp_path):
    (photos / "IMG_1.JPG").write_bytes((photos / "IMG_1.JPG").read_bytes()[:2000])
    with pytest.raises(UsageError, match=r"IMG_1\.JPG \(damaged or cut short\)"):
        read_folder(str(photos), 8, tmp_path)


def test_a_folder_trains_resumes_without_checkpointing_and_samples(photos, tmp_path, request):
    run, change, sheet = tmp_path / "run", tmp_path / "change.toml", tmp_path / "sheet.png"
    change.write_text("checkpointing = false\nsteps = 7")
    train = ["train", "unet", "--data", photos, "--out", run, "--device", "cpu", "--precision", "fp32", "--config"]
    for command in (
        [*train, request.path.with_name("tiny.toml")],
        [*train, change, "--resume"],
        ["sample", run, "--prompt", "red", "--sampler", "plms", "--out", sheet],
    ):
        assert main(list(map(str, command))) == 0
    assert summary(run)["steps"] == 7
    with Image.open(sheet) as image:
        assert image.format == "PNG"
