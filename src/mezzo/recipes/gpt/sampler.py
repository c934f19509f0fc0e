"""Autoregressive sampling with temperature and top-k."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mezzo import MezzoError
from mezzo.recipes.gpt.model import GPT, KVCache

# V vocabulary, K candidates.

# Any colder, and dividing by the temperature could overflow where the draw is all but certain.
GREEDY_BELOW = 1e-6


def draw(logits_V: Tensor, *, temperature: float, top_k: int, generator: torch.Generator) -> int:
    """Draw one of the `top_k` likeliest tokens, or of all if that is 0."""
    logits_V = logits_V.cpu()  # So that a seed means the same on every device.
    if not logits_V.isfinite().all():
        raise MezzoError("The model's logits are not finite. Try --precision fp32; if that fails, it diverged.")
    if temperature < GREEDY_BELOW:
        return int(logits_V.argmax())
    logits_K, tokens_K = logits_V.topk(min(top_k or len(logits_V), len(logits_V)))
    # The draw runs over the vocabulary's order, so two near-equal logits that swap rank change nothing.
    chances_V = torch.zeros_like(logits_V).scatter(0, tokens_K, (logits_K / temperature).softmax(0))
    return int(torch.multinomial(chances_V, 1, generator=generator))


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
