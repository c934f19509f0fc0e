"""The transformer that presets are tested and timed on. It knows nothing of mezzo."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# B batch, T tokens, D width, H heads, K head size, V vocabulary.
# No layer is as wide, since one that is counts as a head where frozen weights are packed.
VOCABULARY = 320
_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Size:
    width: int
    layers: int
    batch: int
    tokens: int
    mlp_ratio: int = 4


class _Block(nn.Module):
    def __init__(self, width: int, mlp_width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(3))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, mlp_width), nn.GELU(), nn.Linear(mlp_width, width)
        )

    def forward(self, x_BTD: Tensor) -> Tensor:
        normed_BTD = self.norm(x_BTD)
        parts_BTHK = [layer(normed_BTD).unflatten(-1, (-1, _HEAD_SIZE)) for layer in self.qkv]
        query_BHTK, key_BHTK, value_BHTK = (part.transpose(1, 2) for part in parts_BTHK)
        attended_BHTK = F.scaled_dot_product_attention(query_BHTK, key_BHTK, value_BHTK, is_causal=True)
        x_BTD = x_BTD + self.mix(attended_BHTK.transpose(1, 2).flatten(2))
        result_BTD: Tensor = x_BTD + self.mlp(x_BTD)
        return result_BTD


def transformer(size: Size) -> nn.Module:
    """From tokens to logits."""
    blocks = [_Block(size.width, size.mlp_ratio * size.width) for _ in range(size.layers)]
    head = nn.Linear(size.width, VOCABULARY)
    return nn.Sequential(nn.Embedding(VOCABULARY, size.width), *blocks, nn.LayerNorm(size.width), head)


def freeze_matrices(model: nn.Module) -> nn.Module:
    """Norms and biases still train, as an adapter would, so backward passes through every layer."""
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.ndim < 2)
    return model


def random_tokens(size: Size) -> Tensor:
    return torch.randint(VOCABULARY, (size.batch, size.tokens))


def loss_of(logits_BTV: Tensor, targets_BT: Tensor) -> Tensor:
    return F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten())
