"""A UNet that finds the noise in an image's latents, given its text (Rombach et al., 2022), and the autoencoder."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mezzo.recipes.latent.models import LevelEmbedding
from mezzo.recipes.latent.text import Text

# B batch, C channels, H height, W width, P = H * W positions, T tokens, S positions or tokens attended to,
# D their width, E the steering vector's width, F = 4 * C, N heads, K head width.

COLOUR_CHANNELS = 3


def group_norm(channels: int) -> nn.GroupNorm:
    """Up to 32 groups of at least four channels. A group of one would erase its channel's mean, such as a colour."""
    groups = math.gcd(channels, 32)
    while groups > 1 and channels < 4 * groups:
        groups //= 2
    return nn.GroupNorm(groups, channels)


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1)


class Residual(nn.Module):
    """Two convolutions, with a scale and a shift between them from the steering vector (Dhariwal and Nichol, 2021)."""

    def __init__(self, inputs: int, outputs: int, steering_width: int) -> None:
        super().__init__()
        self.first_norm = group_norm(inputs)
        self.first = convolution(inputs, outputs)
        self.steer = nn.Linear(steering_width, 2 * outputs)
        self.second_norm = group_norm(outputs)
        self.second = convolution(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x_BCHW: Tensor, steering_BE: Tensor) -> Tensor:
        scale_BC11, shift_BC11 = self.steer(steering_BE)[:, :, None, None].chunk(2, 1)
        hidden_BCHW = self.second_norm(self.first(F.silu(self.first_norm(x_BCHW))))
        # Not `hidden * (1 + scale)`: in bf16, that sum would round away any scale below 0.4%.
        hidden_BCHW = hidden_BCHW + hidden_BCHW * scale_BC11 + shift_BC11
        y_BCHW: Tensor = self.shortcut(x_BCHW) + self.second(F.silu(hidden_BCHW))
        return y_BCHW


class Attention(nn.Module):
    def __init__(self, channels: int, source_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query = nn.Linear(channels, channels, bias=False)
        self.key_value = nn.Linear(source_width, 2 * channels, bias=False)
        self.out = nn.Linear(channels, channels)

    def forward(self, x_BPC: Tensor, source_BSD: Tensor, mask_BS: Tensor | None = None) -> Tensor:
        q_BNPK, k_BNSK, v_BNSK = (
            part.view(*part.shape[:2], self.heads, -1).transpose(1, 2)
            for part in (self.query(x_BPC), *self.key_value(source_BSD).chunk(2, 2))
        )
        mask_B11S = None if mask_BS is None else mask_BS[:, None, None]
        y_BNPK = F.scaled_dot_product_attention(q_BNPK, k_BNSK, v_BNSK, mask_B11S)
        y_BPC: Tensor = self.out(y_BNPK.transpose(1, 2).flatten(2))
        return y_BPC


class Transformer(nn.Module):
    """Self-attention, cross-attention to the text, and a gated MLP."""

    def __init__(self, channels: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.self_norm = nn.LayerNorm(channels)
        self.self_attention = Attention(channels, channels, heads)
        self.cross_norm = nn.LayerNorm(channels)
        self.cross_attention = Attention(channels, text_width, heads)
        self.mlp_norm = nn.LayerNorm(channels)
        self.mlp_up = nn.Linear(channels, 8 * channels)
        self.mlp_down = nn.Linear(4 * channels, channels)

    def forward(self, x_BCHW: Tensor, text: Text) -> Tensor:
        x_BPC = x_BCHW.flatten(2).transpose(1, 2)
        normed_BPC = self.self_norm(x_BPC)
        x_BPC = x_BPC + self.self_attention(normed_BPC, normed_BPC)
        x_BPC = x_BPC + self.cross_attention(self.cross_norm(x_BPC), *text)
        hidden_BPF, gate_BPF = self.mlp_up(self.mlp_norm(x_BPC)).chunk(2, 2)
        y_BPC: Tensor = x_BPC + self.mlp_down(hidden_BPF * F.silu(gate_BPF))
        return y_BPC.transpose(1, 2).reshape(x_BCHW.shape)


class Block(nn.Module):
    def __init__(self, residual: Residual, transformer: Transformer | None, checkpointing: bool) -> None:
        super().__init__()
        self.residual = residual
        self.transformer = transformer
        self.checkpointing = checkpointing

    def forward(self, x_BCHW: Tensor, steering_BE: Tensor, text: Text) -> Tensor:
        if self.checkpointing and torch.is_grad_enabled():
            y_BCHW: Tensor = checkpoint(self._compute, x_BCHW, steering_BE, text, use_reentrant=False)
            return y_BCHW
        return self._compute(x_BCHW, steering_BE, text)

    def _compute(self, x_BCHW: Tensor, steering_BE: Tensor, text: Text) -> Tensor:
        y_BCHW: Tensor = self.residual(x_BCHW, steering_BE)
        return y_BCHW if self.transformer is None else self.transformer(y_BCHW, text)


class UNet(nn.Module):
    """Level 0 works at the latents' size, and each further level at half the size of the one before."""

    def __init__(
        self,
        *,
        channels: int,
        width: int,
        multipliers: Sequence[int],
        blocks: int,
        heads: int,
        attention_levels: Sequence[int],
        text_width: int,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()

        def block(inputs: int, outputs: int, attends: bool) -> Block:
            transformer = Transformer(outputs, text_width, heads) if attends else None
            return Block(Residual(inputs, outputs, 4 * width), transformer, checkpointing)

        self.timestep = LevelEmbedding(width // 2, 4 * width)
        self.text_norm = nn.LayerNorm(text_width)  # Each text encoder has a scale of its own.
        self.text_summary = nn.Linear(text_width, 4 * width)
        self.stem = convolution(channels, width)

        # Every output on the way down is kept, and joins the input of one block on the way up.
        self.down = nn.ModuleList()
        self.up = nn.ModuleList()
        levels = list(enumerate(width * multiplier for multiplier in multipliers))
        kept = [width]
        for level, outputs in levels:
            if level:
                self.down.append(convolution(kept[-1], kept[-1], stride=2))
                kept.append(kept[-1])
            for _ in range(blocks):
                self.down.append(block(kept[-1], outputs, level in attention_levels))
                kept.append(outputs)
        inputs = kept[-1]
        self.middle = nn.ModuleList([block(inputs, inputs, True), block(inputs, inputs, False)])
        for level, outputs in reversed(levels):
            for _ in range(blocks + 1):
                self.up.append(block(inputs + kept.pop(), outputs, level in attention_levels))
                inputs = outputs
            if level:
                self.up.append(convolution(inputs, inputs))
        self.norm = group_norm(inputs)
        self.out = convolution(inputs, channels)

        for name, parameter in self.named_parameters():  # Each residual branch starts at zero, and so does the output.
            if name.split(".")[-2] in ("second", "out", "mlp_down"):
                nn.init.zeros_(parameter)

    def forward(self, x_BCHW: Tensor, timesteps_B: Tensor, text_BTD: Tensor, mask_BT: Tensor) -> Tensor:
        text = Text(self.text_norm(text_BTD), mask_BT)
        # Cross-attention alone takes long to start using the text. Its mean reaches every block from the first step.
        mean_BD = (text.embeddings_BTD * mask_BT[:, :, None]).sum(1) / mask_BT.sum(1, keepdim=True)
        steering_BE = F.silu(self.timestep(timesteps_B) + self.text_summary(mean_BD))

        x_BCHW = self.stem(x_BCHW)
        kept = [x_BCHW]
        for layer in self.down:
            x_BCHW = layer(x_BCHW, steering_BE, text) if isinstance(layer, Block) else layer(x_BCHW)
            kept.append(x_BCHW)
        for layer in self.middle:
            x_BCHW = layer(x_BCHW, steering_BE, text)
        for layer in self.up:
            if isinstance(layer, Block):
                x_BCHW = layer(torch.cat([x_BCHW, kept.pop()], 1), steering_BE, text)
            else:
                x_BCHW = layer(F.interpolate(x_BCHW, scale_factor=2))
        noise_BCHW: Tensor = self.out(F.silu(self.norm(x_BCHW)))
        return noise_BCHW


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
    """Each of `widths` halves an image's sides once."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([COLOUR_CHANNELS, *widths]):
        layers += [nn.Conv2d(inputs, outputs, 4, stride=2, padding=1), Refine(outputs)]
    return nn.Sequential(*layers, convolution(widths[-1], 2 * channels))


def decoder(widths: Sequence[int], channels: int) -> nn.Module:
    layers: list[nn.Module] = [convolution(channels, widths[-1])]
    for inputs, outputs in pairwise([*reversed(widths), COLOUR_CHANNELS]):
        layers += [Refine(inputs), convolution(inputs, 4 * outputs), nn.PixelShuffle(2)]
    return nn.Sequential(*layers)
