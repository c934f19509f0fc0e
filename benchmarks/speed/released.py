"""What released gradients cost in time, with and without the second backward pass that clipping takes.

A GPT trains with AdamW. Each setting has a model of its own, and they take turns. The baseline is the updater that
keeps its gradients and clips them.
"""

import argparse
import functools

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import mezzo
from benchmarks.common import timing
from mezzo.recipes.gpt.model import GPT

SHAPE = {"vocabulary": 256, "context": 256, "layers": 6, "heads": 6, "width": 384}
BASELINE = "kept and clipped"
SETTINGS = {
    BASELINE: {"clip_norm": 1.0},
    "released": {"release_gradients": True},
    "released and clipped": {"release_gradients": True, "clip_norm": 1.0},
}


def training_step(precision, checkpointing, settings):
    torch.manual_seed(0)
    model = GPT(**SHAPE)
    for block in model.blocks if checkpointing else ():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    rt = mezzo.Runtime(precision, "cpu")
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    update = rt.updater(optimizer, **settings)

    def step(tokens):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        update(loss)
        return loss

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--precision", default="bf16-true")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokens = torch.randint(SHAPE["vocabulary"], (options.batch, SHAPE["context"] + 1))
    for checkpointing in (False, True):
        print(f"\n{options.precision}, {'with' if checkpointing else 'without'} activation checkpointing")
        steps = {name: training_step(options.precision, checkpointing, each) for name, each in SETTINGS.items()}
        timing.report(*timing.measure(steps, (tokens,), options.rounds, warm_up=2), [BASELINE])


if __name__ == "__main__":
    main()
