"""The time of a step against autocast with fused AdamW, and of `generate` against a plain bf16 model, on one thread.

python -m benchmarks.host_cost.times [--device cuda] [--rounds N] [--precisions bf16 bf16-true]
"""

import argparse
import statistics

import torch

from benchmarks.common import timing
from benchmarks.host_cost import workload


def report(title, seconds):
    """Print each contender's time against the first one's, from the ratios within each round."""
    baseline = next(iter(seconds.values()))
    print(f"\n{title:36}{'ms':>8}   time against the first (quartiles)")
    for name, times in seconds.items():
        low, middle, high = statistics.quantiles([ours / theirs for ours, theirs in zip(times, baseline, strict=True)])
        print(f"{name:36}{1e3 * statistics.median(times):8.1f}   {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=100, help="of steps; `generate` gets a fifth as many")
    parser.add_argument("--precisions", nargs="+", default=["bf16", "bf16-true"], choices=workload.TRAINING_PRESETS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    device = options.device
    batch = [workload.tokens(device)]

    steps = {"autocast, fused AdamW": workload.autocast_step(device)}
    for precision in options.precisions:
        for loop, make in workload.LOOPS.items():
            steps[f"mezzo {precision}, {loop}"] = make(precision, device)
    seconds, _ = timing.measure(steps, batch, options.rounds, workload.WARM_UP)
    report("A training step", seconds)

    samplers = {
        "plain bf16": workload.plain_generate(device),
        "mezzo bf16-true": workload.mezzo_generate("bf16-true", device),
    }
    seconds, _ = timing.measure(samplers, batch, max(2, options.rounds // 5), warm_up=1)
    report(f"generate, {workload.NEW_TOKENS} tokens", seconds)


if __name__ == "__main__":
    main()
