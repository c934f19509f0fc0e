"""A language model's head and loss, forward and backward: the peak in bytes per logit, and the time.

The peak is what the step adds to the memory in use, less the weight's gradient. On a CPU that is resident memory, from
Linux. Times are interleaved, and compared with the plain head under the same preset.
"""

import argparse
import functools
import statistics

import torch
import torch.nn.functional as F
from torch import nn

import mezzo
from benchmarks.common import timing
from mezzo.kernels.cpu import pages
from mezzo.tools.compare.peak import Peak


def plain(rt, head, hidden, targets):
    with rt.autocast():
        return F.cross_entropy(F.linear(hidden, head.weight), targets)


def chunked(rt, head, hidden, targets):
    with rt.autocast():
        return mezzo.linear_cross_entropy(hidden, head.weight, targets)


def step(loss_of, rt, head, hidden, targets):
    head.weight.grad = hidden.grad = None
    loss = loss_of(rt, head, hidden, targets)
    loss.backward()
    return loss.detach()


def peak_of(run, rt, head, hidden, targets):
    head.weight.grad = hidden.grad = None
    pages.trim_heap()
    held = torch.cuda.memory_allocated() if rt.device.type == "cuda" else 0
    peak = Peak(rt.device)
    run(hidden, targets)
    return (peak.read() - held - head.weight.grad.nbytes) / (len(targets) * len(head.weight))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="+", default=["bf16", "bf16-true"])
    parser.add_argument("--widths", nargs="+", type=int, default=[768])
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--words", type=int, default=65536)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print(f"{options.tokens} tokens, {options.words} words, {torch.get_num_threads()} threads")
    print(f"{'':18}{'bytes per logit':>20}{'ms':>20}")
    print(f"{'preset':12}{'width':>6}{'plain':>10}{'chunked':>10}{'plain':>10}{'chunked':>10}   time against plain")
    for preset in options.presets:
        for width in options.widths:
            torch.manual_seed(0)
            rt = mezzo.Runtime(preset, options.device)
            head = rt.prepare(nn.Linear(width, options.words, bias=False))
            hidden = torch.randn(options.tokens, width, device=rt.device, dtype=head.weight.dtype, requires_grad=True)
            targets = torch.randint(options.words, (options.tokens,), device=rt.device)
            steps = {each.__name__: functools.partial(step, each, rt, head) for each in (plain, chunked)}
            seconds, _ = timing.measure(steps, (hidden, targets), options.rounds, warm_up=1)
            peaks = "".join(f"{peak_of(run, rt, head, hidden, targets):10.2f}" for run in steps.values())
            times = "".join(f"{1e3 * statistics.median(each):10.0f}" for each in seconds.values())
            ratios = [ours / theirs for theirs, ours in zip(*seconds.values(), strict=True)]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"{preset:12}{width:6}{peaks}{times}   {statistics.median(ratios):.2f}x ({spread})", flush=True)


if __name__ == "__main__":
    main()
