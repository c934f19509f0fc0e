"""The Python calls inside mezzo, for a training step and for a generated token.

python -m tests.pretend_cuda python -m benchmarks.host_cost.calls --device cuda [--top N]

The pretend device takes the paths of a real one, so with it the counts need no GPU.
"""

import argparse
import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch

import mezzo
from benchmarks.host_cost import workload

PACKAGE = f"{Path(mezzo.__file__).parent}{os.sep}"


@contextmanager
def counting():
    """Yield a counter of the frames that begin or resume in mezzo's files, by function."""
    calls = Counter()

    def count(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(PACKAGE):
            calls[f"{code.co_filename.removeprefix(PACKAGE)}: {code.co_qualname}"] += 1

    sys.setprofile(count)
    threading.setprofile(count)
    try:
        # `threading.setprofile` misses autograd's own thread, so backward is kept on the caller's.
        with torch.autograd.set_multithreading_enabled(False):
            yield calls
    finally:
        sys.setprofile(None)
        threading.setprofile(None)


def calls_of(work, device):
    tokens = workload.tokens(device)
    for _ in range(workload.WARM_UP + 1):  # From one line, since fp16 knows a training loop by its call stack.
        with counting() as calls:
            work(tokens)
    return calls


def for_a_step(precision, loop, device):
    return calls_of(workload.LOOPS[loop](precision, device), device)


def for_a_token(precision, device):
    calls = calls_of(workload.mezzo_generate(precision, device), device)
    return Counter({name: count / workload.NEW_TOKENS for name, count in calls.items()})


def report(name, calls, top):
    print(f"{name:36}{calls.total():8,.0f}", flush=True)
    for function, count in calls.most_common(top):
        print(f"{count:12,.0f}  {function}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--precisions", nargs="+", default=workload.TRAINING_PRESETS, choices=workload.TRAINING_PRESETS)
    parser.add_argument("--top", type=int, default=0, help="also list this many of the functions called most")
    options = parser.parse_args()
    torch.set_num_threads(1)

    print(f"{'':36}{'calls':>8}")
    for precision in options.precisions:
        for loop in workload.LOOPS:
            report(f"A step in {precision}, {loop}", for_a_step(precision, loop, options.device), options.top)
    report("A token in bf16-true", for_a_token("bf16-true", options.device), options.top)


if __name__ == "__main__":
    main()
