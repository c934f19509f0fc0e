import torch
from torch import nn

from mezzo import Policy
from mezzo.tools.compare import Comparison
from mezzo.tools.compare.results import Run, Trial
from mezzo.tools.compare.running import run_here


def trial(precision="fp32", seed=0):
    return Trial(Policy.parse(precision), seed, torch.device("cpu"))


def run(train, precision="fp32", seed=0):
    return run_here(train, trial(precision, seed))


def prepared(rt, model, rate=0.05, **options):
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=rate))
    return model, rt.updater(optimizer, **options)


def regression(rt, seed, steps=8, rate=0.05):
    model, update = prepared(rt, nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 1)), rate)
    for _ in range(steps):
        x = torch.randn(16, 4)
        loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
        update(loss)
        yield loss


def finished(loss, seconds=1.0, peak=1000, **fields):
    return Run(seed=0, losses=[9.0, 5.0, 4.0, 3.0, loss], step_seconds=seconds, peak_bytes=peak, **fields)


def comparison(runs, reference=None, other_seeds=(2.1, 1.9), title="train"):
    """fp32 ends at 2.0, with a spread of 0.2."""
    reference = reference or finished(2.0)
    entries = [(name, Policy.parse(name), found) for name, found in {"fp32": reference, **runs}.items()]
    return Comparison(title, "cpu", entries, [reference, *map(finished, other_seeds)])
