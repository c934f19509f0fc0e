"""Validation loss of a small GPT on characters, with Muon (and AdamW on all but the blocks' matrices) or Adafactor.

python -m benchmarks.learning.optimizers PATH/tinyshakespeare.txt --seeds 0 1 2
"""

import argparse
import statistics
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

import mezzo
from benchmarks.common.contenders import print_rows
from mezzo.engine.optim import general_route
from mezzo.policy import PRESETS
from mezzo.recipes.gpt.model import GPT

LEAN = [name for name, policy in PRESETS.items() if policy.weights is torch.bfloat16]
SHAPE = {"layers": 2, "heads": 4, "width": 96}
BATCH, CONTEXT = 16, 64


def muon(model):
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if p not in set(matrices)]
    return [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=3e-3)]


def adafactor(model):
    return [torch.optim.Adafactor(model.parameters(), lr=0.1, eps=(None, 0.02))]


OPTIMIZERS = {"muon": muon, "adafactor": adafactor}


def loss_on(model, windows_BT):
    return F.cross_entropy(model(windows_BT[:, :-1]).flatten(0, 1), windows_BT[:, 1:].flatten())


def train(precision, make, tokens, seed, steps):
    split = len(tokens) * 9 // 10
    training = tokens[:split].unfold(0, CONTEXT + 1, 1)
    held_out = tokens[split:].unfold(0, CONTEXT + 1, 4 * CONTEXT)
    torch.manual_seed(seed)
    model = GPT(vocabulary=int(tokens.max()) + 1, context=CONTEXT, **SHAPE)
    optimizers = make(model)
    schedulers = [torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps) for optimizer in optimizers]
    rt = mezzo.Runtime(precision, "cpu")
    rt.prepare(model, *optimizers)
    update = rt.updater(optimizers, scheduler=schedulers, clip_norm=1.0)
    for starts in torch.randint(len(training), (steps, BATCH)):
        update(loss_on(model, training[starts]))
    with torch.no_grad():
        return loss_on(model.eval(), held_out).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the text to train on")
    parser.add_argument("--presets", nargs="+", default=["fp32", *LEAN])
    parser.add_argument("--optimizers", nargs="+", choices=OPTIMIZERS, default=list(OPTIMIZERS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--four-bits", action="store_true", help="under bf16-minimal, do not widen the moments to 8")
    options = parser.parse_args()
    tokens = torch.tensor(list(options.data.read_bytes())).unique(return_inverse=True)[1]
    seeds = "".join(f"{f'seed {seed}':>9}" for seed in options.seeds)

    for name in options.optimizers:

        def row(precision, make=OPTIMIZERS[name]):
            losses = [train(precision, make, tokens, seed, options.steps) for seed in options.seeds]
            return "".join(f"{loss:9.4f}" for loss in [*losses, statistics.fmean(losses)])

        print(name)
        as_preset = mock.patch.object(general_route, "policy_for", lambda _, policy: policy)
        with as_preset if options.four_bits else nullcontext():
            print_rows(f"{seeds}{'mean':>9}", options.presets, row)


if __name__ == "__main__":
    main()
