"""The run behind the committed checkpoint of each format version.

`python -m tests.checkpoint.sample_run FOLDER [PRESET]` saves it. Do that for a new version; keep the older folders.
"""

import random
import sys

import numpy as np
import torch
from torch import nn

import mezzo

NOTES = {
    "best": float("inf"),
    (1, 2): b"\x00\xff",
    "seed": 2**70,
    "dtype": torch.bfloat16,
    "rate": np.float32(0.5),
}
SAVED_AFTER = 5  # Two steps, and the first micro-batch of a third.


def build(precision="fp16", seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    runtime = mezzo.Runtime(precision, device="cpu")
    model = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Dropout(0.25), nn.Linear(4, 6))
    model[3].weight = model[0].weight
    model, optimizer = runtime.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], gamma=0.5)
    update = runtime.updater(optimizer, accumulate=2, clip_norm=1.0, scheduler=scheduler)
    return runtime, {"model": model, "optimizer": optimizer, "update": update, "draws": torch.Generator()}


def advance(runtime, calls, *, model, optimizer, update, draws):
    for _ in range(calls):
        tokens = torch.randint(6, (random.randint(3, 6) + np.random.randint(3),), generator=draws)
        with runtime.autocast():
            # Small enough that fp16's first loss scale does not overflow.
            loss = nn.functional.cross_entropy(model(tokens), tokens) / 64
        update(loss, weight=len(tokens))


def save(folder, precision="fp16"):
    runtime, run = build(precision)
    advance(runtime, SAVED_AFTER, **run)
    runtime.save(folder, **run, epoch=3, notes=NOTES, weights=runtime.full_state_dict(run["model"]))
    return runtime, run


if __name__ == "__main__":
    save(*sys.argv[1:])
