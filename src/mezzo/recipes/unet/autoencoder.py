"""The two convolutional halves of the image autoencoder. Each of `widths` halves an image's sides once."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from mezzo.recipes.unet.layers import convolution, group_norm

# B batch, C channels, H height, W width.

COLOUR_CHANNELS = 3


class Refine(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            group_norm(width), nn.SiLU(), convolution(width, width), nn.SiLU(), convolution(width, width)
        )

    def forward(self, x_BCHW: Tensor) -> Tensor:
        y_BCHW: Tensor = x_BCHW + self.branch(x_BCHW)
        return y_BCHW


def encoder(widths: Sequence[int], channels: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([COLOUR_CHANNELS, *widths]):
        layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), Refine(outputs)]
    return nn.Sequential(*layers, convolution(widths[-1], 2 * channels))


def decoder(widths: Sequence[int], channels: int) -> nn.Module:
    layers: list[nn.Module] = [convolution(channels, widths[-1])]
    for inputs, outputs in pairwise([*reversed(widths), COLOUR_CHANNELS]):
        layers += [Refine(inputs), convolution(inputs, 4 * outputs), nn.PixelShuffle(2)]
    return nn.Sequential(*layers)
