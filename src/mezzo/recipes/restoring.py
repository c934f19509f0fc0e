"""Putting a run's weights into a model, for sampling."""

from pathlib import Path
from typing import TypeVar

from torch import nn

from mezzo import Runtime
from mezzo.recipes.folder import RunFolder

Model = TypeVar("Model", bound=nn.Module)


def restore(rt: Runtime, model: Model, run: Path, *, averaged: bool = False, offload: bool = False) -> Model:
    """Prepare `model` with the weights saved in `run`, or with their moving average."""
    model = rt.prepare(model.eval(), offload=offload)
    checkpoint = RunFolder(run).checkpoint
    if averaged:
        ema = rt.ema(model, 0, device="cpu")
        rt.load(checkpoint, model=model, ema=ema)
        model.load_state_dict(ema.state_dict()["weights"], strict=False)  # Buffers have no average.
    else:
        rt.load(checkpoint, model=model)
    return model
