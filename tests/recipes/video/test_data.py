import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mezzo.cli import main
from mezzo.errors import UsageError
from mezzo.recipes.video import data
from tests.recipes.video.support import TINY, tiny

GREYS = [0, 50, 100, 150, 200]


def grey(level, size=(20, 12)):
    return Image.new("RGB", size, (level,) * 3)


def animate(path, frames=None, caption=True, **options):
    first, *rest = frames or map(grey, GREYS)
    path.parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest, **{"duration": 40, "lossless": True, **options})
    if caption:
        path.with_suffix(".txt").write_text(path.stem)


def write_frames(folder, names=("1.png", "2.png", "3.png", "10.png", "11.png")):
    folder.mkdir(parents=True)
    for name, level in zip(names, GREYS, strict=True):
        grey(level).save(folder / name)


@pytest.fixture
def clips(tmp_path):
    """A folder that holds one sound clip."""
    animate(tmp_path / "clips/sound.gif")
    return tmp_path / "clips"


def load(folder):
    return data.load_data(tiny(data=str(folder)), folder.parent)


def read(folder):
    """Each caption, with the grey level of each of its clip's frames."""
    dataset = load(folder)
    return {
        caption: clip[0, :, 8, 8].tolist()
        for examples in (dataset.train, dataset.held_out)
        for clip, caption in zip(examples.pixels, examples.captions, strict=True)
    }


@pytest.mark.parametrize("name", ["a.gif", "a.GIF", "a.webp", "a.png", "deep/er/a.gif"])
def test_animations_follow_their_durations(clips, name):
    animate(clips / name, [grey(0), grey(0), grey(0), grey(90), grey(200)])  # Savers merge the first three.
    assert read(clips) == {"sound": GREYS, "a": [0, 0, 0, 90, 200]}


def test_clips_of_any_length_and_size(clips):
    animate(clips / "long.gif", [grey(level, (90, 300)) for level in range(25)])
    animate(clips / "short.gif", [grey(10, (1, 1)), grey(20, (1, 1))], duration=0)
    animate(clips / "still.gif", [grey(70)] * 3)
    animate(clips / "poster.png", [grey(255), *map(grey, GREYS)], default_image=True)
    expected = {"long": [2, 7, 12, 17, 22], "short": [10, 10, 20, 20, 20], "still": [70] * 5, "poster": GREYS}
    assert read(clips) == {"sound": GREYS, **expected}


def test_transparent_frames_lie_on_white_and_leave_no_trail(clips):
    frames = [Image.new("RGBA", (16, 16)) for _ in range(5)]
    for number, frame in enumerate(frames):
        frame.paste((0, 0, 0, 255), (3 * number, 0, 3 * number + 3, 16))
    animate(clips / "bar.gif", frames, disposal=2)
    assert read(clips)["bar"] == [255, 255, 0, 255, 255]


@pytest.mark.parametrize("caption", ["walk.v2.txt", "Walk.v2.TXT", "walk.v2/caption.txt", "walk.v2/prompt.txt"])
def test_a_frame_folder_finds_its_caption(clips, caption):
    write_frames(clips / "walk.v2")
    (clips / caption).write_text("a walk\r\n", encoding="utf-8-sig")
    assert read(clips) == {"sound": GREYS, "a walk": GREYS}


@pytest.mark.parametrize(
    "names",
    [
        ("f_8.gif", "f_9.gif", "f_10.gif", "f_11.gif", "f_100.gif"),
        ("Shot 1.PNG", "shot 2.bmp", "SHOT 03.png", "shot 10.JPG", "shot 20.tif"),
        ("a.png", "a (2).png", "a (10).png", "b1c2.png", "b1c10.png"),
    ],
)
def test_frames_come_in_natural_order(clips, names):
    write_frames(clips / "walk", names)
    (clips / "walk.txt").write_text("a walk")
    assert read(clips)["a walk"] == GREYS


def test_strays_are_passed_over_with_a_note(clips, caplog):
    animate(clips / "more/a.gif")
    for name in ("cover.jpg", "more/thumbnail.png"):
        grey(9).save(clips / name)
    for name in ("._sound.gif", "Thumbs.db", "README.txt"):
        (clips / name).write_bytes(b"\0\1")
    assert read(clips) == {"sound": GREYS, "a": GREYS}
    assert "cover.jpg, more/thumbnail.png" in caplog.text


def test_missing_captions_are_named(clips):
    animate(clips / "bare.gif", caption=False)
    write_frames(clips / "unsure")
    for name in ("one.txt", "other.txt"):
        (clips / "unsure" / name).write_text("which?")
    with pytest.raises(UsageError, match=r"No caption for bare\.gif, unsure in"):
        load(clips)


def test_broken_clips_are_named(clips):
    noise = np.random.default_rng(0).integers(256, size=(5, 32, 32), dtype=np.uint8)
    animate(cut := clips / "cut.gif", [Image.fromarray(frame) for frame in noise])
    cut.write_bytes(cut.read_bytes()[:-300])
    animate(clips / "page.png")
    (clips / "page.png").write_text("<html>")
    write_frames(clips / "walk")
    (clips / "walk.txt").write_text("a walk")
    (clips / "walk/3.png").write_bytes(b"")
    with pytest.raises(UsageError, match=r"Cannot read cut\.gif .*, page\.png .*, walk/3\.png \(not an image\)"):
        load(clips)


@pytest.mark.parametrize(("limit", "value"), [("FRAME_LIMIT", 4), ("CLIP_PIXEL_LIMIT", 999)])
def test_long_clips_are_refused(clips, monkeypatch, limit, value):
    write_frames(clips / "walk")
    (clips / "walk.txt").write_text("a walk")
    monkeypatch.setattr(data, limit, value)
    with pytest.raises(UsageError, match=rf"sound\.gif \(over {value} .*, walk \(over {value} "):
        load(clips)


def test_a_folder_of_stills_is_refused(tmp_path):
    write_frames(tmp_path / "stills")
    with pytest.raises(UsageError, match="only still pictures"):
        load(tmp_path / "stills")


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 30))
def test_merging_identical_frames_does_not_change_the_choice(durations, count):
    unmerged = [frame for frame, duration in enumerate(durations) for _ in range(duration)]
    chosen = [unmerged[number] for number in data.choose_frames([1] * len(unmerged), count)]
    assert data.choose_frames(durations, count) == chosen


def test_any_damage_is_read_or_named(clips):
    animate(damaged := clips / "damaged.gif")
    whole = damaged.read_bytes()

    @given(st.integers(0, len(whole) - 1), st.binary(max_size=3), st.booleans())
    def check(place, patch, cut):
        damaged.write_bytes(whole[:place] + patch + (b"" if cut else whole[place + len(patch) :]))
        try:
            outcome = " ".join(f"{caption}.gif" for caption in read(clips))
        except UsageError as error:
            outcome = str(error)
        assert "damaged.gif" in outcome

    check()


def test_a_mixed_folder_trains_and_samples_a_gif(clips):
    write_frames(clips / "walk")
    (clips / "walk.txt").write_text("a walk")
    run, out = str(clips.with_name("run")), clips.with_name("walk.gif")
    assert main(["train", "video", "--config", str(TINY), "--data", str(clips), "--out", run, "--device", "cpu"]) == 0
    assert main(["sample", run, "--prompt", "a walk", "--out", str(out), "--device", "cpu", "--offload"]) == 0
    with Image.open(out) as sample:
        assert (sample.format, sample.n_frames) == ("GIF", 5)


def test_frames_named_by_time_with_sidecars_and_a_thumbnail(clips):
    write_frames(clips / "caf\u00e9", ("0.04.webp", "0.08.webp", "0.12.webp", "0.16.webp", "0.2.webp"))
    for frame in list((clips / "caf\u00e9").iterdir()):
        frame.with_suffix(".txt").write_text("a frame")
    grey(255).save(clips / "caf\u00e9" / "thumbnail.jpg")
    (clips / "cafe\u0301.txt").write_text("timed")
    found = read(clips)
    assert found.keys() == {"sound", "timed"}
    assert found["timed"] == pytest.approx(GREYS, abs=2)
