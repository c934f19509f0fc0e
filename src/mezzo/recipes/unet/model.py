"""A UNet that finds the noise in an image's latents, given its text. The layout is that of Rombach et al., 2022."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mezzo.recipes.latent.layers import LevelEmbedding
from mezzo.recipes.latent.text import Text
from mezzo.recipes.unet.layers import Residual, Transformer, convolution, group_norm

# B batch, C channels, H height, W width, T tokens, D text width, E the steering vector's width.


class Block(nn.Module):
    def __init__(self, residual: Residual, transformer: Transformer | None, checkpointing: bool) -> None:
        super().__init__()
        self.residual, self.transformer, self.checkpointing = residual, transformer, checkpointing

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
        self.down, self.up = nn.ModuleList(), nn.ModuleList()
        levels, kept = list(enumerate(width * multiplier for multiplier in multipliers)), [width]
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
        self.norm, self.out = group_norm(inputs), convolution(inputs, channels)

        for name, parameter in self.named_parameters():  # Each residual branch starts at zero, and so does the output.
            if name.split(".")[-2] in ("second", "out", "mlp_down"):
                nn.init.zeros_(parameter)

    def forward(self, x_BCHW: Tensor, timesteps_B: Tensor, text_BTD: Tensor, mask_BT: Tensor) -> Tensor:
        text = Text(self.text_norm(text_BTD), mask_BT)
        # Cross-attention alone takes long to start using the text. Its mean reaches every block from the first step.
        mean_BD = (text.embeddings_BTD * mask_BT[:, :, None]).sum(1) / mask_BT.sum(1, keepdim=True)
        steering_BE = F.silu(self.timestep(timesteps_B) + self.text_summary(mean_BD))

        kept = [x_BCHW := self.stem(x_BCHW)]
        for layer in self.down:
            kept.append(x_BCHW := layer(x_BCHW, steering_BE, text) if isinstance(layer, Block) else layer(x_BCHW))
        for layer in self.middle:
            x_BCHW = layer(x_BCHW, steering_BE, text)
        for layer in self.up:
            if isinstance(layer, Block):
                x_BCHW = layer(torch.cat([x_BCHW, kept.pop()], 1), steering_BE, text)
            else:
                x_BCHW = layer(F.interpolate(x_BCHW, scale_factor=2))
        noise_BCHW: Tensor = self.out(F.silu(self.norm(x_BCHW)))
        return noise_BCHW
