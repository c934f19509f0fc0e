"""Predicted against measured peak memory for each preset, on two GPTs.

The allocator's peak is the most bytes that PyTorch held at once, from its profiler. The resident peak is Linux's,
above a baseline taken after training a tiny model, and also counts freed memory that malloc has kept.
"""

import argparse
import functools
import gc
import itertools

import torch

import mezzo
from benchmarks.common import memory
from mezzo.policy import PRESETS
from mezzo.recipes.gpt.model import GPT
from mezzo.recipes.gpt.objective import next_token_loss
from mezzo.tools.compare.running import warm_up

VOCABULARY, RESIDENT_STEPS = 256, 4
# The shape of each model, and its batch size.
CASES = {
    "weights": ({"layers": 16, "heads": 8, "width": 512, "context": 16}, 1),
    "activations": ({"layers": 6, "heads": 4, "width": 128, "context": 256}, 32),
}
TINY = {"layers": 1, "heads": 4, "width": 64, "context": 128}, 1


def build(shape):
    return GPT(vocabulary=VOCABULARY, **shape)


def loss(model, batch_size):
    return next_token_loss(model, torch.randint(VOCABULARY, (batch_size, model.context + 1)))[0]


def policy_of(precision):
    """An fp8 preset would leave layers this narrow in bf16."""
    policy = mezzo.Policy.parse(precision)
    return policy.replace(fp8_min_width=0) if policy.fp8 else policy


def set_up(precision, shape, batch_size):
    """A function that takes one step."""
    rt, model = mezzo.Runtime(policy_of(precision), device="cpu"), build(shape)
    if rt.policy.trains:
        update = rt.updater(rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))[1])
    else:
        rt.prepare(model.eval())

    def step():
        with torch.set_grad_enabled(rt.policy.trains), rt.autocast():
            value = loss(model, batch_size)
        if rt.policy.trains and not update(value).stepped:
            raise RuntimeError(f"{precision} skipped a step, which may leave it without optimiser state.")

    return step


def allocator_peak(precision, case):
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step = set_up(precision, *CASES[case])
        with torch.autograd.profiler.record_function("steps"):
            step()
            step()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    events = [event for event in events if event.name() in ("[memory]", "steps")]
    held = list(itertools.accumulate(event.nbytes() for event in events))
    return max(held[[event.name() for event in events].index("steps") :])


def resident_peak(precision, case):
    set_up(precision, *TINY)()
    warm_up(policy_of(precision), torch.device("cpu"))
    gc.collect()
    baseline = memory.start_watching()
    step = set_up(precision, *CASES[case])
    memory.start_watching()  # A prediction leaves out the fp32 model from before `prepare`.
    for _ in range(RESIDENT_STEPS):
        step()
    return memory.peak() - baseline


def measure(precision, case):
    torch.manual_seed(0)
    from_linux = resident_peak(precision, case)  # First, while the heap is fresh and no profiler adds to it.
    gc.collect()
    return allocator_peak(precision, case), from_linux


def main():
    presets = [name for name, policy in PRESETS.items() if not policy.candidates]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precisions", nargs="+", choices=presets, default=presets)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()

    for case in options.cases:
        shape, batch_size = CASES[case]
        policies = list(map(policy_of, options.precisions))
        prediction = mezzo.predict_memory(
            functools.partial(build, shape), loss, batch_size=batch_size, precision=policies, device="cpu"
        )
        print(f"\nWhere {case} dominate, in MiB")
        print(f"{'':14}{'predicted':>10}{'allocator':>11}{'error':>8}{'resident':>11}{'error':>8}")
        for precision, footprint in zip(options.precisions, prediction.values(), strict=True):
            measured = memory.in_new_process(measure, precision, case)
            cells = "".join(f"{peak / 2**20:11.1f}{footprint.peak / peak - 1:+8.1%}" for peak in measured)
            print(f"{precision:14}{footprint.peak / 2**20:10.1f}{cells}", flush=True)


if __name__ == "__main__":
    main()
