"""A checkpoint's folder, which holds one complete checkpoint at every moment of a save.

New shards get new names, beside the old ones. Once every rank has written its own, rank 0 renames the manifest
into place, which is the one step that commits.
"""

import contextlib
import itertools
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from mezzo import files
from mezzo.checkpoint import manifest, tensor_files
from mezzo.checkpoint.manifest import Entry, Manifest
from mezzo.checkpoint.resharding import Part
from mezzo.distributed.world import World
from mezzo.errors import MezzoError, UsageError


def write(folder: Path, precision: str, entries: dict[str, Entry], parts: Mapping[str, Part], world: World) -> None:
    contents = Manifest(precision=precision, ranks=world.size, entries=entries, tensors={}, shards={})
    with contextlib.ExitStack() as leading:
        with world.together(), _explaining(folder):
            if world.rank == 0:
                _create(folder)
                leading.enter_context(_only_writer(folder))
                _sweep(folder)  # What a killed save left behind may be the space that this one needs.
                leading.callback(_sweep, folder)
        token = world.exchange(secrets.token_hex(8))[0]
        written = []
        with world.together(), _explaining(folder):
            if not folder.is_dir():
                raise _not_shared(folder)
            for count, group in enumerate(tensor_files.split({key: part.values for key, part in parts.items()})):
                name = f"mezzo-{token}-{world.rank:05}-{count:05}.safetensors"
                shard, tensors = tensor_files.write(folder / name, group)
                for key, stored in tensors.items():
                    stored["shape"] = parts[key].shape
                    stored["chunks"][0]["offset"] = parts[key].offset
                written.append((name, shard, tensors))
            _sync(folder)
        for name, shard, tensors in itertools.chain(*world.exchange(written)):
            contents["shards"][name] = shard
            for key, stored in tensors.items():
                contents["tensors"].setdefault(key, {**stored, "chunks": []})["chunks"] += stored["chunks"]
        with world.together(), _explaining(folder):
            if world.rank == 0:
                if not all((folder / name).exists() for name in contents["shards"]):
                    raise _not_shared(folder)
                files.write_text(folder / manifest.NAME, manifest.dumps(contents))
                _sync(folder)
                leading.close()  # Before any rank goes on to list the folder, or to save again.


@contextlib.contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MezzoError(
            f"Cannot write the checkpoint {folder}: {error.strerror}. Free some space or choose another path."
        ) from None


def _not_shared(folder: Path) -> UsageError:
    return UsageError(f"The ranks do not all see one folder at {folder}. Give all the same path, on a shared disk.")


def read(folder: Path) -> tuple[Manifest, tensor_files.Reader]:
    raw = _manifest_bytes(folder)
    while True:
        contents = manifest.loads(raw, folder / manifest.NAME)
        try:
            return contents, tensor_files.Reader(folder, contents)
        except UsageError:
            # A run that is still training may have just replaced the checkpoint.
            previous = raw
            raw = _manifest_bytes(folder)
            if raw == previous:
                raise


def _manifest_bytes(folder: Path) -> bytes:
    try:
        with files.open_regular(folder / manifest.NAME) as file:
            return file.read()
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
