"""Bytes per parameter while Muon or Adafactor trains a GPT of 100M parameters: the state, and the resident peak.

The method is that of benchmarks.memory.resident, but the model is built in the dtype that its weights are stored in.
Beside Muon, AdamW takes all but the blocks' matrices.
"""

import argparse
import gc

import torch

import mezzo
from benchmarks.common import memory
from benchmarks.common.contenders import print_rows
from benchmarks.learning.optimizers import LEAN, adafactor, muon
from benchmarks.memory.resident import CONTEXT, LARGE, TINY, VOCABULARY, next_token_loss
from mezzo.recipes.gpt.model import GPT


def hub_adafactor(model):
    from transformers.optimization import Adafactor

    return [Adafactor(model.parameters())]


OPTIMIZERS = {"muon": muon, "adafactor": adafactor, "transformers-adafactor": hub_adafactor}


def train(precision, name, releases, shape, steps):
    """Return the number of parameters, and the bytes of the state."""
    torch.set_default_dtype(mezzo.Policy.parse(precision).weights)
    model = GPT(vocabulary=VOCABULARY, context=CONTEXT, **shape)
    torch.set_default_dtype(torch.float32)
    optimizers = OPTIMIZERS[name](model)
    rt = mezzo.Runtime(precision, "cpu")
    rt.prepare(model, *optimizers)
    update = rt.updater(optimizers, release_gradients=releases)
    for _ in range(steps):
        update(next_token_loss(model, torch.randint(VOCABULARY, (CONTEXT + 1,))))
    held = [value for optimizer in optimizers for state in optimizer.state.values() for value in state.values()]
    return sum(p.numel() for p in model.parameters()), sum(getattr(value, "nbytes", 0) for value in held)


def measure(precision, name, releases, steps):
    torch.manual_seed(0)
    train(precision, name, releases, TINY | {"width": LARGE["width"]}, steps=2)
    gc.collect()
    baseline = memory.start_watching()
    parameters, state = train(precision, name, releases, LARGE, steps)
    return state / parameters, (memory.peak() - baseline) / parameters


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["fp32", *LEAN])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--steps", type=int, default=2)
    options = parser.parse_args()

    for name in options.optimizers:

        def row(precision, name=name):
            state, peak = memory.in_new_process(measure, precision, name, False, options.steps)
            _, released = memory.in_new_process(measure, precision, name, True, options.steps)
            return f"{state:8.2f}{peak:8.2f}{released:26.2f}"

        print(name)
        print_rows(f"{'state':>8}{'peak':>8}{'with released gradients':>26}", options.presets, row)


if __name__ == "__main__":
    main()
