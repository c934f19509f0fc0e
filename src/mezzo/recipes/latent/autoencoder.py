"""A variational autoencoder around any encoder and decoder, and the task of training it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.recipes.latent.examples import Dataset, in_batches, to_pixels
from mezzo.recipes.latent.settings import LatentSettings
from mezzo.recipes.randomness import batch_indices, generator_for
from mezzo.recipes.recipe import Evaluation, Task

QUICK_EXAMPLES = 64
PREVIEW_EXAMPLES = 4


class Autoencoder(nn.Module):
    """The encoder gives twice `channels`: a mean and a log variance for each."""

    def __init__(self, encoder: nn.Module, decoder: nn.Module, channels: int) -> None:
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        # Only its running statistics are used: a denoiser's noise levels assume latents of unit variance.
        self.statistics = nn.BatchNorm1d(channels, affine=False)

    def forward(self, signals: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The reconstruction through a noisy latent, and that latent's divergence from a unit normal."""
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


class Reconstruction(Task):
    model: Autoencoder

    def __init__(
        self,
        model: Autoencoder,
        data: Dataset,
        settings: LatentSettings,
        device: torch.device,
        sheet: Callable[[np.ndarray, Sequence[str]], bytes],
    ) -> None:
        self.model, self.assets, self.data_digest = model, {}, data.digest
        self.data, self.settings, self.device, self.sheet = data, settings, device, sheet

    def loss(self, model: Callable[..., Tensor], batch: int) -> tuple[Tensor, int]:
        settings, size = self.settings, self.settings.autoencoder_batch_size
        signals = self.data.train.signals(batch_indices(len(self.data.train), size, settings.seed, batch), self.device)
        noise = torch.randn(size, *settings.latent_shape, generator=generator_for(settings.seed, "posterior", batch))
        rebuilt, divergence = model(signals, noise.to(self.device))
        return F.mse_loss(rebuilt, signals) + settings.kl_weight * divergence, size

    def evaluate(self, model: Callable[..., Tensor], *, final: bool) -> Evaluation:
        held_out, total = self.data.held_out, 0.0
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
