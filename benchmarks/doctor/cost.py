"""What the doctor costs on the benchmark GPT: time and peak memory against a plain run, and their growth.

python -m benchmarks.doctor.cost    # autocast takes long on a CPU without native bf16
python -m benchmarks.doctor.cost --only "mezzo bf16" --steps 100

Each run has a process of its own, and plain and examined runs alternate. Times include the first steps, on which the
doctor does the most.
"""

import argparse
import contextlib
import functools
import statistics
import time

import torch

import mezzo
from benchmarks.common import memory
from benchmarks.common.loops import autocast, bare_fp32, with_mezzo
from benchmarks.common.models import BATCH, CONTEXT, VOCABULARY, PlainGPT

SETUPS = {
    "fp32": bare_fp32,
    "autocast bf16": autocast,
    **{f"mezzo {name}": functools.partial(with_mezzo, name) for name in ("bf16", "fp16", "bf16-true")},
}


def run(setup, steps, examined):
    """Each step's seconds, the process's peak memory after each, and the last loss."""
    torch.manual_seed(0)
    seconds, peaks = [], []
    with mezzo.diagnose(quiet=True) if examined else contextlib.nullcontext() as report:
        step = SETUPS[setup](PlainGPT())
        for _ in range(steps):
            tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1))
            start = time.perf_counter()
            loss = step(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()).item()
            seconds.append(time.perf_counter() - start)
            peaks.append(memory.peak())
    if examined and (report.faults or "Could not examine" in str(report)):
        print(report)
    return seconds, peaks, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    quarter = max(1, options.steps // 4)
    print(f"{'':15}{'plain ms':>9}{'time':>7}{'memory':>8}{'same loss':>11}   examined, second quarter then last")
    for setup in options.only:
        runs = [memory.in_new_process(run, setup, options.steps, n % 2) for n in range(2 * options.rounds)]
        pairs = list(zip(runs[::2], runs[1::2], strict=True))
        slower = statistics.median(sum(ours[0]) / sum(plain[0]) for plain, ours in pairs)
        larger = statistics.median(ours[1][-1] / plain[1][-1] for plain, ours in pairs)
        (plain_seconds, _, plain_loss), (seconds, peaks, loss) = pairs[-1]
        early, late = statistics.median(seconds[quarter : 2 * quarter]), statistics.median(seconds[-quarter:])
        print(
            f"{setup:15}{1e3 * statistics.median(plain_seconds):9.0f}{slower:6.2f}x{larger:7.2f}x"
            f"{loss == plain_loss!s:>11}   {1e3 * early:.0f} then {1e3 * late:.0f} ms, "
            f"{peaks[2 * quarter - 1] / 2**20:.0f} then {peaks[-1] / 2**20:.0f} MiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
