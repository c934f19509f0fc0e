"""Keeping a loss scale out of sight of a script's gradient hooks and retained gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from mezzo.kernels.operands import widen

Hook = Callable[[Tensor], Tensor | None]


class HiddenScale:
    def __init__(self) -> None:
        self._scale = 1.0
        self._retaining = WeakIdKeyDictionary()
        self._relays = WeakIdKeyDictionary()

    @contextmanager
    def applied(self, scale: float) -> Iterator[None]:
        """A backward pass whose gradients carry `scale`."""
        earlier = {tensor: tensor.grad for tensor in list(self._retaining)}
        for tensor in earlier:
            tensor.grad = None
        self._scale = scale
        try:
            yield
        finally:
            self._scale = 1.0
            for tensor, before in earlier.items():
                if (grad := tensor.grad) is None:
                    tensor.grad = before
                else:
                    with torch.no_grad():
                        tensor.grad = (widen(grad) / scale + (0 if before is None else before)).to(grad.dtype)

    def retain(self, tensor: Tensor) -> None:
        if not tensor.is_leaf:
            self._retaining[tensor] = None

    def relay(self, leaf: Tensor) -> None:
        """A leaf that a checkpoint makes during backward hands its gradient on, so that must stay scaled."""
        self._relays[leaf] = None

    def is_relay(self, leaf: Tensor) -> bool:
        return leaf in self._relays

    def in_true_units(self, hook: Hook) -> Hook:
        def unscaled(grad: Tensor) -> Tensor | None:
            if self._scale == 1 or grad is None:
                return hook(grad)
            true = widen(grad) / self._scale  # In fp32, or the division would flush what the scale has saved.
            changed = hook(true)
            return ((true if changed is None else changed) * self._scale).to(grad.dtype)

        return unscaled
