import numpy as np
import pytest

from mezzo.errors import UsageError
from mezzo.recipes.latent.data import COLOURS
from mezzo.recipes.latent.text import NUMBER_WORDS, words
from mezzo.recipes.video.data import load_data
from mezzo.recipes.video.moving_digits import DIRECTIONS, matches
from mezzo.recipes.video.settings import VideoSettings
from tests.recipes.video.support import tiny

# N clips, C colour channels, F frames, H height, W width.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return load_data(VideoSettings(embedded_clips=400), tmp_path_factory.mktemp("scratch"))


def meaning(caption):
    return frozenset(word.removesuffix("wards") for word in words(caption)) & {*COLOURS, *NUMBER_WORDS, *DIRECTIONS}


def test_every_real_clip_passes_the_judge(data):
    for examples in (data.train, data.held_out):
        assert data.judge.matches(examples.pixels, examples.captions).all()


@pytest.mark.parametrize("shape", [{}, {"frames": 9}, {"frames": 13, "frame_height": 24, "frame_width": 48}])
def test_other_shapes_pass_too(shape, tmp_path):
    train = load_data(settings := tiny(**shape), tmp_path).train
    assert train.pixels.shape == (20, *settings.pixel_shape)
    assert matches(train.pixels, train.captions).all()


def test_directions_mean_what_they_say(data):
    steps = {"left": (-1, 2), "right": (1, 2), "up": (-1, 1), "down": (1, 1)}
    for clip, caption in zip(data.held_out.pixels, data.held_out.captions, strict=True):
        ((pixels, axis),) = (steps[word] for word in meaning(caption) & steps.keys())
        assert np.array_equal(np.roll(clip[:, 0], 8 * pixels, axis), clip[:, 8])


def test_held_out_captions_are_new_and_common_wordings_are_known(data):
    assert not set(map(meaning, data.train.captions)) & set(map(meaning, data.held_out.captions))
    assert {len(meaning(caption)) for caption in data.train.captions} == {3}
    known = {word for caption in data.train.captions for word in words(caption)}
    assert known >= set(words("A red seven moving left. Blue 3 moves to the right. The green digit 0 going upwards."))


def fade(clips_NCFHW):
    share_F11 = np.linspace(0, 1, 9)[:, None, None]
    return (1 - share_F11) * clips_NCFHW[:, :, :1] + share_F11 * clips_NCFHW[:, :, 8:]


def drift(clips_NCFHW):
    """Adds as much motion across as along."""
    frames = [np.roll(clips_NCFHW[:, :, 0], (frame, frame), (2, 3)) for frame in range(9)]
    return np.stack(frames, 2)


SPOILERS = {
    "blank": lambda clips: 0 * clips,
    "still": lambda clips: clips[:, :, [0] * 9],
    "crawling": lambda clips: clips[:, :, [0, 0, 0, 1, 1, 1, 2, 2, 2]],
    "backwards": lambda clips: clips[:, :, ::-1],
    "sideways": lambda clips: clips.swapaxes(3, 4),
    "diagonal": drift,
    "jumping once": lambda clips: clips[:, :, [0] * 4 + [8] * 5],
    "jittering": lambda clips: clips[:, :, [0, 2, 1, 4, 3, 6, 5, 7, 8]],
    "fading across": fade,
    "sparkling": lambda clips: clips * np.random.default_rng(0).integers(2, size=clips.shape[2:]),
    "blinking": lambda clips: clips * (np.arange(9) != 4)[:, None, None],
    "flickering": lambda clips: clips * (1 - np.arange(9) % 2 * 0.35)[:, None, None],
    "another colour": lambda clips: np.roll(clips, 1, 1),
    "one frame in another colour": lambda clips: np.concatenate([clips[:, :, :8], np.roll(clips, 1, 1)[:, :, 8:]], 2),
    "white": lambda clips: clips.max(1, keepdims=True).repeat(3, 1),
    "noise": lambda clips: clips.max((2, 3, 4), keepdims=True) * np.random.default_rng(0).random(clips.shape[2:]),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_the_judge_fails_every_spoiled_clip(data, spoiler):
    spoiled = SPOILERS[spoiler](np.asarray(data.held_out.pixels)).astype(np.uint8)
    assert not matches(spoiled, data.held_out.captions).any()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"frames": 1}, "at least 3 frames"), ({"frame_width": 8}, "16 by 16"), ({"embedded_clips": 10**9}, "GiB")],
)
def test_sizes_that_the_digits_cannot_take_are_refused(changes, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load_data(tiny(**changes), tmp_path)
