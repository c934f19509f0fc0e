"""Compile the device once for each torch and each version of its source. This never imports torch, which is slow."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from tests.pretend_cuda import LIBRARY_VARIABLE

HERE = Path(__file__).resolve().parent
SOURCES = HERE / "native"
CACHE = HERE.parents[1] / "build" / "pretend-cuda"
PROBE = "import torch; torch.ones(2, device='cuda', requires_grad=True).sum().backward()"


class UnavailableError(Exception):
    """The device cannot be had here. The message is the reason."""


def library() -> Path:
    """The path of a library that works with the installed torch."""
    torch_folder = _torch_folder()
    _check_platform(torch_folder)
    command = _compile_command(torch_folder)
    path = CACHE / f"{_fingerprint(command, torch_folder)}.so"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            # Under another name until it is known to work, so that a killed build is never loaded.
            draft = path.with_suffix(".draft")
            _run([*command, "-o", str(draft)], os.environ, "it does not compile against this torch")
            _run([sys.executable, "-c", PROBE], environment_with(draft), "it does not run with this torch")
            draft.replace(path)
    return path


def environment_with(path: Path) -> dict[str, str]:
    """This process's environment, and what gives every Python process below it the device in this library."""
    folders = [str(HERE / "startup"), os.environ.get("PYTHONPATH")]
    return os.environ | {LIBRARY_VARIABLE: str(path), "PYTHONPATH": os.pathsep.join(filter(None, folders))}


def _torch_folder() -> Path:
    return Path(importlib.util.find_spec("torch").origin).resolve().parent


def _check_platform(torch_folder: Path) -> None:
    if sys.platform != "linux":
        raise UnavailableError("it needs Linux")
    if any((torch_folder / "lib" / name).exists() for name in ("libtorch_cuda.so", "libtorch_hip.so")):
        raise UnavailableError("it needs a CPU build of torch, and this is a GPU build")
    if shutil.which("g++") is None:
        raise UnavailableError("it needs g++")


def _compile_command(torch_folder: Path) -> list[str]:
    return [
        "g++",
        "-std=c++20",
        "-shared",
        "-fPIC",
        f"-I{torch_folder / 'include'}",
        str(SOURCES / "kernels.cpp"),
        f"-L{torch_folder / 'lib'}",
        f"-Wl,-rpath,{torch_folder / 'lib'}",
        "-ltorch_cpu",
        "-lc10",
    ]


def _fingerprint(command: list[str], torch_folder: Path) -> str:
    digest = hashlib.sha256(repr(command).encode())
    for path in [torch_folder / "version.py", *sorted(SOURCES.iterdir())]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _run(command: list[str], environment: dict[str, str], failure: str) -> None:
    done = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        errors = (line for line in done.stderr.splitlines() if "error:" in line.lower())
        raise UnavailableError(f"{failure}: {next(errors, f'exit status {done.returncode}')}")
