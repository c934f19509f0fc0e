"""Keeping NaN out of running statistics, which forward writes before any gradient can be checked."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from mezzo.names import plain_name
from mezzo.update import gradients


class RunningStatistics:
    """The last finite values of the models' floating buffers."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen: set[int] = set()
        self._homes: dict[str, tuple[dict[str, Tensor | None], str]] = {}
        self._last_good: dict[str, Tensor] = {}

    def watch(self, models: Sequence[nn.Module]) -> None:
        """Start on any of `models` that is new."""
        for model in models:
            if id(model) in self._seen:
                continue
            for prefix, module in model.named_modules(prefix=str(len(self._seen))):
                for name, buffer in module.named_buffers(recurse=False):
                    if _may_be_statistic(module, name, buffer):
                        key = plain_name(f"{prefix}.{name}")
                        self._homes[key] = module._buffers, name
                        self._last_good[key] = buffer.detach().clone()
            self._seen.add(id(model))

    def norm(self) -> Tensor:
        return gradients.total_norm((live.float() for live, _ in self._pairs()), self._device)

    def settle(self, finite: bool) -> None:
        """Replace any entry that is not finite by its last good value, and remember the result."""
        pairs = list(self._pairs())
        for live, good in () if finite else pairs:
            live.copy_(torch.where(live.isfinite(), live, good))
        if pairs:
            torch._foreach_copy_([good for _, good in pairs], [live for live, _ in pairs])

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self._last_good)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        # The runtime may hold other models than the one that saved, such as a teacher added since.
        for key, good in self._last_good.items():
            if key in state and state[key].shape == good.shape:
                self._last_good[key] = state[key].to(good, copy=True)

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        for key, (buffers, name) in self._homes.items():
            live, good = buffers.get(name), self._last_good[key]
            if live is not None and (live.shape, live.device) == (good.shape, good.device):
                # Through `.data`, since a graph that another updater has yet to use may hold this buffer.
                yield live.data, good


def _may_be_statistic(module: nn.Module, name: str, buffer: Tensor) -> bool:
    if name in module._non_persistent_buffers_set or nn.parameter.is_lazy(buffer) or buffer.is_inference():
        return False
    ordinary = buffer.layout is torch.strided and buffer.is_floating_point() and buffer.element_size() > 1
    return ordinary and bool(buffer.isfinite().all())  # The infinities in a mask are deliberate.
