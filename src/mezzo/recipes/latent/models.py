"""The variational autoencoder with the task of training it, and the layer that both denoisers use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.recipes.data import batch_indices, generator_for
from mezzo.recipes.latent.data import Dataset, in_batches, to_pixels
from mezzo.recipes.latent.settings import LatentSettings
from mezzo.recipes.recipe import Evaluation, Task

# B batch, D width, H half of it.

QUICK_EXAMPLES = 64
PREVIEW_EXAMPLES = 4


class Autoencoder(nn.Module):
    """Around any encoder and decoder. The encoder gives twice `channels`: a mean and a log variance for each."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, channels: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        # Only its running statistics are used: a denoiser's noise levels assume latents of unit variance.
        self.statistics = nn.BatchNorm1d(channels, affine=False)

    def forward(self, signals: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction through a noisy latent, and that latent's divergence from a standard normal."""
        mean, log_variance = self.encoder(signals).chunk(2, 1)
        log_variance = log_variance.clamp(-30, 10)
        self.statistics(mean.detach().flatten(2))
        divergence = (mean.square() + log_variance.exp() - 1 - log_variance).mean() / 2
        return self.decoder(mean + (log_variance / 2).exp() * noise), divergence

    def encode(self, signals: Tensor) -> Tensor:
        centre, spread = self._standard(signals.ndim)
        latents: Tensor = (self.encoder(signals).chunk(2, 1)[0] - centre) / spread
        return latents

    def decode(self, latents: Tensor) -> Tensor:
        centre, spread = self._standard(latents.ndim)
        signals: Tensor = self.decoder(latents * spread + centre)
        return signals

    def _standard(self, axes: int) -> tuple[Tensor, Tensor]:
        shape = (-1, *[1] * (axes - 2))
        centre, variance = (self.statistics.get_buffer(name).view(shape) for name in ("running_mean", "running_var"))
        return centre, (variance + self.statistics.eps).sqrt()


@dataclass(eq=False)
class Reconstruction(Task):
    model: Autoencoder
    data: Dataset
    settings: LatentSettings
    device: torch.device
    sheet: Callable[[np.ndarray, Sequence[str]], bytes]

    def __post_init__(self) -> None:
        self.assets = {}
        self.data_digest = self.data.digest

    def loss(self, model: Callable[..., Tensor], batch: int) -> tuple[Tensor, int]:
        settings = self.settings
        size = self.settings.autoencoder_batch_size
        signals = self.data.train.signals(batch_indices(len(self.data.train), size, settings.seed, batch), self.device)
        noise = torch.randn(size, *settings.latent_shape, generator=generator_for(settings.seed, "posterior", batch))
        rebuilt, divergence = model(signals, noise.to(self.device))
        return F.mse_loss(rebuilt, signals) + settings.kl_weight * divergence, size

    def evaluate(self, model: Callable[..., Tensor], *, final: bool) -> Evaluation:
        held_out = self.data.held_out
        total = 0.0
        count = len(held_out) if final else min(len(held_out), QUICK_EXAMPLES)
        for indices in in_batches(count, self.settings.autoencoder_batch_size):
            signals = held_out.signals(indices, self.device)
            total += F.mse_loss(self.model.decode(self.model.encode(signals)), signals).item() * len(indices)
        error = total / count
        return Evaluation(error, "PSNR", 10 * math.log10(2**2 / error) if 0 < error < math.inf else math.nan)

    def preview(self, model: Callable[..., Tensor]) -> bytes:
        count = min(len(self.data.held_out), PREVIEW_EXAMPLES)
        signals = self.data.held_out.signals(range(count), self.device)
        both = torch.cat([signals, self.model.decode(self.model.encode(signals))])
        return self.sheet(to_pixels(both), ["held out"] * count + ["rebuilt"] * count)


class LevelEmbedding(nn.Module):
    """Sines and cosines of a noise level from 0 to 1000, through a small MLP."""

    frequencies_H: Tensor

    def __init__(self, waves: int, width: int) -> None:
        super().__init__()
        # A buffer, which no preset narrows: bf16 has only 64 values between 750 and 1000.
        self.register_buffer("frequencies_H", 10_000 ** -(torch.arange(waves) / waves), persistent=False)
        self.mlp = nn.Sequential(nn.Linear(2 * waves, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, levels_B: Tensor) -> Tensor:
        angles_BH = levels_B[:, None] * self.frequencies_H
        embedding_BD: Tensor = self.mlp(torch.cat([angles_BH.cos(), angles_BH.sin()], -1))
        return embedding_BD
