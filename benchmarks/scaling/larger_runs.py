"""How the `gpt` recipe's costs grow beside its work, at ten times the default data and model.

Each size runs in a process of its own, after a tiny run that pays for imports and compilation, which would otherwise
hide growth. Times are CPU time on one thread, and a ratio of times is corrected by the yardstick's.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.common.memory import in_new_process
from benchmarks.common.timing import Yardstick
from mezzo import Runtime
from mezzo.recipes.folder import RunFolder
from mezzo.recipes.gpt import RECIPE
from mezzo.recipes.gpt.data import HELD_OUT_SHARE
from mezzo.recipes.gpt.text import embedded_text
from mezzo.recipes.loop import Trainer
from mezzo.tools.compare.peak import Peak

LARGE = {"layers": 10, "width": 256, "heads": 8}  # Deeper and wider, so that a fault in either shows.
TINY = {"layers": 1, "eval_tokens": 1000}
SIZES = {"Default": (1, {}), "10x data": (10, {}), "10x model": (1, LARGE), "Both": (10, LARGE)}
EVALUATED_SHARE = 1 / 3  # Of the held-out part. All of it would take minutes at the largest size.
MEMORY = "Peak memory"
# How each cost's work grows, from the growth of the data and of the parameters.
WORK = {
    "To the first step": max,
    "A step": lambda data, model: model,
    "An evaluation, with its preview": lambda data, model: model,
    "The final evaluation": lambda data, model: data * model,
    "Saving": lambda data, model: model,
    "Loading": lambda data, model: model,
    "Sampling 500 tokens": lambda data, model: model,
    MEMORY: lambda data, model: model,  # The tokens stay on disk.
}


def timed(function, repeats=1):
    """The median in milliseconds, and the same in yardsticks."""
    yardstick, seconds, yardsticks = Yardstick(), [], []
    for _ in range(repeats):
        yardsticks += [yardstick.seconds() for _ in range(5)]
        started = time.process_time()
        function()
        seconds.append(time.process_time() - started)
        yardsticks += [yardstick.seconds() for _ in range(5)]
    return 1e3 * statistics.median(seconds), statistics.median(seconds) / statistics.median(yardsticks)


def run(values, folder):
    """The number of parameters, and each cost in time."""

    def start():
        nonlocal trainer
        task = RECIPE.task(settings, rt, folder, None)
        trainer = Trainer("gpt", task, settings, rt, RunFolder(folder))
        task.begin()
        trainer.train_step()

    def sample():
        RECIPE.sample(settings, RECIPE.sample_settings(), rt, folder, trainer.task.assets)

    folder.mkdir()
    settings, trainer = RECIPE.train_settings.parse(values), None
    rt = Runtime(settings.precision, "cpu")
    costs = {"To the first step": timed(start)}
    costs |= {
        "A step": timed(trainer.train_step, repeats=9),
        "An evaluation, with its preview": timed(lambda: trainer.evaluate(final=False)),
        "The final evaluation": timed(lambda: trainer.evaluate(final=True)),
        "Saving": timed(trainer.save, repeats=5),
        "Loading": timed(trainer.load, repeats=5),
        "Sampling 500 tokens": timed(sample),
    }
    return sum(parameter.numel() for parameter in trainer.model.parameters()), costs


def measure(precision, copies, shape):
    torch.set_num_threads(1)  # A thread that waits for another spins, which counts as CPU time.
    with tempfile.TemporaryDirectory() as scratch:
        corpus = Path(scratch, "corpus.txt")
        corpus.write_text(embedded_text() * copies, encoding="utf-8")
        run({"precision": precision, **TINY}, Path(scratch, "tiny"))
        evaluated = int(len(embedded_text()) * copies * HELD_OUT_SHARE * EVALUATED_SHARE)
        values = {"precision": precision, "data": str(corpus), "eval_tokens": evaluated, **shape}
        peak = Peak(torch.device("cpu"))
        parameters, costs = run(values, Path(scratch, "run"))
        return parameters, costs | {MEMORY: (peak.read() / 2**20, peak.read())}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16")
    args = parser.parse_args()

    (base_parameters, base), *larger = (in_new_process(measure, args.precision, *size) for size in SIZES.values())
    print(f"{args.precision}. A cell is the cost, its growth, and in brackets the growth of the work.\n")
    print(f"| | {' | '.join(SIZES)} |\n{'|---' * (len(SIZES) + 1)}|")
    print(f"| Parameters | {base_parameters:,} | {' | '.join(f'{parameters:,}' for parameters, _ in larger)} |")
    for name, work_of in WORK.items():
        cells = [f"{name}, {'MiB' if name == MEMORY else 'ms'}", f"{base[name][0]:,.0f}"]
        for size, (parameters, costs) in zip(list(SIZES)[1:], larger, strict=True):
            shown, comparable = costs[name]
            grown, work = comparable / base[name][1], work_of(SIZES[size][0], parameters / base_parameters)
            cells.append(f"{shown:,.0f}: {grown:.1f}x ({work:.1f}x)")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
