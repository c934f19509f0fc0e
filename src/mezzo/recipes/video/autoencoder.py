"""A causal 3-D autoencoder: 1 + k * n frames become 1 + n latent frames, none of which depends on a later one."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.recipes.latent.models import Autoencoder
from mezzo.recipes.video.settings import VideoSettings

# B batch, C channels, F frames, H height, W width, D the network's width.
# f, h and w count blocks, each of V values. The latent has a cell for each block of pixels.

LEAK = 0.05


def fold(x_BCFHW: Tensor, time: int, space: int) -> Tensor:
    """Turn each block of a clip into a vector."""
    B, C, frames, H, W = x_BCFHW.shape
    blocks = x_BCFHW.reshape(B, C, frames // time, time, H // space, space, W // space, space)
    return blocks.permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)


def unfold(x_BfhwV: Tensor, time: int, space: int) -> Tensor:
    B, f, h, w, _ = x_BfhwV.shape
    blocks = x_BfhwV.reshape(B, f, h, w, -1, time, space, space)
    return blocks.permute(0, 4, 1, 5, 2, 6, 3, 7).reshape(B, -1, f * time, h * space, w * space)


class CausalBlock(nn.Module):
    """Mixes each cell with its neighbours in this latent frame and the one before."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)  # Of one cell: statistics over a whole clip would see the future.
        self.convolution = nn.Conv3d(width, width, (2, 3, 3), padding=(0, 1, 1))
        self.out = nn.Linear(width, width)

    def forward(self, x_BfhwD: Tensor) -> Tensor:
        padded_BfhwD = F.pad(self.norm(x_BfhwD), (0, 0, 0, 0, 0, 0, 1, 0))
        mixed_BfhwD = self.convolution(padded_BfhwD.movedim(-1, 1)).movedim(1, -1)
        y_BfhwD: Tensor = x_BfhwD + self.out(F.silu(mixed_BfhwD))
        return y_BfhwD


class Coder(nn.Module):
    """All the work is done at the latent's resolution, where 3-D convolutions are cheap."""

    def __init__(self, settings: VideoSettings, *, inputs: int, outputs: int) -> None:
        super().__init__()
        self.time = settings.time_compression
        self.space = settings.space_compression
        width = settings.autoencoder_width
        self.first = nn.Linear(inputs, width)
        self.blocks = nn.Sequential(*(CausalBlock(width) for _ in range(settings.autoencoder_layers)))
        self.last = nn.Linear(width, outputs)


class Encoder(Coder):
    def forward(self, clips_BCFHW: Tensor) -> Tensor:
        # The first frame fills a block by itself.
        padded_BCFHW = torch.cat([clips_BCFHW[:, :, :1]] * (self.time - 1) + [clips_BCFHW], 2)
        moments_BfhwC: Tensor = self.last(self.blocks(self.first(fold(padded_BCFHW, self.time, self.space))))
        return moments_BfhwC.movedim(-1, 1)


class Decoder(Coder):
    def forward(self, latents_BCfhw: Tensor) -> Tensor:
        blocks = self.last(self.blocks(self.first(latents_BCfhw.movedim(1, -1))))
        clips_BCFHW = unfold(blocks, self.time, self.space)[:, :, self.time - 1 :]
        # Going past black or white costs little, so flat backgrounds come out clean. The leak keeps a gradient there.
        return torch.lerp(clips_BCFHW.clamp(-1, 1), clips_BCFHW, LEAK)


def build_autoencoder(settings: VideoSettings) -> Autoencoder:
    block = 3 * settings.time_compression * settings.space_compression**2
    channels = settings.latent_channels
    encoder = Encoder(settings, inputs=block, outputs=2 * channels)
    # A posterior that starts at unit variance drowns the signal for the first few hundred steps.
    nn.init.constant_(encoder.last.bias[channels:], -6)
    return Autoencoder(encoder, Decoder(settings, inputs=channels, outputs=block), channels)
