"""Train the gpt recipe at its default settings, and compare validation losses with fp32's.

mezzo's presets run through `mezzo train`. The peers get the same model, batches, schedule and clipping.

python -m benchmarks.learning.shakespeare PATH/tinyshakespeare.txt --seeds 0 1 2
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import mezzo
from benchmarks.common import contenders
from mezzo.recipes.gpt import GPTSettings, LanguageModelling
from mezzo.recipes.loop import adamw


def run_preset(precision, settings, scratch):
    run = scratch / "run"
    policy = mezzo.Policy.parse(precision)
    if policy.fp8:  # It would leave layers this narrow in bf16.
        precision = scratch / "policy.json"
        policy.replace(fp8_min_width=0).save(precision)
    flags = {"data": settings.data, "seed": settings.seed, "steps": settings.steps, "precision": precision, "out": run}
    command = [sys.executable, "-m", "mezzo", "train", "gpt", "--device=cpu"]
    done = subprocess.run([*command, *(f"--{k}={v}" for k, v in flags.items())], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    summary = json.loads((run / "summary.json").read_text())
    return summary["val_loss"], summary["seconds"]


def run_peer(name, settings, scratch):
    rt = mezzo.Runtime("fp32", device="cpu")  # The task asks it only where to put the batches.
    torch.manual_seed(settings.seed)
    task = LanguageModelling(settings, rt, scratch, assets=None)
    optimizer = adamw(task.model, settings)
    training = contenders.set_up(name, task.model, optimizer, settings.clip_norm, settings.rate_factor)
    started = time.perf_counter()
    for batch in range(settings.steps):
        training.step(lambda model, batch: task.loss(model, batch)[0], batch)
    seconds = time.perf_counter() - started
    task.model.eval()
    with torch.no_grad():
        return task.evaluate(training.forward, final=True).loss, seconds


def main():
    parser = contenders.argument_parser(__doc__, presets=(*contenders.PRESETS, "fp16", "fp8"))
    parser.add_argument("data", type=Path, help="the text to train on")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=GPTSettings.steps)
    parser.add_argument("--fp32-loss", type=float, help="fp32's mean on these seeds, if it was run separately")
    options = parser.parse_args()

    def run(name, seed):
        settings = GPTSettings(data=str(options.data), seed=seed, steps=options.steps)
        with tempfile.TemporaryDirectory() as scratch:
            return (run_peer if name in contenders.PEERS else run_preset)(name, settings, Path(scratch))

    def row(name):
        losses, seconds = zip(*(run(name, seed) for seed in options.seeds), strict=True)
        mean = statistics.fmean(losses)
        if name == "fp32":
            options.fp32_loss = mean
        excess = "" if options.fp32_loss is None else f"{mean - options.fp32_loss:+.4f}"
        each = "".join(f"{loss:9.4f}" for loss in losses)
        return f"{each}{mean:9.4f}{excess:>14}{statistics.fmean(seconds):15.0f}"

    seeds = "".join(f"{f'seed {seed}':>9}" for seed in options.seeds)
    contenders.print_rows(f"{seeds}{'mean':>9}{'against fp32':>14}{'seconds a run':>15}", options.contenders, row)


if __name__ == "__main__":
    main()
