"""Next-token prediction."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

# B batch, T context, W window of T + 1 tokens, V vocabulary.


def next_token_loss(model: Callable[..., Tensor], windows_BW: Tensor) -> tuple[Tensor, int]:
    """The mean cross-entropy of each token given those before it, and how many tokens that is."""
    logits_BTV = model(windows_BW[:, :-1])
    targets_BT = windows_BW[:, 1:]
    return F.cross_entropy(logits_BTV.flatten(0, 1), targets_BT.flatten()), targets_BT.numel()
