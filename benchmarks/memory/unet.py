"""Peak memory of a `unet` run with a UNet of 100M parameters, at a batch of 2, with its moving average on.

Each figure is from a process of its own, and covers a whole short run as `mezzo train` makes it: building the models,
the steps, an evaluation with the average, and the checkpoint.

tensors   the most bytes that PyTorch held at once, from its profiler
resident  Linux's peak, above a baseline taken after a run with a tiny UNet, which has loaded every library
process   the same with that baseline left in

The resident figures count freed memory that malloc has kept, which MALLOC_MMAP_THRESHOLD_=65536 makes it return.
"""

import argparse
import gc
import itertools
import logging
import tempfile
from pathlib import Path

import torch
from PIL import Image

from benchmarks.common import memory
from mezzo.recipes import runs

PRECISIONS = ("fp32", "bf16-true")
SHARED = {"batch_size": 2, "autoencoder_batch_size": 2, "autoencoder_steps": 1, "sample_steps": 1, "device": "cpu"}
TEXT = {"text_width": 768, "text_length": 77}
LARGE = {"width": 128, "multipliers": (1, 2, 4), "blocks": 2, "heads": 8, "attention_levels": (0, 1, 2), **TEXT}
EIGHTFOLD = {"autoencoder_widths": (16, 32, 32)}
CASES = {
    "32": {},
    "256": {"image_size": 256, **EIGHTFOLD},
    "256-checkpointed": {"image_size": 256, "checkpointing": True, **EIGHTFOLD},
    "512-checkpointed": {"image_size": 512, "checkpointing": True, **EIGHTFOLD},
}


class Unwatched:
    def begin(self, rt, stage, parameters, step, steps):
        self.parameters = parameters

    def advance(self, progress, evaluation):
        if progress.skipped:
            raise RuntimeError("A step was skipped, which may leave the run without optimiser state.")


def train(precision, steps, settings):
    """Make a run on a few made-up images, with captions of the full length. Return the UNet's size."""
    logging.getLogger("mezzo").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(4):
            Image.effect_noise((64, 64), 64).save(Path(scratch, f"{number}.png"))
            Path(scratch, f"{number}.txt").write_text("noise " * TEXT["text_length"])
        flags = {**SHARED, **settings, "data": scratch, "precision": precision, "steps": steps}
        runs.start("unet", Path(scratch, "run"), None, flags, watcher := Unwatched())
    return watcher.parameters


def tensor_peak(precision, case):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        parameters = train(precision, 2, LARGE | CASES[case])  # The second step is the first with optimiser state.
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return parameters, max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


def resident_peaks(precision, case, steps):
    train(precision, 2, {"checkpointing": True})
    gc.collect()
    baseline = memory.start_watching()
    train(precision, steps, LARGE | CASES[case])
    return memory.peak() - baseline, memory.peak()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="by the images' size")
    parser.add_argument("--steps", type=int, default=4, help="for the resident figures")
    options = parser.parse_args()

    for case in options.cases:
        peaks = []
        for precision in PRECISIONS:
            parameters, tensors = memory.in_new_process(tensor_peak, precision, case)
            peaks.append((tensors, *memory.in_new_process(resident_peaks, precision, case, options.steps)))
        print(f"\n{case}: {parameters:,} parameters, in MiB")
        print(f"{'':10}{PRECISIONS[0]:>11}{PRECISIONS[1]:>11}{'ratio':>8}")
        for name, wide, lean in zip(("tensors", "resident", "process"), *peaks, strict=True):
            print(f"{name:10}{wide / 2**20:11.0f}{lean / 2**20:11.0f}{lean / wide:8.3f}", flush=True)


if __name__ == "__main__":
    main()
