"""Lending a model to a device for one stage."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import nn

from mezzo.errors import UsageError
from mezzo.optim.weights import remainder_of

Model = TypeVar("Model", bound=nn.Module)


@contextmanager
def visiting(model: Model, device: torch.device) -> Iterator[Model]:
    if not isinstance(model, nn.Module):
        raise UsageError(f"rt.on_device takes a torch.nn.Module, not a {type(model).__name__}.")
    homes = {tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())}
    if len(homes) > 1:
        raise UsageError(
            f"This {type(model).__name__} is spread over {', '.join(sorted(map(str, homes)))}, so it has no one place "
            "to return to. Call rt.prepare(model, offload=True) first."
        )
    if homes <= {device}:
        yield model
        return
    try:
        _move(model, device)  # Inside the `try`, since a full device fails half way.
        yield model
    finally:
        _move(model, *homes)


def _move(model: nn.Module, device: torch.device) -> None:
    # Weights that were moved under inference mode could never be trained again.
    with torch.inference_mode(False):
        model.to(device)
        for parameter in model.parameters():
            remainder_of(parameter)  # It follows its weight when asked for.
