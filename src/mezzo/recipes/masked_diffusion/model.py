"""A bidirectional transformer that reads a noised quiz and predicts the clean one, with its loss and its sampler."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.recipes.masked_diffusion.quizzes import COLOURS, OUTSIDE, mark
from mezzo.sampling import categorical

# B batch, G the four grids, H rows, W columns, C colours, N = 2 * B pairs, P a pair's input and output,
# T = 2 * H * W tokens, D width, E a neighbourhood's channels, F hidden width, A heads, K head width, S cells in sight.

CELL_WIDTH = 16
UNMARKED = -1


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x_BTD: Tensor) -> Tensor:
        B, T, D = x_BTD.shape
        q_BATK, k_BATK, v_BATK = self.qkv(x_BTD).view(B, T, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        y_BATK = F.scaled_dot_product_attention(q_BATK, k_BATK, v_BATK)
        y_BTD: Tensor = self.out(y_BATK.transpose(1, 2).reshape(B, T, D))
        return y_BTD


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        hidden = 16 * math.ceil(width / 6)  # As many weights as an ungated 4 * width, in whole fp8 tiles.
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_up = nn.Linear(width, 2 * hidden)
        self.mlp_down = nn.Linear(hidden, width)

    def forward(self, x_BTD: Tensor) -> Tensor:
        x_BTD = x_BTD + self.attention(self.attention_norm(x_BTD))
        gate_BTF, value_BTF = self.mlp_up(self.mlp_norm(x_BTD)).chunk(2, dim=2)
        y_BTD: Tensor = x_BTD + self.mlp_down(F.silu(gate_BTF) * value_BTF)
        return y_BTD


def in_sight(pairs_NPHW: Tensor) -> Tensor:
    """For each cell, the colours of the pair's other grid: in the 3 by 3 cells around its place, its row and column."""
    N, P, H, W = pairs_NPHW.shape
    other_NPHW = pairs_NPHW.flip(1)
    around = F.pad(other_NPHW, (1, 1, 1, 1), value=OUTSIDE).unfold(2, 3, 1).unfold(3, 3, 1).flatten(4)
    row = other_NPHW[:, :, :, None].expand(N, P, H, W, W)
    column = other_NPHW.transpose(2, 3)[:, :, None].expand(N, P, H, W, H)
    return torch.cat([around, row, column], dim=4).permute(0, 2, 3, 1, 4)


class QuizTransformer(nn.Module):
    """A token holds one place of a pair: that cell of the input and of the output. Only the marks tell the pairs apart.

    A cell can be compared with those in sight, and can copy from them (Vinyals et al., 2015). Without that, "the same
    colour as" must be learned for each colour and offset apart, and a small model stalls.
    """

    def __init__(self, *, grid_size: int, layers: int, heads: int, width: int) -> None:
        super().__init__()
        sight = 3 * 3 + 2 * grid_size
        self.inputs = nn.Embedding(2 * COLOURS, width)
        self.outputs = nn.Embedding(2 * COLOURS, width)
        self.neighbours = nn.Embedding(2 * COLOURS, CELL_WIDTH)
        self.neighbourhood = nn.Conv2d(2 * CELL_WIDTH, width, 3)
        self.compare = nn.Linear(2 * sight, width)
        self.rows = nn.Parameter(torch.empty(grid_size, 1, width))
        self.columns = nn.Parameter(torch.empty(grid_size, width))
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.colour_head = nn.Linear(width, 2 * COLOURS)
        self.copy_head = nn.Linear(width, 2 * sight)

        for table in (self.inputs.weight, self.outputs.weight, self.rows, self.columns):
            nn.init.normal_(table, std=0.4)  # Of a size with the two other parts of a token.
        nn.init.zeros_(self.copy_head.weight)

    def forward(self, noised_BGHW: Tensor, marks_BGHW: Tensor) -> Tensor:
        """Logits for the clean colour of every cell, in the shape BGHWC."""
        B, G, H, W = noised_BGHW.shape
        pairs_NPHW = noised_BGHW.reshape(2 * B, 2, H, W)
        sight_NHWPS = in_sight(pairs_NPHW)
        x_NHWD = self.embed(pairs_NPHW, marks_BGHW.reshape_as(pairs_NPHW), sight_NHWPS)
        x_BTD = self.norm(self.blocks(x_NHWD.reshape(B, 2 * H * W, -1)))
        logits_NHWPC: Tensor = self.colour_head(x_BTD).view(2 * B, H, W, 2, COLOURS)
        logits_NHWPC = logits_NHWPC.scatter_add(4, sight_NHWPS, self.copy_head(x_BTD).view(sight_NHWPS.shape))
        return logits_NHWPC.permute(0, 3, 1, 2, 4).reshape(B, G, H, W, COLOURS)

    def embed(self, pairs_NPHW: Tensor, marks_NPHW: Tensor, sight_NHWPS: Tensor) -> Tensor:
        cells_NPHW = pairs_NPHW + COLOURS * marks_NPHW
        # With this padding, the edge of a full grid looks like that of a smaller one.
        padded_NHWP = F.pad(cells_NPHW, (1, 1, 1, 1), value=OUTSIDE).permute(0, 2, 3, 1)
        neighbours_NEHW = self.neighbours(padded_NHWP).flatten(3).permute(0, 3, 1, 2)
        same_NHWPS = sight_NHWPS == pairs_NPHW.permute(0, 2, 3, 1)[..., None]
        x_NHWD = self.inputs(cells_NPHW[:, 0]) + self.outputs(cells_NPHW[:, 1]) + self.rows + self.columns
        x_NHWD = x_NHWD + self.neighbourhood(neighbours_NEHW).permute(0, 2, 3, 1)
        tokens_NHWD: Tensor = x_NHWD + self.compare(torch.where(same_NHWPS, 1.0, -1.0).flatten(3))
        return tokens_NHWD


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
    """The quizzes with their marked cells generated, from random colours. What those cells held is never read."""
    count = int(marks_BGHW.sum())
    device = quizzes_BGHW.device
    noise = torch.randint(COLOURS, (count,), generator=generator).to(device)
    # A cell keeps its random colour down to a level of its own, and from then on takes each new draw.
    clears_at = torch.randint(steps, (count,), generator=generator).to(device)
    current_BGHW = quizzes_BGHW.masked_scatter(marks_BGHW, noise)
    for level in reversed(range(steps)):
        logits_BGHWC = model(current_BGHW, marks_BGHW)
        drawn = categorical(logits_BGHWC[marks_BGHW], temperature=temperature, generator=generator)
        current_BGHW = quizzes_BGHW.masked_scatter(marks_BGHW, torch.where(level > clears_at, noise, drawn))
    return current_BGHW
