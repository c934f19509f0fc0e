"""The transformer that presets are tested and timed on. It knows nothing of mezzo."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# B batch, T tokens, D width, H heads, K head size, V vocabulary.
VOCABULARY = 256
_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    batch: int
    tokens: int


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x_BTD: Tensor) -> Tensor:
        parts_BTHK = self.qkv(x_BTD).unflatten(-1, (3, -1, _HEAD_SIZE)).unbind(2)
        query_BHTK, key_BHTK, value_BHTK = (part.transpose(1, 2) for part in parts_BTHK)
        attended_BHTK = F.scaled_dot_product_attention(query_BHTK, key_BHTK, value_BHTK, is_causal=True)
        x_BTD = x_BTD + self.mix(attended_BHTK.transpose(1, 2).flatten(2))
        result_BTD: Tensor = x_BTD + self.mlp(x_BTD)
        return result_BTD


def transformer(size: Size) -> nn.Module:
    """From tokens to logits."""
    blocks = [_Block(size.width) for _ in range(size.layers)]
    head = nn.Linear(size.width, VOCABULARY)
    return nn.Sequential(nn.Embedding(VOCABULARY, size.width), *blocks, nn.LayerNorm(size.width), head)


def random_tokens(size: Size) -> Tensor:
    return torch.randint(VOCABULARY, (size.batch, size.tokens))


def loss_of(logits_BTV: Tensor, targets_BT: Tensor) -> Tensor:
    return F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten())
