"""Reading a user's folder of pictures or clips with captions."""

import hashlib
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from mezzo import files
from mezzo.errors import UsageError
from mezzo.recipes.data import list_files, name_some
from mezzo.recipes.latent.data import Dataset, Examples, on_disk

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
# Pillow goes by content, and would hand some other formats to outside programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
PIXEL_LIMIT = 2**26
CAPTION_LIMIT = 2**16
HELD_OUT_LIMIT = 1000


@dataclass(frozen=True)
class Item:
    """One example on disk: `path` is a file, or the folder of `files`."""

    path: Path
    files: Sequence[Path]
    caption: Path | None


class Folder:
    """The pictures below a folder, and its captions."""

    def __init__(self, data: str, wanted: str) -> None:
        self.path = Path(data)
        if not self.path.is_dir():
            problem = "is not a folder" if self.path.exists() else "does not exist"
            raise UsageError(f"The data {data} {problem}. Give --data a folder of {wanted}.")
        found = list_files(self.path, (*IMAGE_SUFFIXES, ".txt"))
        pictures = (path for path in found if path.suffix.lower() != ".txt")
        self.pictures = sorted(pictures, key=lambda path: composed(path.as_posix()))
        if not self.pictures:
            raise UsageError(f"{data} holds no pictures ({', '.join(IMAGE_SUFFIXES)}). Fill it with {wanted}.")
        texts = [path for path in found if path.suffix.lower() == ".txt"]
        self._captions = {(path.parent, composed(path.stem).casefold()): path for path in texts}
        self._captions |= {(path.parent, path.stem): path for path in texts}

    def caption(self, parent: Path, *stems: str) -> Path | None:
        """The first .txt file in `parent` with one of these names, in any case."""
        spellings = (spelling for stem in stems for spelling in (stem, composed(stem).casefold()))
        return next(filter(None, (self._captions.get((parent, spelling)) for spelling in spellings)), None)

    def read(
        self, items: Sequence[Item], decode: Callable[[Item], np.ndarray], shape: tuple[int, ...], scratch: Path
    ) -> Dataset:
        """Decode every item to `shape`, and hold out a tenth. One error names whatever cannot be used."""
        captions = [_read_caption(item.caption) for item in items]
        bare = [self._name(item.path) for item, caption in zip(items, captions, strict=True) if not caption]
        if bare:
            raise UsageError(
                f"No caption for {name_some(bare)} in {self.path}. Write each in a .txt file of the same name."
            )
        pixels = on_disk((len(items), *shape), np.uint8, scratch)
        order = sorted(range(len(items)), key=lambda index: hashlib.sha256(b"%d" % index).digest())
        digest = hashlib.sha256()
        broken = []
        for place, index in enumerate(order):
            try:
                pixels[place] = decode(items[index])
            except BrokenPicture as error:
                broken.append(f"{self._name(error.path)} ({error.reason})")
                continue
            digest.update(captions[index].encode())
            for path in items[index].files:
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        if broken:
            raise UsageError(f"Cannot read {name_some(broken)} in {self.path}. Save each again, or remove it.")
        if len(items) < 2:
            raise UsageError(f"{self.path} holds only one example, and one is always held out. Add more.")
        held = min(max(1, len(items) // 10), HELD_OUT_LIMIT)
        ordered = [captions[index] for index in order]
        return Dataset(
            Examples(pixels[held:], ordered[held:]), Examples(pixels[:held], ordered[:held]), digest.hexdigest()
        )

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()


def composed(name: str) -> str:
    """macOS stores an accent in a file's name as a character of its own, and other systems do not."""
    return unicodedata.normalize("NFC", name)


def _read_caption(path: Path | None) -> str:
    return " ".join(files.read_text(path, "caption", CAPTION_LIMIT).split()) if path else ""


@dataclass(eq=False)
class BrokenPicture(Exception):
    path: Path
    reason: str


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """An image file. Whatever goes wrong while it is decoded becomes a `BrokenPicture`."""
    too_large = BrokenPicture(path, f"over {PIXEL_LIMIT:,} pixels")
    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles one that is stored on its side.
        with (
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
            Image.open(file, "r", _FORMATS) as image,
        ):
            if image.width * image.height > PIXEL_LIMIT:
                raise too_large
            if image.mode in ("I", "F"):  # Nothing says which value is white, and a guess would often give black.
                raise BrokenPicture(path, "signed or 32-bit samples")
            yield image
    except BrokenPicture:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BrokenPicture(path, "not an image") from None
    except Exception as error:  # Pillow's decoders share no narrower base.
        raise BrokenPicture(path, getattr(error, "strerror", None) or "damaged or cut short") from error


def fit(image: Image.Image, height: int, width: int) -> np.ndarray:
    """As a viewer shows it, upright and on white, then scaled and cropped about the centre. Channels come first."""
    upright = image.copy()
    with suppress(Exception):  # Viewers pass over damaged EXIF, on which Pillow raises errors of many kinds.
        ImageOps.exif_transpose(upright, in_place=True)
    if upright.mode.startswith("I;16"):  # Pillow's conversion would clip 16-bit grey at 255.
        grey = np.asarray(upright)
        grey = np.where(grey == upright.info.get("transparency"), 65535, grey)
        upright = Image.fromarray((grey / 257).round().astype(np.uint8))
    if upright.has_transparency_data:
        upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
    fitted = ImageOps.fit(upright.convert("RGB"), (width, height), Image.Resampling.LANCZOS)
    return np.moveaxis(np.asarray(fitted), -1, 0)
