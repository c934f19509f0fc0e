"""Timing contenders in turns, and their speed against a baseline."""

import random
import statistics
import time

import torch


def measure(steps, batch, rounds, warm_up):
    """Seconds per round for each step, and the number that each returned last, which also waits for the device.

    The order is shuffled, so that none always follows the same other.
    """
    seconds, results, order = {name: [] for name in steps}, {}, random.Random(0)
    for index in range(warm_up + rounds):
        for name in order.sample(list(steps), len(steps)):
            start = time.perf_counter()
            results[name] = steps[name](*batch).item()
            if index >= warm_up:
                seconds[name].append(time.perf_counter() - start)
    return seconds, results


def fastest(seconds, names):
    return min(names, key=lambda name: statistics.median(seconds[name]))


def report(seconds, losses, baselines, limit=None):
    """Print each step's speed against the fastest of `baselines`, from the ratios within each round.

    `limit` is the least time that a step could take.
    """
    baseline = fastest(seconds, [name for name in seconds if name.split(",")[0] in baselines])
    print(f"\n{'':36}{'ms':>8}{'loss':>9}{'of limit' if limit else '':>10}   speed against {baseline} (quartiles)")
    for name, times in seconds.items():
        low, middle, high = statistics.quantiles([b / t for b, t in zip(seconds[baseline], times, strict=True)])
        median = statistics.median(times)
        loss, share = f"{losses[name]:.3f}" if losses else "", f"{limit / median:.0%}" if limit else ""
        print(f"{name:36}{1e3 * median:8.1f}{loss:>9}{share:>10}   {middle:.3f}x ({low:.3f} to {high:.3f})", flush=True)


class Yardstick:
    """Fixed work to time beside a measurement, so that a machine's drift can be told from a program's growth."""

    SIZE = 256
    MATMULS = 8

    def __init__(self):
        self._matrix, self._out = torch.ones(self.SIZE, self.SIZE), torch.empty(self.SIZE, self.SIZE)

    def seconds(self):
        """Of CPU time. It allocates nothing, so a program that fragments the heap does not slow it too."""
        self._multiply()  # Brings the operands back into the cache.
        started = time.process_time()
        for _ in range(self.MATMULS):
            self._multiply()
        return time.process_time() - started

    def _multiply(self):
        torch.mm(self._matrix, self._matrix, out=self._out)
