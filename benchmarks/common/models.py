"""The models that are measured, written as anyone would. None of them knows of mezzo."""

import dataclasses
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

# B batch, T tokens, D width, H heads, K head size, V vocabulary.
LAYERS, HEADS, WIDTH, CONTEXT, BATCH, VOCABULARY = 6, 6, 384, 256, 8, 65
GPT2 = "openai-community/gpt2"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x_BTD):
        B, T, D = x_BTD.shape
        parts_BTD = self.qkv(self.attention_norm(x_BTD)).split(D, dim=-1)
        parts_BHTK = [part.view(B, T, HEADS, -1).transpose(1, 2) for part in parts_BTD]
        attended_BHTK = F.scaled_dot_product_attention(*parts_BHTK, is_causal=True)
        x_BTD = x_BTD + self.mix(attended_BHTK.transpose(1, 2).reshape(B, T, D))
        return x_BTD + self.mlp(x_BTD)


class PlainGPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens_BT, targets_BT):
        x_BTD = self.tokens(tokens_BT) + self.positions[: tokens_BT.size(1)]
        logits_BTV = F.linear(self.blocks(x_BTD), self.tokens.weight)
        return F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten())


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Callable
    """Makes a module that returns the loss of a batch."""
    batch: Callable
    has_images: bool = False


class WithLoss(torch.nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch):
        return self.loss(self.model, *batch)


def plain_batch(rows=BATCH, tokens=CONTEXT):
    text = torch.randint(VOCABULARY, (rows, tokens + 1), generator=torch.Generator().manual_seed(0))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def gpt2():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(GPT2, dtype=torch.float32).train()


def gpt2_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def unet():
    """Stable Diffusion 1's UNet at 0.4 of its width, with 141M parameters."""
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(sample_size=32, block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)


def unet_batch():
    return torch.randn(4, 4, 32, 32), torch.randint(1000, (4,)), torch.randn(4, 77, 768), torch.randn(4, 4, 32, 32)


def unet_loss(model, latents, timesteps, text, noise):
    return F.mse_loss(model(latents, timesteps, text).sample.float(), noise)


TRAINING = {
    "gpt": Workload(PlainGPT, plain_batch),
    "gpt2": Workload(lambda: WithLoss(gpt2(), gpt2_loss), lambda: (torch.randint(50257, (1, 256)),)),
    "unet": Workload(lambda: WithLoss(unet(), unet_loss), unet_batch, has_images=True),
}
