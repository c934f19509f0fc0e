"""Generating the marked cells, from random colours down through the noise levels."""

from collections.abc import Callable

import torch
from torch import Tensor

from mezzo.recipes.masked_diffusion.grids import COLOURS
from mezzo.sampling import categorical

# B batch, G the four grids, H rows, W columns, C colours.


@torch.no_grad()
def generate(
    model: Callable[..., Tensor],
    quizzes_BGHW: Tensor,
    marks_BGHW: Tensor,
    *,
    steps: int,
    temperature: float,
    generator: torch.Generator,
) -> Tensor:
    """The quizzes with their marked cells generated. What those held is never read."""
    count, device = int(marks_BGHW.sum()), quizzes_BGHW.device
    noise = torch.randint(COLOURS, (count,), generator=generator).to(device)
    # A cell keeps its random colour down to a level of its own, and from then on takes each new draw.
    clears_at = torch.randint(steps, (count,), generator=generator).to(device)
    current_BGHW = quizzes_BGHW.masked_scatter(marks_BGHW, noise)
    for level in reversed(range(steps)):
        logits_BGHWC = model(current_BGHW, marks_BGHW)
        drawn = categorical(logits_BGHWC[marks_BGHW], temperature=temperature, generator=generator)
        current_BGHW = quizzes_BGHW.masked_scatter(marks_BGHW, torch.where(level > clears_at, noise, drawn))
    return current_BGHW
