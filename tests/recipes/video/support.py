"""What the video recipe's tests share."""

from pathlib import Path

import torch

from mezzo.recipes.config import read_config
from mezzo.recipes.latent.text import Text
from mezzo.recipes.video.model import VideoTransformer
from mezzo.recipes.video.settings import VideoSettings

TINY = Path(__file__).with_name("tiny.toml")


def tiny(**changes):
    return VideoSettings.parse(read_config(TINY, "video", VideoSettings) | changes)


def busy_transformer(**changes):
    """The same model each time, with random values in the layers that start at zero and would hide the rest."""
    torch.manual_seed(0)
    model = VideoTransformer(tiny(**changes))
    for parameter in model.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def some_text(*lengths, seed=1):
    captions = [draw(length, tiny().text_width, seed=seed + place) for place, length in enumerate(lengths)]
    return Text.pad(captions, torch.device("cpu"))


def some_latents(count, seed=0):
    return draw(count, *tiny().latent_shape, seed=seed)
