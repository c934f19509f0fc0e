"""Categorical draws that give every token its chance, however rare, from logits of any precision."""

import math
import numbers

import torch
from torch import Tensor

from mezzo.errors import MezzoError, UsageError

# V vocabulary. Any axes before it are independent draws.


@torch.no_grad()
def categorical(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draw an index along the last axis from `softmax(logits / temperature)`. A logit of -inf is never drawn.

    Args:
        logits: Scores in any floating dtype. Each position along the other axes is an independent draw.
        temperature: Divides the logits. 0 takes the likeliest token.
        top_k: Keep the k likeliest tokens, or all if 0. Tokens that tie with the last one kept stay too.
        top_p: Of those, keep the fewest whose probabilities add up to p, and their ties.
        generator: The noise is drawn on its device, so a CPU generator's seed means the same on every device.

    Returns:
        The int64 indices, on the device of `logits` and with its shape less the last axis.

    Example:
        >>> logits = torch.tensor([[0.0, 9.0, 1.0], [9.0, 0.0, 1.0]], dtype=torch.bfloat16)
        >>> mezzo.sampling.categorical(logits, temperature=0.8, top_p=0.9)
        tensor([1, 0])
    """
    _check(logits, temperature, top_k, top_p)
    # In 16 bits, and even in 32, noise has too few values near its tail for a rare token to win as often as it should.
    scores_V = (logits.cpu() if logits.is_mps else logits).double()
    best = scores_V.amax(-1, keepdim=True)
    if not best.isfinite().all():
        raise MezzoError(
            "The logits are not finite: a row has NaN, +inf or nothing but -inf. "
            "Try the precision fp32; if that fails too, the model diverged or every token is masked."
        )
    if temperature == 0 or top_k == 1:
        return logits.argmax(-1)
    weights_V = _truncate(((scores_V - best) / temperature).exp(), top_k, top_p)
    device = (generator or weights_V).device
    # A race of exponential clocks, one for each token, so that logits which differ slightly rarely change the winner.
    clocks_V = torch.empty(weights_V.shape, dtype=torch.float64, device=device).exponential_(generator=generator)
    clocks_V = clocks_V.to(weights_V.device).clamp_(min=torch.finfo(torch.float64).tiny)
    return (weights_V / clocks_V).argmax(-1).to(logits.device)


def _truncate(weights_V: Tensor, top_k: int, top_p: float) -> Tensor:
    """Cut by value, not by rank: 16-bit logits often tie, and a cut by rank would always drop the same tokens."""
    if 0 < top_k < weights_V.shape[-1]:
        weights_V = weights_V * (weights_V >= weights_V.topk(top_k).values[..., -1:])
    if top_p < 1:
        ranked_V = weights_V.sort(descending=True).values
        sums_V = ranked_V.cumsum(-1)
        last = (sums_V < top_p * sums_V[..., -1:]).sum(-1, keepdim=True)
        weights_V = weights_V * (weights_V >= ranked_V.gather(-1, last))
    return weights_V


def _check(logits: object, temperature: object, top_k: object, top_p: object) -> None:
    if not (isinstance(logits, Tensor) and logits.is_floating_point() and logits.ndim and logits.shape[-1]):
        raise UsageError("logits must be a floating-point tensor whose last axis holds one or more tokens.")
    if not (isinstance(temperature, (float, numbers.Real)) and 0 <= float(temperature) < math.inf):
        raise UsageError(f"temperature must be a finite number, 0 or more, not {temperature!r}.")
    if not (isinstance(top_k, (int, numbers.Integral)) and int(top_k) >= 0):
        raise UsageError(f"top_k must be a whole number, or 0 for no limit, not {top_k!r}.")
    if not (isinstance(top_p, (float, numbers.Real)) and 0 < float(top_p) <= 1):
        raise UsageError(f"top_p must be above 0 and at most 1, not {top_p!r}.")
