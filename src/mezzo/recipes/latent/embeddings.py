"""Captions' embeddings, computed once and kept on disk, so that the text encoder takes no memory during training."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mezzo import MezzoError, Runtime, files
from mezzo.recipes.latent.settings import LatentSettings
from mezzo.recipes.latent.text import build_text_encoder
from mezzo.recipes.ranks import everyone

Embed = Callable[[Sequence[str]], list[Tensor]]

BATCH = 32
_STORED = np.dtype("<f4")


def embed_all(captions: Iterable[str], settings: LatentSettings, rt: Runtime, cache: Path) -> tuple[Embed, str]:
    """A function that looks up any of `captions`, and the fingerprint of the encoder behind it."""
    if not settings.text_encoder:  # Quicker to compute than to read.
        return (encoder := build_text_encoder(None, settings.text_width, settings.text_length)), encoder.fingerprint
    distinct = sorted(set(captions), key=lambda caption: (len(caption), caption))  # Neighbours need little padding.
    # Not keyed by precision: a run that resumes in another goes on with the embeddings that it has learned from.
    key = hashlib.sha256(json.dumps([settings.text_encoder, settings.text_length, distinct]).encode()).hexdigest()
    rows, index = cache / f"text-{key[:16]}.bin", cache / f"text-{key[:16]}.json"
    with everyone().together():
        if rt.rank == 0 and _read_index(index, rows, len(distinct), settings.text_width) is None:
            written = _write_rows(rows, distinct, settings, Runtime(rt.policy, rt.device, "single"))
            files.write_text(index, json.dumps(written))  # Last, so that a kill leaves no index to half the rows.
    if (found := _read_index(index, rows, len(distinct), settings.text_width)) is None:
        raise MezzoError(f"Cannot read the embeddings in {cache}. Put the run's folder on a disk that all ranks share.")
    ends, fingerprint = found
    table = np.memmap(rows, _STORED, "r").reshape(-1, settings.text_width)
    spans = dict(zip(distinct, map(slice, [0, *ends], ends), strict=True))
    return lambda wanted: [torch.tensor(table[spans[caption]]) for caption in wanted], fingerprint


def _read_index(index: Path, rows: Path, count: int, width: int) -> tuple[list[int], str] | None:
    """Where each caption's rows end, and the encoder's fingerprint, if the cache is whole."""
    with suppress(OSError, ValueError, TypeError):
        listed, fingerprint = json.loads(index.read_bytes())
        ends = [int(end) for end in listed]
        if len(ends) == count and ends[-1] * width * _STORED.itemsize == rows.stat().st_size:
            return ends, str(fingerprint)
    return None


@torch.no_grad()
def _write_rows(rows: Path, captions: Sequence[str], settings: LatentSettings, rt: Runtime) -> tuple[list[int], str]:
    encoder = rt.prepare(build_text_encoder(settings.text_encoder, settings.text_width, settings.text_length))
    ends = [0]
    rows.parent.mkdir(exist_ok=True)
    with rows.open("wb") as file:
        for start in range(0, len(captions), BATCH):
            for tokens in encoder(captions[start : start + BATCH]):
                if not tokens.isfinite().all():
                    raise MezzoError(f"{settings.text_encoder} overflows in {rt.policy.name}. Use bf16 or fp32.")
                file.write(tokens.cpu().numpy().astype(_STORED).tobytes())
                ends.append(ends[-1] + len(tokens))
    return ends[1:], encoder.fingerprint
