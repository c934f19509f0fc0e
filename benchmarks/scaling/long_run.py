"""The growth of memory and step time over a long run of the `gpt` recipe, with its evaluations and checkpoints.

Times are CPU time on one thread, so a busy machine adds little. Growth is that of a line through the tenths of the
run, with each time divided by the yardstick's. The first tenth is left out, since it compiles kernels and fills caches.
It needs Linux.
"""

import argparse
import mmap
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.common.timing import Yardstick
from mezzo.recipes import runs
from mezzo.recipes.gpt import QUICK_EVAL_BATCHES
from mezzo.recipes.gpt.settings import GPTSettings

PARTS = 10
HEADER = """\
| Up to step | Resident, MiB | Not from files | Median step, ms | With evaluation and saving | Yardstick | Loss |
|---|---|---|---|---|---|---|"""


def memory_in_mib():
    """All that is resident, and the part that no file backs. The system may drop the rest, which would hide a leak."""
    _, resident, from_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return resident * mmap.PAGESIZE / 2**20, (resident - from_files) * mmap.PAGESIZE / 2**20


class Recorder:
    """A watcher of the recipes' loop. A step's time is all that happens between two of its calls."""

    def __init__(self, steps):
        self.tenths, self._yardstick = [], Yardstick()
        self._readings = np.zeros((steps // PARTS, 4))  # Reused, so that measuring adds no growth of its own.

    def begin(self, rt, stage, parameters, step, steps):
        print(f"{rt.policy.name}: {parameters:,} parameters, {steps:,} steps\n\n{HEADER}")
        self._since = time.process_time()

    def advance(self, progress, evaluation):
        seconds, place = time.process_time() - self._since, (progress.step - 1) % len(self._readings)
        self._readings[place] = *memory_in_mib(), 1e3 * seconds, 1e3 * self._yardstick.seconds()
        if place == len(self._readings) - 1:
            self._close_tenth(progress)
        self._since = time.process_time()

    def _close_tenth(self, progress):
        resident, own, step, yardstick = np.median(self._readings, axis=0)
        *_, whole, mean_yardstick = self._readings.mean(axis=0)
        self.tenths.append((own, step / yardstick, whole / mean_yardstick))
        cells = f"{resident:.1f} | {own:.1f} | {step:.1f} | {whole:.1f} | {yardstick:.2f} | {progress.train_loss:.3f}"
        print(f"| {progress.step:,} | {cells} |", flush=True)


def growth(values):
    """From the start to the end of the least-squares line, which one disturbed tenth moves little."""
    places = np.linspace(0, 1, len(values))
    rise, start = np.polyfit(places, values, 1)
    return rise / start


def settings_for(precision, steps):
    """The defaults, but for what it takes to give every tenth the same work."""
    default, tenth = GPTSettings(), steps // PARTS
    return {
        "precision": precision,
        "device": "cpu",
        "steps": steps,
        "eval_every": tenth if tenth % default.eval_every else default.eval_every,
        "checkpoint_every": tenth if tenth % default.checkpoint_every else default.checkpoint_every,
        "eval_tokens": QUICK_EVAL_BATCHES * default.batch_size * default.context,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--steps", type=int, default=20_000)
    args = parser.parse_args()
    if args.steps <= 0 or args.steps % PARTS:
        parser.error(f"--steps must be a positive multiple of {PARTS}.")
    torch.set_num_threads(1)  # A thread that waits for another spins, which counts as CPU time.

    recorder = Recorder(args.steps)
    with tempfile.TemporaryDirectory() as scratch:
        summary = runs.start("gpt", Path(scratch, "run"), None, settings_for(args.precision, args.steps), recorder)

    # A skipped step does less work, so a run that diverged would pass for a flat one.
    print(f"\nSkipped steps: {summary['skipped_steps']}")
    names = ("Memory", "Median step", "With evaluation and saving")
    for name, values in zip(names, np.transpose(recorder.tenths[1:]), strict=True):
        print(f"{name}: {growth(values):+.1%}")


if __name__ == "__main__":
    main()
