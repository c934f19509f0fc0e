"""Measure how far weights travel when each update is far smaller than the gap between bf16 values.

Stochastic rounding adds zero-mean noise, which lengthens a path without leading anywhere. So `along fp32` counts
each weight's displacement in the direction that it took in fp32, and `absolute` counts it in any direction. Both
are means over the weights, as ratios to fp32's.

python -m benchmarks.learning.small_updates
"""

import functools

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.common import contenders

WIDTH, BATCH = 256, 64


def network():
    first, second, third = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
    # Starting on bf16 values keeps the first rounding from counting as travel.
    return nn.Sequential(first, nn.GELU(), second, nn.GELU(), third).bfloat16().float()


def flat(weights):
    return torch.cat([tensor.flatten() for tensor in weights.values()]).double()


def displacement(name, seed, steps, rate):
    """Where each weight ends, less where it began, after learning to imitate another random network."""
    torch.manual_seed(seed)
    model, teacher = network(), network().requires_grad_(False)
    start = flat(model.state_dict())
    training = contenders.set_up(name, model, torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0))
    batches = torch.Generator().manual_seed(seed)  # Some peers round with draws from the global stream.
    for _ in range(steps):
        inputs = torch.randn(BATCH, WIDTH, generator=batches)
        training.step(lambda model, inputs: F.mse_loss(model(inputs), teacher(inputs)), inputs)
    return flat(training.weights()) - start


def main():
    parser = contenders.argument_parser(__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=2e-6)
    options = parser.parse_args()

    @functools.cache
    def travel(name):
        return torch.cat([displacement(name, seed, options.steps, options.rate) for seed in options.seeds])

    def row(name):
        moved = travel(name)
        along, absolute = (moved * direction).mean() / distance, moved.abs().mean() / distance
        return f"{along:12.3f}{absolute:10.3f}{(moved == 0).double().mean():10.1%}"

    direction, distance = travel("fp32").sign(), travel("fp32").abs().mean()
    print(f"In {options.steps} steps at a rate of {options.rate:g}, fp32 moves a weight by {distance:.2e} on average.")
    contenders.print_rows(f"{'along fp32':>12}{'absolute':>10}{'unmoved':>10}", options.contenders, row)


if __name__ == "__main__":
    main()
