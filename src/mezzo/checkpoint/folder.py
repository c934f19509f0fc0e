"""A checkpoint's folder, which holds one complete checkpoint at every moment of a save.

New shards get new names, beside the old ones. Renaming the manifest into place is the one step that commits.
"""

import contextlib
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch import Tensor

from mezzo import files
from mezzo.checkpoint import manifest, shards
from mezzo.checkpoint.manifest import Entry, Manifest
from mezzo.errors import MezzoError, UsageError


def write(folder: Path, precision: str, entries: dict[str, Entry], tensors: Mapping[str, Tensor]) -> None:
    contents = Manifest(precision=precision, ranks=1, entries=entries, tensors={}, shards={})
    token, rank = secrets.token_hex(8), 0
    try:
        _create(folder)
        with _only_writer(folder):
            _sweep(folder)  # What a killed save left behind may be the space that this one needs.
            try:
                for count, group in enumerate(shards.split(tensors)):
                    name = f"mezzo-{token}-{rank:05}-{count:05}.safetensors"
                    contents["shards"][name], stored = shards.write(folder / name, group)
                    contents["tensors"].update(stored)
                _sync(folder)
                files.write_text(folder / manifest.NAME, manifest.dumps(contents))
                _sync(folder)
            finally:
                _sweep(folder)
    except OSError as error:
        raise MezzoError(
            f"Cannot write the checkpoint {folder}: {error.strerror}. Free some space or choose another path."
        ) from None


def read(folder: Path) -> tuple[Manifest, shards.Reader]:
    raw = _manifest_bytes(folder)
    while True:
        contents = manifest.loads(raw, folder / manifest.NAME)
        try:
            return contents, shards.Reader(folder, contents)
        except UsageError:
            # A run that is still training may have just replaced the checkpoint.
            previous, raw = raw, _manifest_bytes(folder)
            if raw == previous:
                raise


def _manifest_bytes(folder: Path) -> bytes:
    try:
        return (folder / manifest.NAME).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        reason = f"it is not a folder with a {manifest.NAME}" if folder.exists() else "it does not exist"
        raise UsageError(f"{folder} is not a checkpoint: {reason}. Give the path that was saved to.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {folder / manifest.NAME}: {error.strerror}. Check the path.") from None


def _create(folder: Path) -> None:
    absent = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UsageError(
            f"Cannot save to {folder}: a checkpoint is a folder, and a file is in the way. Use another path."
        ) from None
    for path in absent:
        _sync(path.parent)


def _sweep(folder: Path) -> None:
    """Delete the shards that the manifest on disk does not name. What resists is left for the next save."""
    with contextlib.suppress(OSError):
        path = folder / manifest.NAME
        # Searched, not parsed, so that a manifest from a later release protects its shards too.
        named = set(manifest.SHARD_NAME.findall(path.read_text("latin-1"))) if path.exists() else set()
        _sync(folder)  # Or a power cut could keep the deletions and lose the rename before them.
        for file in folder.iterdir():
            if manifest.SHARD_NAME.fullmatch(file.name) and file.name not in named:
                file.unlink()


if sys.platform == "win32":  # Where a folder can be neither synced nor locked.

    def _sync(folder: Path) -> None:
        return

    def _only_writer(folder: Path) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

else:
    import errno
    import fcntl

    def _sync(folder: Path) -> None:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems cannot.
                raise
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _only_writer(folder: Path) -> Iterator[None]:
        """Refuse a second save, which would sweep away the first's shards. The lock dies with its process."""
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            with contextlib.suppress(OSError):  # Some network file systems have no locks.
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise MezzoError(f"Another save to {folder} is under way. Give each run its own path.") from None
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)  # A data worker forked meanwhile would hold it on.
            os.close(descriptor)
