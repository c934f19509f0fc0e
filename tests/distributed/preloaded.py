"""What the ranks' fork server loads, once. Each rank would otherwise spend seconds on it."""

import gc
import importlib

import torch

from mezzo import Runtime
from mezzo.recipes import RECIPES, find_recipe

MODULES = (
    "pytest",
    "matplotlib.figure",
    "mezzo.cli",
    "mezzo.distributed.fsdp",
    "torch._dynamo",
    "torch.distributed.run",
    "transformers.models.t5.modeling_t5",
)

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
for module in MODULES:
    importlib.import_module(module)
for recipe in RECIPES:
    find_recipe(recipe)

rt, layer = Runtime("bf16-split", "cpu", "single"), torch.nn.Linear(2, 1)
layer, optimizer = rt.prepare(layer, torch.optim.AdamW(layer.parameters()))
rt.updater(optimizer)(layer(torch.ones(2)).sum())  # The first lean step loads numba.
gc.freeze()  # Or every collection in a rank would walk all of this, and copy its pages.
