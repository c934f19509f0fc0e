"""The time of one AdamW step under mezzo's bf16-weight presets, beside PyTorch's, torchao's and torch-optimi's.

python -m benchmarks.speed.optimizer_step [--millions M] [--threads N] [--seconds S]

All contenders are held at once, which takes about 8 GB for 100 million parameters.
"""

import argparse
import functools
import statistics
import time

import torch
from rich.console import Console
from rich.table import Table
from torch import nn

import mezzo
from mezzo import hardware

WIDTH = 1024
SETTINGS = {"lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
PRESETS = ("bf16-split", "bf16-true", "bf16-compact", "bf16-minimal")
BASELINE = "PyTorch, fused, fp32"


def make_model(layers, dtype):
    layer = functools.partial(nn.Linear, WIDTH, WIDTH, dtype=dtype)
    return nn.Sequential(*(layer() for _ in range(layers)))


def pytorch(layers, dtype):
    return torch.optim.AdamW(make_model(layers, dtype).parameters(), fused=True, **SETTINGS)


def preset(layers, name):
    model = make_model(layers, torch.float32)
    _, optimizer = mezzo.Runtime(name, device="cpu").prepare(model, torch.optim.AdamW(model.parameters(), **SETTINGS))
    return optimizer


def torchao(layers, name):
    from torchao import optim

    return getattr(optim, name)(make_model(layers, torch.bfloat16).parameters(), bf16_stochastic_round=True, **SETTINGS)


def optimi(layers):
    from optimi import AdamW

    return AdamW(make_model(layers, torch.bfloat16).parameters(), kahan_sum=True, **SETTINGS)


CONTENDERS = {
    BASELINE: functools.partial(pytorch, dtype=torch.float32),
    "PyTorch, fused, plain bf16": functools.partial(pytorch, dtype=torch.bfloat16),
    **{f"mezzo {name}": functools.partial(preset, name=name) for name in PRESETS},
}
PEERS = {
    "torchao, stochastic rounding": functools.partial(torchao, name="_AdamW"),
    "torchao, 8-bit, stochastic rounding": functools.partial(torchao, name="AdamW8bit"),
    "torchao, 4-bit, stochastic rounding": functools.partial(torchao, name="AdamW4bit"),
    "torch-optimi, Kahan": optimi,
}


def warmed_up(optimizer):
    """Give every parameter a gradient of its own, then allocate the state and compile with a first step."""
    noise = torch.randn(WIDTH * WIDTH) * 1e-3
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = noise[: parameter.numel()].view_as(parameter).to(parameter.dtype, copy=True)
    optimizer.step()
    return optimizer


def time_in_turns(optimizers, seconds):
    """The seconds of each step. The optimisers take turns, so that noise falls on all alike."""
    timings = {name: [] for name in optimizers}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(timings[BASELINE]) < 3:
        for name, optimizer in optimizers.items():
            start = time.perf_counter()
            optimizer.step()
            timings[name].append(time.perf_counter() - start)
    return timings


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--millions", type=float, default=100, help="of parameters")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=30, help="how long to time them all")
    parser.add_argument("--no-peers", action="store_true", help="leave out torchao and torch-optimi")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    layers = max(1, round(arguments.millions * 1e6 / (WIDTH * (WIDTH + 1))))
    optimizers = {name: warmed_up(make(layers)) for name, make in CONTENDERS.items()}
    failures = {}
    for name, make in {} if arguments.no_peers else PEERS.items():
        try:
            optimizers[name] = warmed_up(make(layers))
        except Exception as error:
            failures[name] = f"fails here: {error!r:.60}"
    timings = time_in_turns(optimizers, arguments.seconds)

    cpu = hardware.device_name(torch.device("cpu"))
    table = Table(
        *("AdamW", "Median (ms)", "Fastest (ms)", "Time against fp32"),
        title=f"One step on {layers * WIDTH * (WIDTH + 1) / 1e6:.0f}M parameters in {2 * layers} tensors",
        caption=f"{cpu}, threads: {arguments.threads}, rounds: {len(timings[BASELINE])}",
    )
    for name, samples in timings.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(samples, timings[BASELINE], strict=True))
        table.add_row(name, f"{1000 * statistics.median(samples):.1f}", f"{1000 * min(samples):.1f}", f"{ratio:.2f}x")
    for name, failure in failures.items():
        table.add_row(name, "-", "-", failure)
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
