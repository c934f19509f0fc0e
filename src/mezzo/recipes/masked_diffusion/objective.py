"""Predicting the clean cells of one grid, at a random noise level."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.recipes.masked_diffusion.grids import COLOURS, mark

# B batch, G the four grids, H rows, W columns, C colours.

UNMARKED = -1


def choose_marks(quizzes_BGHW: Tensor, inverse_share: float, generator: torch.Generator) -> Tensor:
    """Mark one grid of each quiz: A or B with the chance `inverse_share`, and otherwise f(A) or f(B)."""
    pair_B, side_B = torch.rand(2, len(quizzes_BGHW), generator=generator)
    return mark(2 * (pair_B < 0.5) + (side_B >= inverse_share), quizzes_BGHW)


def add_noise(clean_BGHW: Tensor, marks_BGHW: Tensor, prompt_noise: float, generator: torch.Generator) -> Tensor:
    """Give a share of the marked cells a random colour, and `prompt_noise` of the others."""
    # Levels lean towards 1: with little noise, a grid can be mended without finding its rule.
    levels_B111 = torch.rand(len(clean_BGHW), 1, 1, 1, generator=generator) ** (1 / 3)
    hit_BGHW = torch.rand(clean_BGHW.shape, generator=generator) < torch.where(marks_BGHW, levels_B111, prompt_noise)
    return torch.where(hit_BGHW, torch.randint(COLOURS, clean_BGHW.shape, generator=generator), clean_BGHW)


def denoising_loss(model: Callable[..., Tensor], clean_BGHW: Tensor, noised_BGHW: Tensor, marks_BGHW: Tensor) -> Tensor:
    """The mean cross-entropy of the marked cells."""
    logits_BGHWC = model(noised_BGHW, marks_BGHW)
    targets_BGHW = torch.where(marks_BGHW, clean_BGHW, UNMARKED)
    return F.cross_entropy(logits_BGHWC.flatten(0, 3), targets_BGHW.flatten(), ignore_index=UNMARKED)
