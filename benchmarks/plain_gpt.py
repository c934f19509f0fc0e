"""The benchmark's model: a GPT as anyone would write it, which knows nothing of mezzo."""

import torch
import torch.nn.functional as F
from torch import nn

# B batch, T tokens, D width, H heads, K head size, V vocabulary.
LAYERS, HEADS, WIDTH, CONTEXT, BATCH, VOCABULARY = 6, 6, 384, 256, 8, 65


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
