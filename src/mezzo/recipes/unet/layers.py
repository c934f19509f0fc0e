"""The UNet's layers: residual convolutions steered by a vector, and attention to the image and to its text."""

import math

import torch.nn.functional as F
from torch import Tensor, nn

from mezzo.recipes.latent.text import Text

# B batch, C channels, H height, W width, P = H * W positions, S positions or tokens attended to, D their width,
# E the steering vector's width, F = 4 * C, N heads, K head width.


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
        self.first_norm, self.first = group_norm(inputs), convolution(inputs, outputs)
        self.steer = nn.Linear(steering_width, 2 * outputs)
        self.second_norm, self.second = group_norm(outputs), convolution(outputs, outputs)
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
        self.self_norm, self.self_attention = nn.LayerNorm(channels), Attention(channels, channels, heads)
        self.cross_norm, self.cross_attention = nn.LayerNorm(channels), Attention(channels, text_width, heads)
        self.mlp_norm = nn.LayerNorm(channels)
        self.mlp_up, self.mlp_down = nn.Linear(channels, 8 * channels), nn.Linear(4 * channels, channels)

    def forward(self, x_BCHW: Tensor, text: Text) -> Tensor:
        x_BPC = x_BCHW.flatten(2).transpose(1, 2)
        normed_BPC = self.self_norm(x_BPC)
        x_BPC = x_BPC + self.self_attention(normed_BPC, normed_BPC)
        x_BPC = x_BPC + self.cross_attention(self.cross_norm(x_BPC), *text)
        hidden_BPF, gate_BPF = self.mlp_up(self.mlp_norm(x_BPC)).chunk(2, 2)
        y_BPC: Tensor = x_BPC + self.mlp_down(hidden_BPF * F.silu(gate_BPF))
        return y_BPC.transpose(1, 2).reshape(x_BCHW.shape)
