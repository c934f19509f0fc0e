"""Time a GPT training step under mezzo and its peers, interleaved in one process.

python benchmarks/gpt_step.py               # this CPU as it is
python benchmarks/gpt_step.py --older-cpu   # an x86 CPU held to AVX2, which has no bf16 unit
"""

import argparse
import contextlib
import functools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from lightning_fabric import Fabric
from plain_gpt import BATCH, CONTEXT, VOCABULARY, PlainGPT

import mezzo
from mezzo import hardware

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def loop(model, optimizer, region=contextlib.nullcontext, backward=torch.Tensor.backward):
    def step(*batch):
        with region():
            loss = model(*batch)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def bare_fp32(model):
    return loop(model, fused_adamw(model))


def autocast(model):
    return loop(model, fused_adamw(model), region=lambda: torch.autocast("cpu", torch.bfloat16))


def accelerate(model):
    accelerator = Accelerator(mixed_precision="bf16", cpu=True)
    return loop(*accelerator.prepare(model, fused_adamw(model)), backward=accelerator.backward)


def fabric(model):
    launcher = Fabric(accelerator="cpu", devices=1, precision="bf16-mixed")
    return loop(*launcher.setup(model, fused_adamw(model)), backward=launcher.backward)


def with_mezzo(precision, model, strategy="auto"):
    rt = mezzo.Runtime(precision, device="cpu", strategy=strategy)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    update = rt.updater(optimizer)

    def step(tokens, targets):
        with rt.autocast():
            loss = model(tokens, targets)
        if not update(loss, weight=targets.numel()).stepped:
            sys.exit(f"{precision} skipped a step, which would flatter its time.")
        return loss

    return step


def contenders(setups, compiled):
    """Each setup's step function on its own copy of the same weights, eager and then compiled."""
    steps = {}
    for name, setup in setups.items():
        for compile_it in (False, True) if name in compiled else (False,):
            torch.manual_seed(0)
            model = PlainGPT()
            steps[f"{name}, compiled" if compile_it else name] = setup(torch.compile(model) if compile_it else model)
    return steps


def measure(steps, rounds, warm_up, shape=(BATCH, CONTEXT)):
    """Seconds per round for each step. The order is shuffled, so that none always follows the same other."""
    tokens = torch.randint(VOCABULARY, (shape[0], shape[1] + 1), generator=torch.Generator().manual_seed(0))
    batch = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()
    seconds, losses, order = {name: [] for name in steps}, {}, random.Random(0)
    for index in range(warm_up + rounds):
        for name in order.sample(list(steps), len(steps)):
            start = time.perf_counter()
            losses[name] = steps[name](*batch).item()
            if index >= warm_up:
                seconds[name].append(time.perf_counter() - start)
    return seconds, losses


def report(seconds, losses, baselines):
    """Print each step's speed against the fastest of `baselines`, from the ratios within each round."""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    baseline = min((name for name in seconds if name.split(",")[0] in baselines), key=medians.get)
    print(f"\n{'':26}{'ms':>7}{'loss':>8}   speed against {baseline} (quartiles)")
    for name, times in seconds.items():
        low, middle, high = statistics.quantiles([b / t for b, t in zip(seconds[baseline], times, strict=True)])
        print(f"{name:26}{1e3 * medians[name]:7.0f}{losses[name]:8.3f}   {middle:.3f}x ({low:.3f} to {high:.3f})")


def report_overhead(bare, ours, whole_step):
    """The rules and the updater cost the same at any batch size, and on one token the noise is small beside that."""
    seconds, _ = measure({"bare": bare, "ours": ours}, rounds=100, warm_up=3, shape=(1, 1))
    extra = statistics.median(o - b for b, o in zip(seconds["bare"], seconds["ours"], strict=True))
    print(f"\nIn fp32 mezzo adds {1e3 * extra:.1f} ms to a step, which is {extra / whole_step:.1%} of the bare loop's.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--older-cpu", action="store_true", help="hold PyTorch's kernels to AVX2")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    if options.older_cpu and not AVX2_ONLY.items() <= os.environ.items():
        # Kernels that the compiler cached for AVX-512 crash when they are loaded under AVX2.
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), "mezzo-benchmark-avx2"))}
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY | cache)

    cpu = torch.device("cpu")
    has_unit = hardware.Format.BF16 in hardware.native_formats(cpu)
    print(f"{hardware.device_name(cpu)}, bf16 unit: {has_unit}, {torch.get_num_threads()} threads")
    peers = {"autocast bf16": autocast, "Accelerate bf16": accelerate, "Fabric bf16": fabric}
    ours = {f"mezzo {name}": functools.partial(with_mezzo, name) for name in ("bf16", "fp16", "auto", "fp32")}
    bf16 = {"mezzo bf16": ours["mezzo bf16"]}

    if has_unit:
        report(*measure(contenders(peers | bf16, compiled=peers | bf16), options.rounds, warm_up=3), peers)
        ours = {name: ours[name] for name in ("mezzo fp16", "mezzo fp32")}
    else:
        # The peers take most of a minute for each step here, so they get few rounds.
        report(*measure(contenders(peers | bf16, compiled=["autocast bf16"]), rounds=2, warm_up=1), peers)
    steps = contenders({"bare fp32": bare_fp32} | ours, compiled=())
    seconds, losses = measure(steps, options.rounds, warm_up=2)
    report(seconds, losses, ["bare fp32"])
    report_overhead(steps["bare fp32"], steps["mezzo fp32"], statistics.median(seconds["bare fp32"]))


if __name__ == "__main__":
    main()
