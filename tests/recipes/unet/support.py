"""What the `unet` recipe's tests share."""

import torch

from mezzo.recipes.latent.text import Text
from mezzo.recipes.unet import build_unet
from mezzo.recipes.unet.settings import UNetSettings

SMALL = {"width": 16, "text_width": 16, "attention_levels": (0, 1)}


def stirred(model):
    """With no layer left at zero, so that every branch shows in the output. The same each time."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter[0].numel() ** -0.5 / 2, generator=generator)
    return model


def small_unet(**changes):
    torch.manual_seed(0)
    return stirred(build_unet(UNetSettings(**SMALL | changes)))


def inputs():
    """Latents, timesteps, and captions of 5, 1 and 3 tokens with their mask."""
    generator = torch.Generator().manual_seed(1)
    text = Text.pad([torch.randn(length, 16, generator=generator) for length in (5, 1, 3)], torch.device("cpu"))
    return torch.randn(3, 4, 8, 8, generator=generator), torch.tensor([0, 500, 999]), *text
