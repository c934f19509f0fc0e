"""The run behind `version-1-narrowed`, saved by a release that held the temperature in bf16.

There it was written by `python -m tests.checkpoint.narrowed_run FOLDER`. It has no matmul, so every CPU agrees on it.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import mezzo

PRESETS = ("bf16-true", "bf16-compact")


def build(precision):
    runtime = mezzo.Runtime(precision, device="cpu")
    model = nn.Linear(16, 4)
    model.temperature = nn.Parameter(torch.tensor([1.37]))
    model.last = nn.LayerNorm(16, bias=False)
    model, optimizer = runtime.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    return runtime, {"model": model, "optimizer": optimizer, "update": runtime.updater(optimizer, accumulate=2)}


def advance(calls, *, model, optimizer, update):
    for _ in range(calls):
        update(
            sum((parameter.float() * torch.randint(-9, 10, parameter.shape)).sum() for parameter in model.parameters())
        )


def save(folder, precision):
    runtime, run = build(precision)
    advance(5, **run)
    weights = runtime.full_state_dict(run["model"])
    runtime.save(folder, **run)
    advance(9, **run)
    later = runtime.full_state_dict(run["model"])
    runtime.load(folder, **run)
    runtime.save(folder, **run, weights=weights, later=later)


if __name__ == "__main__":
    for preset in PRESETS:
        save(Path(sys.argv[1], preset), preset)
