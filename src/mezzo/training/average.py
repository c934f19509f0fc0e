"""An exponential moving average of a model's weights."""

import numbers
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import tagging
from mezzo.engine.names import parameter_names
from mezzo.engine.optim import weights
from mezzo.engine.optim.loaded import is_count, is_floating_like, require
from mezzo.engine.shards import local, shard_of, spread_like, whole_shape
from mezzo.errors import UsageError
from mezzo.kernels import steps
from mezzo.kernels.operands import in_memory_order

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Average:
    """A moving average of a model's trainable weights. Make one with `Runtime.ema`.

    It is held in fp32 under every preset: at a decay of 0.9999 a bf16 average would never move.

    Example:
        >>> rt = mezzo.Runtime("bf16-true", "cpu")
        >>> ema = rt.ema(rt.prepare(torch.nn.Linear(4, 1)), decay=0.999)
        >>> rt.save("runs/last", ema=ema)
    """

    def __init__(self, model: nn.Module, decay: float, device: torch.device | None, warmup: bool = False) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"rt.ema takes a torch.nn.Module, not a {type(model).__name__}.")
        if not (isinstance(decay, (float, numbers.Real)) and 0 <= decay <= 1):
            raise UsageError(f"decay is the share of the average that each step keeps, from 0 to 1, not {decay!r}.")
        self._model = model
        self._decay = float(decay)
        self._device = device
        self._warmup = warmup
        self._averages: dict[Tensor, Tensor] = {}
        self._applied = False
        self._updates = 0
        self._include_trainable()

    def _include_trainable(self) -> None:
        for shown in self._model.parameters():
            parameter = local(shown)
            if shown.requires_grad and parameter not in self._averages and not nn.parameter.is_lazy(parameter):
                self._averages[parameter] = self._own(parameter, weights.read(parameter))

    def _own(self, parameter: Tensor, value: Tensor) -> Tensor:
        return value.to(self._device or parameter.device, copy=True)

    def update(self) -> None:
        """Move towards the present weights. An updater that was given this average calls it after each step.

        Example:
            >>> rt = mezzo.Runtime("bf16-true", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> ema = rt.ema(model, decay=0.999)
            >>> optimizer = torch.optim.AdamW(model.parameters())
            >>> model(torch.ones(4)).sum().backward()
            >>> optimizer.step()
            >>> ema.update()
        """
        self.check_not_applied()
        self._include_trainable()
        self._updates += 1
        # At a constant 0.9999, the initial weights are still 37% of the average after 10,000 steps.
        decay = min(self._decay, self._updates / (self._updates + 9)) if self._warmup else self._decay
        dither = self._updates * _GOLDEN_RATIO % 1 - 0.5
        together: dict[Tensor, Sequence[Tensor]] = {}
        for parameter, average in self._averages.items():
            parts = _as_stored(parameter, average)
            if parts is None:
                _move_alone(weights.read(parameter).to(average.device), average, 1 - decay, dither)
            else:
                together[parts[-1]] = parts[:-1]
        with tagging.suspended():
            steps.average(together.values(), together, 1 - decay, dither)

    def check_not_applied(self) -> None:
        if self._applied:
            raise UsageError("The model holds its averaged weights. Leave `with ema.applied():` first.")

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the model for this block, then restore the weights exactly.

        Returns:
            A context manager. Inside it, the weights are the average rounded to the preset's format.

        Example:
            >>> rt = mezzo.Runtime("bf16-true", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> ema = rt.ema(model, decay=0.999)
            >>> with ema.applied():
            ...     averaged = rt.full_state_dict(model)
        """
        self.check_not_applied()
        originals: dict[Tensor, Tensor] = {}
        self._applied = True
        try:
            for parameter, average in self._averages.items():
                originals[parameter] = weights.best(parameter).to(average.device, copy=True)
                weights.write(parameter, average)
            yield
        finally:
            self._applied = False
            for parameter, original in originals.items():
                weights.write(parameter, original)

    def state_dict(self) -> dict[str, Any]:
        """The average's state. `rt.save` calls this.

        Returns:
            The averaged `weights` by name, which are not copies, and the number of `updates`.

        Example:
            >>> rt = mezzo.Runtime("bf16-true", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> ema = rt.ema(model, decay=0.999)
            >>> ema.state_dict()["weights"]["bias"].dtype
            torch.float32
        """
        names = parameter_names([self._model])
        averages = {names[p]: spread_like(p, average) for p, average in self._averages.items() if p in names}
        return {"weights": averages, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned. `rt.load` calls this.

        Args:
            state: From an average of the same model, under any precision.

        Example:
            >>> rt = mezzo.Runtime("bf16-true", "cpu")
            >>> model = rt.prepare(torch.nn.Linear(4, 1))
            >>> ema = rt.ema(model, decay=0.999)
            >>> rt.ema(model, decay=0.999).load_state_dict(ema.state_dict())
        """
        parameters = {name: parameter for parameter, name in parameter_names([self._model]).items()}
        for name, saved in state["weights"].items():
            if name not in parameters or whole_shape(parameters[name]) != saved.shape:
                raise UsageError(
                    f"The saved average has {name!r} of shape {list(saved.shape)}, which this model lacks. "
                    "Build the model as it was when saved."
                )
            fits = is_floating_like(saved, parameters[name]) and saved.layout is parameters[name].layout
            require(fits, f"the average of {name!r}", saved, "a floating tensor like the weight")
        require(is_count(state["updates"]), "the average's number of updates", state["updates"], "a count")
        self._updates = int(state["updates"])
        self._averages = {}
        for name, saved in state["weights"].items():
            shard = shard_of(parameters[name])
            self._averages[parameters[name]] = self._own(parameters[name], shard.cut(saved) if shard else saved)
        self._include_trainable()


@tagging.as_stored
def _as_stored(parameter: Tensor, average: Tensor) -> list[Tensor] | None:
    """The weight's one or two tensors and then the average, as the kernel can walk them side by side with no copy."""
    is_alike = (parameter.device, parameter.layout, average.dtype) == (average.device, torch.strided, torch.float32)
    if not (is_alike and parameter.dtype in (torch.float32, torch.bfloat16) and parameter.stride() == average.stride()):
        return None
    remainder = weights.remainder_of(parameter)
    parts = [parameter, average] if remainder is None else [parameter, remainder, average]
    if not average.is_contiguous():
        parts = [in_memory_order(part.detach()) for part in parts]
    return parts if parts[-1].is_contiguous() else None


@torch.no_grad()
def _move_alone(weight: Tensor, average: Tensor, share: float, dither: float) -> None:
    if average.dtype is not torch.float32:
        average.add_(((weight - average) * share).masked_fill_(average.isinf(), 0))
        return
    dense = average.contiguous()
    steps.average([[weight.float().contiguous()]], [dense], share, dither)
    if dense is not average:
        average.copy_(dense)
