"""Next-token prediction."""

from collections.abc import Callable

from torch import Tensor

# B batch, T context, W window of T + 1 tokens.


def next_token_loss(model: Callable[..., Tensor], windows_BW: Tensor) -> tuple[Tensor, int]:
    """The mean cross-entropy of each token given those before it, and how many tokens that is."""
    targets_BT = windows_BW[:, 1:]
    return model(windows_BW[:, :-1], targets_BT=targets_BT), targets_BT.numel()
