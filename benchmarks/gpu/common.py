"""What the timed scripts share: their flags, the device's clock, and taking turns."""

import argparse
import gc
import random
import statistics
import sys
import time

import torch

REHEARSAL = "REHEARSAL at toy sizes: no figure here is a measurement of a GPU."
# What `make gpu` reports as a skip. It is automake's code for one.
SKIPPED = 77
WARM_UP = 3


def argument_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument(
        "--rehearse", action="store_true", help="toy sizes and the host's clock, for the pretend device"
    )
    return parser


def parse(parser):
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("Quartiles need at least two rounds.")
    if not torch.cuda.is_available():
        skip("there is no CUDA device")
    if options.rehearse:
        print(REHEARSAL, flush=True)
    torch.manual_seed(0)
    return options


def skip(reason):
    print(f"Skipped: {reason}", flush=True)
    sys.exit(SKIPPED)


def device_seconds(work):
    """From when the device has finished what was queued before, until it has finished this."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def host_seconds(work):
    """The pretend device has no events."""
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def take_turns(works, options, before=lambda: None):
    """Seconds in each round for each work. The order is shuffled, so that none always follows the same other."""
    clock = host_seconds if options.rehearse else device_seconds
    seconds = {name: [] for name in works}
    order = random.Random(0)
    for _ in range(options.rounds):
        for name in order.sample(list(works), len(works)):
            torch.cuda.synchronize()
            before()
            seconds[name].append(clock(works[name]))
    return seconds


def speed(times, baseline_times):
    """The median of the ratios within each round, and their quartiles."""
    ratios = [theirs / ours for ours, theirs in zip(times, baseline_times, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.2f}x ({low:.2f} to {high:.2f})"


def free_memory():
    """A prepared model is in reference cycles."""
    gc.collect()
    torch.cuda.empty_cache()
