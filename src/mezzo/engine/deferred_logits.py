"""What a head returns in place of its logits, so that a model's own code ends in `linear_cross_entropy`.

It notes what models do between their head and their loss: casts, reshapes, shifts, a bias, scales and a soft cap.
Whatever else would need the values, and raises.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo.engine.linear_loss import head_dtype, loss_with
from mezzo.errors import UsageError
from mezzo.kernels.linear_cross_entropy import summarise
from mezzo.kernels.operands import Args, Kwargs
from mezzo.kernels.reference.linear_cross_entropy import Options


class NoLogitsError(UsageError, AttributeError):
    """As an `AttributeError`, it lets `hasattr` answer the code that walks through a model's outputs."""

    def __init__(self, use: str) -> None:
        super().__init__(use)
        self.use = use

    def __str__(self) -> str:
        return (
            f"This call has no logits for {self.use}: it had labels, and the model was prepared with logits=False. "
            "Call the model without labels to get them, or prepare it with logits=True."
        )


class NoLogits:
    """Stands in a model's outputs where its logits would. Any use of it raises."""

    def __repr__(self) -> str:
        return "<no logits: call the model without labels, or prepare it with logits=True>"

    def __getattr__(self, name: str) -> NoReturn:
        raise NoLogitsError(f"`.{name}`")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        raise NoLogitsError(f"`{func.__name__}`")


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise NoLogitsError(f"`{name}`")

    return refuse


# Python looks for these on the class.
_OPERATORS = """
    getitem setitem len iter array float neg abs lt le gt ge add radd sub rsub mul rmul truediv rtruediv pow matmul
"""
for _name in _OPERATORS.split():
    setattr(NoLogits, f"__{_name}__", _refusing(f"__{_name}__"))


class DeferredLogits(NoLogits):
    """Stands for `scale * linear(hidden, weight, bias)`, or with a cap for `cap * tanh(that / cap)`."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype | None = None,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.hidden = hidden
        self.weight = weight
        self.bias = bias
        self.dtype = dtype or head_dtype(hidden, weight)  # As the head runs, since the loss may have other rules.
        self.scale = scale
        self.cap = cap

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.hidden.shape[:-1], self.weight.shape[0]])

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.hidden.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *_: Any, **__: Any) -> "DeferredLogits":
        """The loss is computed in fp32, and where the head is."""
        return self

    float = contiguous = clone = type_as = to

    def reshape(self, *shape: Any) -> "DeferredLogits":
        *leading, last = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        keeps_rows = last == self.weight.shape[0] or (last == -1 and math.prod(leading) == math.prod(self.shape[:-1]))
        if not keeps_rows:
            raise NoLogitsError("a reshape that splits the vocabulary")
        return self._of(self.hidden.reshape(*leading, self.hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "DeferredLogits":
        if end_dim % self.ndim == self.ndim - 1:
            raise NoLogitsError("flattening the vocabulary")
        return self._of(self.hidden.flatten(start_dim, end_dim))

    def __getitem__(self, index: Any) -> "DeferredLogits":
        parts = index if isinstance(index, tuple) else (index,)
        masks = [part for part in parts if isinstance(part, Tensor) and part.dtype is torch.bool]
        axes = len([part for part in parts if part is not None]) + sum([mask.ndim - 1 for mask in masks])
        if axes < self.ndim and True not in [part is Ellipsis for part in parts]:
            return self._of(self.hidden[parts])
        words = slice(None) if parts[-1] is Ellipsis else parts[-1]
        if not isinstance(words, slice):
            raise NoLogitsError("picking from the vocabulary")
        hidden = self.hidden[(*parts, slice(None)) if parts[-1] is Ellipsis else (*parts[:-1], slice(None))]
        if words.start is None and words.stop is None and words.step is None:
            return self._of(hidden)
        bias = None if self.bias is None else self.bias[words]
        return DeferredLogits(hidden, self.weight[words], bias, self.dtype, self.scale, self.cap)

    def __mul__(self, factor: Any) -> "DeferredLogits":
        if not isinstance(factor, (int, float)) or (self.cap is not None and factor <= 0):
            raise NoLogitsError("a factor that is no positive number")
        cap = None if self.cap is None else self.cap * factor
        return DeferredLogits(self.hidden, self.weight, self.bias, self.dtype, self.scale * factor, cap)

    __rmul__ = mul = __mul__

    def __truediv__(self, divisor: Any) -> "DeferredLogits":
        return self.mul(1 / divisor)

    div = __truediv__

    def __add__(self, bias: Any) -> "DeferredLogits":
        is_bias = isinstance(bias, Tensor) and 0 < bias.ndim <= self.ndim
        if not (is_bias and bias.shape[-1] == bias.numel() == self.weight.shape[0] and self.cap is None and self.scale):
            raise NoLogitsError("adding what is no bias")
        bias = bias.reshape(-1) / self.scale
        bias = bias if self.bias is None else self.bias + bias
        return DeferredLogits(self.hidden, self.weight, bias, self.dtype, self.scale)

    __radd__ = __add__

    def tanh(self) -> "DeferredLogits":
        if self.cap is not None:
            raise NoLogitsError("a second soft cap")
        return DeferredLogits(self.hidden, self.weight, self.bias, self.dtype, self.scale, 1.0)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if func is F.cross_entropy:
            return _cross_entropy(*args, **(kwargs or {}))
        if func is torch.tanh:
            return args[0].tanh()
        raise NoLogitsError(f"`{func.__name__}`")

    def summarise(self) -> tuple[Tensor, Tensor]:
        """Each position's entropy and likeliest word. It takes one more matmul."""
        options = Options(self.dtype, scale=self.scale, soft_cap=self.cap)
        entropies, choices = summarise(self.hidden.flatten(0, -2), self.weight, self.bias, options)
        return entropies.view(self.shape[:-1]), choices.view(self.shape[:-1])

    def _of(self, hidden: Tensor) -> "DeferredLogits":
        return DeferredLogits(hidden, self.weight, self.bias, self.dtype, self.scale, self.cap)


def _cross_entropy(
    input: DeferredLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    is_plain = weight is None and size_average is None and reduce is None
    if not (is_plain and isinstance(target, Tensor) and input.ndim == 2 and not target.is_floating_point()):
        raise NoLogitsError("a cross-entropy with class weights or soft targets")
    options = Options(input.dtype, ignore_index, label_smoothing, input.scale, input.cap)
    return loss_with(input.hidden, input.weight, input.bias, target.to(input.device), options, reduction)
