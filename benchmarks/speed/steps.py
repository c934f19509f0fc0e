"""Time whole training steps, and sampling, under mezzo and its peers, interleaved in one process.

python -m benchmarks.speed.steps                  # this CPU as it is
python -m benchmarks.speed.steps --device cuda    # a GPU
python -m benchmarks.speed.steps --older-cpu      # an x86 CPU held to AVX2, and so without native bf16

With native bf16 the baseline is the fastest of autocast, Accelerate and Fabric, and without it fp32. Each is tried
eager, compiled and, for images, channels-last. The limit is the time of the matmuls alone, at the best measured rate.
"""

import argparse
import functools
import gc
import itertools
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mezzo
from benchmarks.common import loops, models
from benchmarks.common.timing import fastest, measure, report
from mezzo import hardware

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PEERS = {"autocast": loops.autocast, "Accelerate": loops.accelerate, "Fabric": loops.fabric}
AUTOCAST = {"bf16": loops.autocast, "fp16": loops.autocast_fp16}
PRESETS = ("bf16", "fp16", "bf16-split", "bf16-true")
TUNED = "mezzo bf16-split"  # Like the baselines, it is also tried compiled and channels-last.
PROMPT_TOKENS, NEW_TOKENS = 16, 64
PATIENCE = 2


def best_seconds(function, rounds=20):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def best_matmul_seconds(device, rows, inner, columns):
    """Of one linear layer in each precision, by whichever route mezzo takes."""
    seconds = {}
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        inputs, weight = (torch.randn(size, inner, device=device, dtype=dtype) for size in (rows, columns))
        with mezzo.Runtime(precision, device=device).autocast():
            seconds[dtype] = best_seconds(lambda inputs=inputs, weight=weight: F.linear(inputs, weight))
    return seconds


def operations_per_second(device):
    sizes = (1024, 2048) if device.type == "cpu" else (4096, 8192)
    return max(2 * size**3 / min(best_matmul_seconds(device, size, size, size).values()) for size in sizes)


def bytes_per_second(device, size=12_288):
    """One token's matmul is bound by reading the weights. These are too many for any cache."""
    seconds = best_matmul_seconds(device, 1, size, size)
    return max(size**2 * dtype.itemsize / taken for dtype, taken in seconds.items())


def count_operations(model, batch):
    """In the matmuls, convolutions and attention of forward and backward. Masked scores count too."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*batch).backward()
    return counter.get_total_flops()


def start(workload, device, setup, *settings):
    torch.manual_seed(0)
    model = workload.model().to(device)
    if "channels-last" in settings:
        model = model.to(memory_format=torch.channels_last)
    # Or the compiler would take one workload's shapes after another's for sizes that vary.
    return setup(torch.compile(model, dynamic=False) if "compiled" in settings else model)


def strongest(workload, device, batch, setups, ways):
    """The name and settings of the fastest of `setups` in any of `ways`. They meet in pairs, to fit in memory."""
    if len(setups) == len(ways) == 1:
        return [*setups, *ways[0]]
    best = {}
    for (name, setup), way in itertools.product(setups.items(), ways):
        best[", ".join([name, *way])] = start(workload, device, setup, *way)
        if len(best) == 2:
            seconds, _ = measure(best, batch, rounds=3, warm_up=2)
            print("  " + " against ".join(f"{n} {1e3 * statistics.median(t):.0f} ms" for n, t in seconds.items()))
            best = {(winner := fastest(seconds, best)): best[winner]}
            gc.collect()
    return next(iter(best)).split(", ")


def seconds_within(step, batch, seconds):
    """A step's time, or None if it is longer. In a format that is not native, autocast's would take minutes."""
    started = time.perf_counter()

    def check(tensor):
        if time.perf_counter() - started > seconds:
            raise TimeoutError
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(check, check):
            step(*batch).item()
    except TimeoutError:
        return None
    return time.perf_counter() - started


def time_training(name, device, rate, options):
    workload, native = models.TRAINING[name], hardware.native_formats(device)
    batch = [tensor.to(device) for tensor in workload.batch()]
    operations = count_operations(workload.model().to(device), batch)
    print(f"\n{name}: {operations / 1e9:.0f} GFLOP a step, or {1e3 * operations / rate:.1f} ms at the best rate")
    layouts = [[], ["channels-last"]] if workload.has_images else [[]]
    baselines = PEERS if hardware.Format.BF16 in native else {"fp32": loops.bare_fp32}
    # A short trial is too noisy to rule out either kind, so the best eager and the best compiled both go on.
    kinds = [layouts] if options.eager else [layouts, [[*layout, "compiled"] for layout in layouts]]
    ours = {f"mezzo {preset}": functools.partial(loops.with_mezzo, preset) for preset in PRESETS}
    finalists = [(name,) for name in ours]
    for setups, ways in itertools.product([baselines, {TUNED: ours[TUNED]}], kinds):
        finalists.append(tuple(strongest(workload, device, batch, setups, ways)))
    steps = {}
    for setup, *way in dict.fromkeys(finalists):  # Afresh, so that every loss is from the same number of steps.
        steps[", ".join([setup, *way])] = start(workload, device, (baselines | ours)[setup], *way)
    for preset in AUTOCAST.keys() & native:
        steps[f"plain autocast, {preset}"] = start(workload, device, AUTOCAST[preset])
    seconds, losses = measure(steps, batch, options.rounds, warm_up=2)
    report(seconds, losses, baselines, operations / rate)
    steps.clear()
    for preset in sorted(AUTOCAST.keys() - native):
        allowed = PATIENCE * statistics.median(seconds[f"mezzo {preset}"])
        taken = seconds_within(start(workload, device, AUTOCAST[preset]), batch, allowed)
        stopped = f"stopped after {1e3 * allowed:.0f} ms, {PATIENCE} times mezzo's"
        print(f"plain autocast, {preset}, one step: {f'{1e3 * taken:.0f} ms' if taken else stopped}")
    gc.collect()


def time_sampling(device, options):
    prompt = torch.arange(100, 100 + PROMPT_TOKENS, device=device)[None]

    def build(preset):
        model = models.gpt2().to(device)
        return model if preset is None else mezzo.Runtime(preset, device=device).prepare(model)

    eager = {"fp32": build(None)} | {f"mezzo {preset}": build(preset) for preset in ("bf16", "bf16-true", "fp16-true")}
    compiled = {} if options.eager else {"fp32, compiled": build(None), "mezzo bf16-true, compiled": build("bf16-true")}
    for model in compiled.values():
        model.compile()  # In place, or `generate` would call the eager model.

    def sample(model):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.eval().generate(prompt, do_sample=False, pad_token_id=0, **lengths)[0, -1]

    size, rate = 2 * eager["fp32"].num_parameters(), bytes_per_second(device)
    print(f"\nsampling: ms a token. Reading 16-bit weights at {rate / 1e9:.0f} GB/s takes {1e3 * size / rate:.1f}")
    steps = {name: functools.partial(sample, model) for name, model in (eager | compiled).items()}
    seconds, _ = measure(steps, (), options.rounds, warm_up=1)
    for names in [eager] if options.eager else [eager, steps]:
        report({name: [t / NEW_TOKENS for t in seconds[name]] for name in names}, None, ["fp32"], size / rate)


def time_overhead(device):
    """The rules and the updater cost the same at any batch size, and on one token the noise is small beside that."""
    setups = {"bare": loops.bare_fp32, "ours": functools.partial(loops.with_mezzo, "fp32")}
    steps = {name: start(models.TRAINING["gpt"], device, setup) for name, setup in setups.items()}
    seconds, _ = measure(steps, [tensor.to(device) for tensor in models.plain_batch(1, 1)], rounds=100, warm_up=3)
    extra = statistics.median(ours - bare for bare, ours in zip(seconds["bare"], seconds["ours"], strict=True))
    print(f"\noverhead: in fp32 mezzo adds {1e3 * extra:.1f} ms to a step of gpt")


def main():
    everything = [*models.TRAINING, "sampling", "overhead"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--older-cpu", action="store_true", help="hold PyTorch's kernels to AVX2")
    parser.add_argument("--eager", action="store_true", help="compile nothing, which saves most of the time")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    if options.older_cpu and not AVX2_ONLY.items() <= os.environ.items():
        # Kernels that the compiler cached for AVX-512 crash when they are loaded under AVX2.
        cache = {"TORCHINDUCTOR_CACHE_DIR": str(Path(tempfile.gettempdir(), "mezzo-benchmark-avx2"))}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | AVX2_ONLY | cache)
    try:
        device = hardware.find_device(options.device)
    except mezzo.MezzoError as error:
        parser.error(str(error))

    logging.getLogger("mezzo").setLevel(logging.ERROR)
    torch.compiler.config.recompile_limit = 64  # Past the limit, a contender would silently run eagerly.
    rate = operations_per_second(device)
    native = ", ".join(sorted(hardware.native_formats(device)))
    print(f"{hardware.device_name(device)}: native {native}; {torch.get_num_threads()} threads")
    print(f"Best rate of a matmul: {rate / 1e9:.0f} GFLOP/s")
    for name in options.only:
        if name == "sampling":
            time_sampling(device, options)
        elif name == "overhead":
            time_overhead(device)
        else:
            time_training(name, device, rate, options)


if __name__ == "__main__":
    main()
