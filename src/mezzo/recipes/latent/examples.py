"""Captioned pictures or clips, as the recipes hold them."""

import math
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from mezzo.errors import UsageError


@dataclass(frozen=True)
class Examples:
    pixels: np.ndarray
    """Bytes. The first axis is the example and the second its colour channel."""
    captions: Sequence[str]

    def __len__(self) -> int:
        return len(self.captions)

    def signals(self, indices: Sequence[int], device: torch.device) -> Tensor:
        """The pixels of some examples, from -1 to 1."""
        return torch.from_numpy(self.pixels[list(indices)]).to(device) / 127.5 - 1


@dataclass(frozen=True)
class Judge:
    """Tells whether generated pixels show what their captions ask for. No model under test is part of it."""

    measure: str
    matches: Callable[[np.ndarray, Sequence[str]], np.ndarray]


@dataclass(frozen=True)
class Dataset:
    train: Examples
    held_out: Examples
    digest: str
    """Of the source, not of the pixels, which another release of a decoder or resampler could change."""
    judge: Judge | None = None


def in_batches(count: int, size: int) -> list[list[int]]:
    return [indices.tolist() for indices in torch.arange(count).split(size)]


def to_pixels(signals: Tensor) -> np.ndarray:
    return ((signals + 1) * 127.5).round().clamp(0, 255).byte().cpu().numpy()


def on_disk(shape: tuple[int, ...], kind: DTypeLike, scratch: Path) -> np.ndarray:
    """An array in a nameless file, which may be larger than memory and vanishes with the process."""
    # Space is taken only as the array is written, and a full disk would then kill the process without a word.
    if (needed := math.prod(shape) * np.dtype(kind).itemsize) > (free := shutil.disk_usage(scratch).free):
        raise UsageError(
            f"The examples need {needed / 1e9:,.1f} GB in {scratch}, which has {free / 1e9:,.1f} GB free. "
            "Put --out on a larger disk, or use fewer or smaller examples."
        )
    with tempfile.TemporaryFile(dir=scratch) as file:
        return np.memmap(file, kind, "w+", shape=shape)
