"""Autoregressive sampling."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mezzo.recipes.gpt.model import GPT, KVCache


@torch.no_grad()
def generate(model: GPT, prompt: Sequence[int], count: int, choose: Callable[[Tensor], int]) -> list[int]:
    """The `count` tokens that follow `prompt`, each picked from its logits by `choose`."""
    device = model.tokens.weight.device
    tokens = list(prompt)
    cache, unread = KVCache(), tokens[-model.context :]
    for _ in range(count):
        if cache.length == model.context:
            # Keys depend on absolute positions, so a full cache cannot slide. Reading the newer half
            # again costs one pass per half context, where a sliding window would cost one per token.
            cache, unread = KVCache(), tokens[-max(1, model.context // 2) :]
        tokens.append(choose(model(torch.tensor([unread], device=device), cache)[0, -1]))
        unread = tokens[-1:]
    return tokens[len(prompt) :]
