"""A diffusion transformer whose video and text streams have their own widths, and meet in joint attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mezzo.recipes.latent.models import LevelEmbedding
from mezzo.recipes.video.autoencoder import fold, unfold
from mezzo.recipes.video.settings import VideoSettings

# B batch, N video tokens, T text tokens, S = N + T, L either count; D the video stream's width, E the text stream's,
# W either; X the text encoder's width; H heads, K head width, P = K / 2 pairs; A the three axes of a clip;
# f, h and w count patches, each of V values.

LEVEL_WAVES = 32


class Rotation(NamedTuple):
    cosines_NHK: Tensor
    sines_NHK: Tensor
    """Negative in the first half of a head, whose channels pair with those of the second."""

    def turn(self, x_BNHK: Tensor) -> Tensor:
        return torch.addcmul(x_BNHK * self.cosines_NHK, x_BNHK.roll(x_BNHK.shape[-1] // 2, -1), self.sines_NHK)


class Rotary(nn.Module):
    """Rotary positions over time, rows and columns, with learned frequencies (Heo et al., 2024)."""

    positions_NA: Tensor

    def __init__(self, grid: Sequence[int], heads: int, head_width: int) -> None:
        super().__init__()
        self.heads = heads
        pairs = head_width // 2
        centred = (torch.arange(size) - (size - 1) / 2 for size in grid)
        self.register_buffer("positions_NA", torch.cartesian_prod(*centred), persistent=False)
        # Each pair starts on one axis, between a quarter turn a token and a fraction of one across the clip.
        speeds_P = math.pi / 2 * (4 * max(grid)) ** -(torch.arange(pairs) / pairs)
        axes_HP = (torch.arange(heads)[:, None] + torch.arange(pairs)) % len(grid)
        frequencies_AHP = (axes_HP == torch.arange(len(grid))[:, None, None]) * speeds_P
        # Flat, since weight decay falls on matrices, and frequencies near zero would tell no places apart.
        self.frequencies = nn.Parameter(frequencies_AHP.flatten())

    def forward(self) -> Rotation:
        tokens, axes = self.positions_NA.shape
        angles_NHP = (self.positions_NA @ self.frequencies.view(axes, -1)).view(tokens, self.heads, -1)
        cosines_NHP, sines_NHP = angles_NHP.cos(), angles_NHP.sin()
        return Rotation(torch.cat([cosines_NHP, cosines_NHP], -1), torch.cat([-sines_NHP, sines_NHP], -1))


class ModulatedNorm(nn.Module):
    """A layer norm whose gain and bias come from the noise level and the pooled text."""

    def __init__(self, width: int, condition_width: int) -> None:
        super().__init__()
        self.modulation = _zeroed(nn.Linear(condition_width, 2 * width))

    def forward(self, x_BLW: Tensor, condition_B1D: Tensor) -> Tensor:
        scale_B1W, shift_B1W = self.modulation(condition_B1D).chunk(2, -1)
        normal_BLW = F.layer_norm(x_BLW, x_BLW.shape[-1:])
        # Not `normal * (1 + scale)`: next to 1, a 16-bit scale would lose its low bits.
        return torch.addcmul(normal_BLW + shift_B1W, normal_BLW, scale_B1W)


class AttentionInputs(nn.Module):
    """One stream's queries, keys and values. Normalising the first two bounds the scores in any precision."""

    def __init__(self, width: int, attention_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = ModulatedNorm(width, attention_width)
        self.qkv = nn.Linear(width, 3 * attention_width)
        self.query_norm, self.key_norm = (nn.LayerNorm(attention_width // heads) for _ in range(2))
        for norm in (self.query_norm, self.key_norm):
            # A part that all queries and keys share makes their score fall with distance, once they are turned.
            nn.init.ones_(norm.bias)

    def forward(self, x_BLW: Tensor, condition_B1D: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        B, L, _ = x_BLW.shape
        q_BLHK, k_BLHK, v_BLHK = self.qkv(self.norm(x_BLW, condition_B1D)).view(B, L, 3, self.heads, -1).unbind(2)
        return self.query_norm(q_BLHK), self.key_norm(k_BLHK), v_BLHK


class StreamUpdate(nn.Module):
    """Adds to one stream what its tokens attended to, and then a gated MLP (Shazeer, 2020)."""

    def __init__(self, width: int, attention_width: int) -> None:
        super().__init__()
        hidden = 16 * -(-width // 6)  # 8/3 of the width, for the weights of a plain MLP four times as wide.
        self.out = _zeroed(nn.Linear(attention_width, width))
        self.norm = ModulatedNorm(width, attention_width)
        self.mlp_gate = nn.Linear(width, hidden, bias=False)
        self.mlp_up = nn.Linear(width, hidden, bias=False)
        self.mlp_down = _zeroed(nn.Linear(hidden, width, bias=False))

    def forward(self, x_BLW: Tensor, attended_BLD: Tensor, condition_B1D: Tensor) -> Tensor:
        x_BLW = x_BLW + self.out(attended_BLD)
        normal_BLW = self.norm(x_BLW, condition_B1D)
        y_BLW: Tensor = x_BLW + self.mlp_down(F.silu(self.mlp_gate(normal_BLW)) * self.mlp_up(normal_BLW))
        return y_BLW


class Block(nn.Module):
    def __init__(self, width: int, text_width: int, heads: int, *, last: bool) -> None:
        super().__init__()
        self.video_inputs = AttentionInputs(width, width, heads)
        self.text_inputs = AttentionInputs(text_width, width, heads)
        self.video_update = StreamUpdate(width, width)
        self.text_update = None if last else StreamUpdate(text_width, width)  # Nothing reads the last text.

    def forward(
        self, video_BND: Tensor, text_BTE: Tensor, condition_B1D: Tensor, rotation: Rotation, mask_B11S: Tensor
    ) -> tuple[Tensor, Tensor]:
        q_BNHK, k_BNHK, v_BNHK = self.video_inputs(video_BND, condition_B1D)
        from_video = rotation.turn(q_BNHK), rotation.turn(k_BNHK), v_BNHK
        both = zip(from_video, self.text_inputs(text_BTE, condition_B1D), strict=True)
        q_BHSK, k_BHSK, v_BHSK = (torch.cat(pair, 1).transpose(1, 2) for pair in both)
        attended_BSD = F.scaled_dot_product_attention(q_BHSK, k_BHSK, v_BHSK, mask_B11S).transpose(1, 2).flatten(2)
        attended_BND, attended_BTD = attended_BSD.split([video_BND.shape[1], text_BTE.shape[1]], 1)
        if self.text_update is not None:
            text_BTE = self.text_update(text_BTE, attended_BTD, condition_B1D)
        return self.video_update(video_BND, attended_BND, condition_B1D), text_BTE


class PatchEmbedding(nn.Module):
    """Each patch with its neighbours and its place, which attention alone takes long to learn to find."""

    def __init__(self, grid: Sequence[int], values: int, width: int) -> None:
        super().__init__()
        self.convolution = nn.Conv3d(values, width, 3, padding=1)
        self.frames, self.rows, self.columns = (nn.Parameter(0.3 * torch.randn(size, width)) for size in grid)

    def forward(self, patches_BfhwV: Tensor) -> Tensor:
        places_fhwD = self.frames[:, None, None] + self.rows[:, None] + self.columns
        x_BfhwD: Tensor = self.convolution(patches_BfhwV.movedim(-1, 1)).movedim(1, -1) + places_fhwD
        return x_BfhwD.flatten(1, 3)


class VideoTransformer(nn.Module):
    # Where rounding costs most. At Mochi's size they are under 2% of the weights.
    _keep_in_fp32_modules = (
        "rotary",  # A frequency's error grows with position.
        *("query_norm", "key_norm"),  # Their errors go through the softmax's exponential.
        *("level", "pooled_text"),  # Every block reads them.
        *("video_in", "text_in"),  # They start both residual streams in fp32.
        "blocks.0.video_update",  # The stream is still small there, so this layer's errors weigh most.
        *("final_norm", "video_out"),  # Guidance multiplies whatever they lose.
    )

    def __init__(self, settings: VideoSettings) -> None:
        super().__init__()
        self.patch = settings.patch
        self.checkpointing = settings.checkpointing
        width = settings.width
        layers = settings.layers
        heads = settings.heads
        channels, frames, rows, columns = settings.latent_shape
        grid = (frames, rows // self.patch, columns // self.patch)
        values = channels * self.patch**2
        self.rotary = Rotary(grid, heads, width // heads)
        self.level = LevelEmbedding(LEVEL_WAVES, width)
        self.pooled_text = nn.Linear(settings.text_width, width)
        self.video_in = PatchEmbedding(grid, values, width)
        self.text_in = nn.Linear(settings.text_width, settings.text_stream_width)
        self.blocks = nn.ModuleList(
            Block(width, settings.text_stream_width, heads, last=layer == layers - 1) for layer in range(layers)
        )
        self.final_norm = ModulatedNorm(width, width)
        self.video_out = _zeroed(nn.Linear(width, values))

    def forward(self, latents: Tensor, sigmas_B: Tensor, embeddings_BTX: Tensor, mask_BT: Tensor) -> Tensor:
        """The velocity of the flow, from clean latents towards noise."""
        # Each text encoder has a scale of its own.
        embeddings_BTX = F.layer_norm(embeddings_BTX, embeddings_BTX.shape[-1:]) * mask_BT[..., None]
        pooled_BX = embeddings_BTX.sum(1) / mask_BT.sum(1, keepdim=True)
        condition_B1D = F.silu(self.level(1000 * sigmas_B) + self.pooled_text(pooled_BX))[:, None]

        # For latents of unit variance, the best linear guesses at the clean latents and at the velocity are multiples
        # of this. The blocks read the first and correct the second, so they need not carry the noise through.
        sigmas = sigmas_B.view(-1, 1, 1, 1, 1)
        scaled_BfhwV = fold(latents, 1, self.patch) / (sigmas.square() + (1 - sigmas).square())
        video_BND = self.video_in((1 - sigmas) * scaled_BfhwV)
        text_BTE = self.text_in(embeddings_BTX)

        shared = condition_B1D, self.rotary(), F.pad(mask_BT, (video_BND.shape[1], 0), value=True)[:, None, None]
        for block in self.blocks:
            if self.checkpointing and torch.is_grad_enabled():
                video_BND, text_BTE = checkpoint(block, video_BND, text_BTE, *shared, use_reentrant=False)
            else:
                video_BND, text_BTE = block(video_BND, text_BTE, *shared)
        correction_BfhwV = self.video_out(self.final_norm(video_BND, condition_B1D)).view(scaled_BfhwV.shape)
        return unfold((2 * sigmas - 1) * scaled_BfhwV + correction_BfhwV, 1, self.patch)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    """So that each block starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
