"""Time whole training steps, and sampling, under mezzo and its peers, interleaved in one process.

python benchmarks/speed.py                  # this CPU as it is
python benchmarks/speed.py --device cuda    # a GPU
python benchmarks/speed.py --older-cpu      # an x86 CPU held to AVX2, which has no bf16 unit

With a bf16 unit the baseline is the fastest of autocast, Accelerate and Fabric, and without one it is fp32. Each is
tried eager, compiled and, for images, channels-last.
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

import limits
import loops
import torch
import workloads
from timing import fastest, measure, report

import mezzo
from mezzo import hardware

AVX2_ONLY = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PEERS = {"autocast": loops.autocast, "Accelerate": loops.accelerate, "Fabric": loops.fabric}
AUTOCAST = {"bf16": loops.autocast, "fp16": loops.autocast_fp16}
PRESETS = ("bf16", "fp16", "bf16-split", "bf16-true")
TUNED = "mezzo bf16-split"  # Like the baselines, it is also tried compiled and channels-last.
PROMPT_TOKENS, NEW_TOKENS = 16, 64
PATIENCE = 2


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


def outlasts(step, batch, seconds):
    """Whether a step takes longer than this. With no unit, autocast's would take minutes, so it is cut short."""
    deadline = time.perf_counter() + seconds

    def check(tensor):
        if time.perf_counter() > deadline:
            raise TimeoutError
        return tensor.detach()

    try:
        with torch.autograd.graph.saved_tensors_hooks(check, check):
            step(*batch).item()
    except TimeoutError:
        return True
    return time.perf_counter() > deadline


def time_training(name, device, rate, options):
    workload, native = workloads.TRAINING[name], hardware.native_formats(device)
    batch = [tensor.to(device) for tensor in workload.batch()]
    operations = limits.count_operations(workload.model().to(device), batch)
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
        verdict = "over" if outlasts(start(workload, device, AUTOCAST[preset]), batch, allowed) else "UNDER"
        print(f"Plain autocast in {preset} takes {verdict} {PATIENCE} times as long as mezzo's {preset}.")
    gc.collect()


def time_sampling(device, options):
    prompt = torch.arange(100, 100 + PROMPT_TOKENS, device=device)[None]

    def build(preset):
        model = workloads.gpt2().to(device)
        return model if preset is None else mezzo.Runtime(preset, device=device).prepare(model)

    eager = {"fp32": build(None)} | {f"mezzo {preset}": build(preset) for preset in ("bf16", "bf16-true", "fp16-true")}
    compiled = {} if options.eager else {"fp32, compiled": build(None), "mezzo bf16-true, compiled": build("bf16-true")}
    for model in compiled.values():
        model.compile()  # In place, or `generate` would call the eager model.

    def sample(model):
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return model.eval().generate(prompt, do_sample=False, pad_token_id=0, **lengths)[0, -1]

    size, rate = 2 * eager["fp32"].num_parameters(), limits.bytes_per_second(device)
    print(f"\nsampling: ms a token. Reading 16-bit weights at {rate / 1e9:.0f} GB/s takes {1e3 * size / rate:.1f}")
    steps = {name: functools.partial(sample, model) for name, model in (eager | compiled).items()}
    seconds, _ = measure(steps, (), options.rounds, warm_up=1)
    for names in [eager] if options.eager else [eager, steps]:
        report({name: [t / NEW_TOKENS for t in seconds[name]] for name in names}, None, ["fp32"], size / rate)


def time_overhead(device):
    """The rules and the updater cost the same at any batch size, and on one token the noise is small beside that."""
    setups = {"bare": loops.bare_fp32, "ours": functools.partial(loops.with_mezzo, "fp32")}
    steps = {name: start(workloads.TRAINING["gpt"], device, setup) for name, setup in setups.items()}
    seconds, _ = measure(steps, [tensor.to(device) for tensor in workloads.plain_batch(1, 1)], rounds=100, warm_up=3)
    extra = statistics.median(ours - bare for bare, ours in zip(seconds["bare"], seconds["ours"], strict=True))
    print(f"\noverhead: in fp32 mezzo adds {1e3 * extra:.1f} ms to a step of gpt")


def main():
    everything = [*workloads.TRAINING, "sampling", "overhead"]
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
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY | cache)
    try:
        device = hardware.find_device(options.device)
    except mezzo.MezzoError as error:
        parser.error(str(error))

    logging.getLogger("mezzo").setLevel(logging.ERROR)
    torch.compiler.config.recompile_limit = 64  # Past the limit, a contender would silently run eagerly.
    rate, units = limits.operations_per_second(device), ", ".join(sorted(hardware.native_formats(device)))
    print(f"{hardware.device_name(device)}: units for {units}; {torch.get_num_threads()} threads")
    print(f"Best rate of a product: {rate / 1e9:.0f} GFLOP/s")
    for name in options.only:
        if name == "sampling":
            time_sampling(device, options)
        elif name == "overhead":
            time_overhead(device)
        else:
            time_training(name, device, rate, options)


if __name__ == "__main__":
    main()
