import io
import shutil
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from mezzo.errors import UsageError
from mezzo.recipes.latent import captioned
from mezzo.recipes.latent.captioned import BrokenPicture, Folder, Item, fit, opened

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)
GREY_16 = np.full((9, 9), 100 * 257, np.uint16)


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def plain(mode, colour, size=(9, 9)):
    return Image.new(mode, size, colour)


def paletted():
    image = plain("P", 1)
    image.putpalette([*BLUE, *RED])
    return image


def noise():
    return Image.fromarray(np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8))


def decoded(path, height=4, width=4):
    with opened(path) as image:
        return fit(image, height, width)


def read(path):
    folder = Folder(str(path), "pictures")
    items = [Item(file, [file], folder.caption(file.parent, file.stem)) for file in folder.pictures]
    return folder.read(items, lambda item: decoded(item.path), (3, 4, 4), path)


def pairs(*parts):
    """Each caption with its picture's first byte."""
    return {c: pixels[0, 0, 0] for part in parts for c, pixels in zip(part.captions, part.pixels, strict=True)}


def fill(path, count):
    path.mkdir(exist_ok=True)
    for number in range(count):
        plain("L", number).save(path / f"{number}.png")
        (path / f"{number}.txt").write_text(f"grey {number}")
    return path


@pytest.fixture
def folder(tmp_path):
    return fill(tmp_path / "pictures", 3)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("one") / "picture.png"


PICTURES = {
    **{kind: (saved(plain("RGB", RED), kind), RED) for kind in ("png", "jpeg", "webp", "bmp", "gif", "tiff")},
    "progressive": (saved(plain("RGB", RED), "jpeg", progressive=True), RED),
    "two photographs": (saved(plain("RGB", RED), "mpo", save_all=True, append_images=[plain("RGB", BLUE)]), RED),
    "animated": (saved(plain("RGB", RED), "gif", save_all=True, append_images=[plain("RGB", BLUE)]), RED),
    "one bit": (saved(plain("1", 1)), WHITE),
    "grey": (saved(plain("L", 100)), (100, 100, 100)),
    "16-bit grey": (saved(Image.fromarray(GREY_16)), (100, 100, 100)),
    "big-endian 16-bit grey": (saved(Image.fromarray(GREY_16.astype(">u2")), "tiff"), (100, 100, 100)),
    "clear 16-bit grey": (saved(Image.fromarray(GREY_16), transparency=100 * 257), WHITE),
    "palette": (saved(paletted()), RED),
    "clear palette": (saved(paletted(), transparency=1), WHITE),
    "clear gif": (saved(paletted(), "gif", transparency=1), WHITE),
    "cmyk jpeg": (saved(plain("CMYK", (0, 255, 255, 0)), "jpeg"), RED),
    "cmyk tiff": (saved(plain("CMYK", (0, 255, 255, 0)), "tiff"), RED),
    "half clear": (saved(plain("RGBA", (*RED, 128))), (255, 127, 127)),
    "half clear grey": (saved(plain("LA", (0, 128))), (127, 127, 127)),
    "clear colour": (saved(plain("RGB", RED), transparency=RED), WHITE),
    "one pixel": (saved(plain("RGB", RED, (1, 1))), RED),
    "sliver": (saved(plain("RGB", RED, (1, 3000))), RED),
    "damaged exif": (saved(plain("RGB", RED), exif=b"Exif\0\0nonsense"), RED),
}


@pytest.mark.parametrize("name", PICTURES)
def test_a_picture_has_the_colour_that_a_viewer_shows(file, name):
    content, colour = PICTURES[name]
    file.write_bytes(content)  # Named .png whatever it holds, as downloads often are.
    pixels = decoded(file, 4, 6)
    assert (pixels.shape, pixels.dtype) == ((3, 4, 6), np.uint8)
    assert np.abs(pixels.T - np.array(colour)).max() <= 2


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "tiff"])
@pytest.mark.parametrize(("orientation", "stored"), [(2, "FLIP_LEFT_RIGHT"), (6, "ROTATE_90"), (8, "ROTATE_270")])
def test_a_photograph_is_turned_upright(file, kind, orientation, stored):
    upright = plain("L", 0, (32, 16))
    upright.paste(255, (0, 0, 16, 8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    file.write_bytes(saved(upright.transpose(Image.Transpose[stored]), kind, exif=exif))
    np.testing.assert_array_equal(decoded(file, 16, 32)[0] > 127, np.asarray(upright) > 127)


@pytest.mark.parametrize("margins", [(30, 0), (0, 30)])
def test_a_long_picture_is_cropped_about_its_centre_and_not_squashed(margins):
    pixels = fit(ImageOps.expand(noise(), margins, BLUE), 16, 16)
    np.testing.assert_array_equal(np.moveaxis(pixels, 0, -1), noise())


def claiming(side):
    """A PNG whose header claims this many pixels each way."""
    content = saved(plain("1", 0))
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


BROKEN = {
    "empty": (b"", "not an image"),
    "web page": (b"<html>404</html>", "not an image"),
    "unlisted format": (saved(noise(), "pcx"), "not an image"),
    "short png": (saved(noise())[:-200], "damaged or cut short"),
    "short jpeg": (saved(noise(), "jpeg")[:-50], "damaged or cut short"),
    "float": (saved(plain("F", 0.5), "tiff"), "signed or 32-bit samples"),
    "large": (claiming(10_000), "over 67,108,864 pixels"),
    "vast": (claiming(100_000), "over 67,108,864 pixels"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_picture_is_named_with_the_reason(folder, name):
    content, reason = BROKEN[name]
    (folder / "1.png").write_bytes(content)
    with pytest.raises(UsageError, match=rf"^Cannot read 1\.png \({reason}\) in .*pictures\. Save each again"):
        read(folder)


@given(st.sampled_from(sorted(PICTURES)), st.floats(0, 1), st.binary(max_size=4), st.booleans())
def test_any_damage_gives_a_picture_or_names_the_file(file, name, where, patch, cut):
    content = PICTURES[name][0]
    start = int(where * len(content))
    file.write_bytes(content[:start] + patch + (b"" if cut else content[start + len(patch) :]))
    try:
        outcome = decoded(file).shape
    except BrokenPicture as error:
        outcome = error.path
    assert outcome in ((3, 4, 4), file)


def test_one_error_counts_all_the_broken_pictures(tmp_path):
    for picture in fill(tmp_path, 5).glob("*.png"):
        picture.write_bytes(b"")
    with pytest.raises(UsageError, match=r"0\.png .*1\.png .*2\.png .* and 2 more"):
        read(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_caption_reads_the_same_however_it_was_saved(folder, encoding):
    (folder / "1.txt").write_bytes(" a café,\r\n\tat\xa0night 猫\r\n".encode(encoding))
    data = read(folder)
    assert pairs(data.train, data.held_out)["a café, at night 猫"] == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"No caption for 1\.png in"),
        (b"", r"No caption for 1\.png in"),
        (b"\xef\xbb\xbf \r\n", r"No caption for 1\.png in"),
        ("café".encode("cp1252"), r"1\.txt is not UTF-8"),
        (b"a" * 70_000, r"1\.txt is over the 65,536 bytes"),
    ],
    ids=["missing", "empty", "blank", "legacy", "long"],
)
def test_a_caption_that_cannot_be_used_is_named(folder, content, message):
    (folder / "1.txt").unlink()
    if content is not None:
        (folder / "1.txt").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read(folder)


def test_letter_case_subfolders_and_strays_are_no_obstacle(folder, caplog):
    (folder / "0.png").rename(folder / "Été v1.2.PNG")
    (folder / "0.txt").rename(folder / "été V1.2.TXT")
    (fill(folder / "more.png", 2) / "1.txt").write_text("below")
    (folder / "more.png" / "0.png").unlink()
    fill(folder / ".thumbnails", 5)
    for stray in ("._1.png", "Thumbs.db", "README.txt"):
        (folder / stray).write_bytes(b"\xff\0\5")
    data = read(folder)
    assert pairs(data.train, data.held_out) == {"grey 0": 0, "grey 1": 1, "grey 2": 2, "below": 1}
    assert "._1.png, Thumbs.db" in caplog.text


def test_a_tenth_is_held_out_up_to_a_limit_and_captions_stay_with_their_pictures(tmp_path, monkeypatch):
    data = read(fill(tmp_path, 30))
    assert (len(data.train), len(data.held_out)) == (27, 3)
    assert pairs(data.train, data.held_out) == {f"grey {number}": number for number in range(30)}
    assert sorted(data.held_out.captions) != ["grey 0", "grey 1", "grey 10"]  # Neighbours are often alike.
    monkeypatch.setattr(captioned, "HELD_OUT_LIMIT", 2)
    assert len(read(tmp_path).held_out) == 2


def test_the_digest_follows_the_content_and_not_the_place(folder, tmp_path):
    before = read(folder).digest
    moved = folder.rename(tmp_path / "moved")
    (moved / "1.txt").write_bytes("grey 1\r\n".encode("utf-16"))
    assert read(moved).digest == before
    (moved / "1.txt").write_text("gray 1")
    recaptioned = read(moved).digest
    plain("L", 99).save(moved / "1.png")
    assert len({before, recaptioned, read(moved).digest}) == 3


def test_what_is_not_a_folder_of_examples_is_refused(tmp_path):
    with pytest.raises(UsageError, match="does not exist"):
        read(tmp_path / "absent")
    with pytest.raises(UsageError, match="holds no pictures"):
        read(tmp_path)
    with pytest.raises(UsageError, match="only one example"):
        read(fill(tmp_path, 1))
    with pytest.raises(UsageError, match="is not a folder"):
        read(tmp_path / "0.png")


def test_examples_that_the_disk_cannot_hold_are_refused(folder, monkeypatch):
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100))
    with pytest.raises(UsageError, match="Put --out on a larger disk"):
        read(folder)
