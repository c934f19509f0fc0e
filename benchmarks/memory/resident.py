"""Peak resident bytes per parameter, from Linux, while AdamW trains a GPT of 100M parameters in 32 blocks.

Each contender has a process of its own. It first trains a tiny model, so that libraries and compiled code are in
its baseline. The large model is then built in fp32, and the peak covers building, converting and training it.
"""

import gc

import torch
import torch.nn.functional as F

from benchmarks.common import memory
from benchmarks.common.contenders import PEERS, argument_parser, print_rows, set_up
from mezzo import Policy
from mezzo.recipes.gpt.model import GPT
from mezzo.tools.compare.running import warm_up

LARGE = {"layers": 32, "heads": 8, "width": 512}
TINY = {"layers": 1, "heads": 8, "width": 64}
VOCABULARY, CONTEXT = 256, 8

RELEASED = "released"


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])


def train(name, shape, steps):
    model = GPT(vocabulary=VOCABULARY, context=CONTEXT, **shape)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    training = set_up("bf16-compact" if name == RELEASED else name, model, adamw)
    if name == RELEASED:
        training.update = training.rt.updater(adamw, release_gradients=True)
    for _ in range(steps):
        training.step(next_token_loss, torch.randint(VOCABULARY, (CONTEXT + 1,)))
    return sum(parameter.numel() for parameter in model.parameters())


def measure(name, steps):
    torch.manual_seed(0)
    train(name, TINY, steps=2)
    if name not in PEERS:
        warm_up(Policy.parse("bf16-compact" if name == RELEASED else name), torch.device("cpu"))
    gc.collect()
    baseline = memory.start_watching()
    parameters = train(name, LARGE, steps)
    return baseline, (memory.peak() - baseline) / parameters


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=6)
    options = parser.parse_args()

    def row(name):
        baseline, per_parameter = memory.in_new_process(measure, name, options.steps)
        return f"{baseline / 2**20:14.0f}{per_parameter:18.2f}"

    names = [*options.contenders, *([RELEASED] if "bf16-compact" in options.contenders else [])]
    print(f"{RELEASED} is bf16-compact with release_gradients=True")
    print_rows(f"{'baseline, MiB':>14}{'bytes/parameter':>18}", names, row)


if __name__ == "__main__":
    main()
