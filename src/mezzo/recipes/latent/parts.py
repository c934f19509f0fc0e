"""What one latent recipe does differently from another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mezzo.recipes.latent.autoencoder import Autoencoder
from mezzo.recipes.latent.examples import Dataset
from mezzo.recipes.latent.settings import LatentSampleSettings, LatentSettings
from mezzo.recipes.latent.text import Text


@dataclass(frozen=True, kw_only=True)
class Parts:
    train_settings: type[LatentSettings]
    sample_settings: type[LatentSampleSettings]
    # (settings, a folder for nameless temporary files)
    load_data: Callable[[Any, Path], Dataset]
    build_autoencoder: Callable[[Any], Autoencoder]
    # The denoiser is called with (noisy latents, a level for each, the text's embeddings, its mask).
    build_denoiser: Callable[[Any], nn.Module]
    # (the denoiser, clean latents, their text, a CPU generator for every draw) -> a loss for each example
    losses: Callable[[Callable[..., Tensor], Tensor, Text, torch.Generator], Tensor]
    # (the guided denoiser as a function of latents and levels, pure noise, sample settings) -> clean latents
    denoise: Callable[[Callable[[Tensor, Tensor], Tensor], Tensor, Any], Tensor]
    # (pixels, a label for each) -> a file with this suffix
    sheet: Callable[[np.ndarray, Sequence[str]], bytes]
    suffix: str
