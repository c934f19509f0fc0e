"""Peak resident bytes per parameter, from Linux, while AdamW trains a GPT of 100M parameters in 32 blocks.

Each contender has a process of its own. It first trains a tiny model, so that libraries and compiled code are in
its baseline. The large model is then built in fp32, and the peak covers building, converting and training it.
That is never under four bytes. With --built-in-bf16 the model starts in bf16, as a pretrained one does.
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

# Behind a preset's name, for `release_gradients=True`.
RELEASED = ", released"
RELEASING = ("bf16-compact", "bf16-minimal")


def next_token_loss(model, tokens):
    return F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:])


def train(name, shape, steps, dtype):
    torch.set_default_dtype(dtype)
    model = GPT(vocabulary=VOCABULARY, context=CONTEXT, **shape)
    torch.set_default_dtype(torch.float32)
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4)
    training = set_up(name.removesuffix(RELEASED), model, adamw)
    if name.endswith(RELEASED):
        training.update = training.rt.updater(adamw, release_gradients=True)
    for _ in range(steps):
        training.step(next_token_loss, torch.randint(VOCABULARY, (CONTEXT + 1,)))
    return sum(parameter.numel() for parameter in model.parameters())


def measure(name, steps, dtype):
    torch.manual_seed(0)
    train(name, TINY, steps=2, dtype=dtype)
    if name not in PEERS:
        warm_up(Policy.parse(name.removesuffix(RELEASED)), torch.device("cpu"))
    gc.collect()
    baseline = memory.start_watching()
    parameters = train(name, LARGE, steps, dtype)
    return baseline, (memory.peak() - baseline) / parameters


def main():
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--built-in-bf16", action="store_true")
    options = parser.parse_args()
    dtype = torch.bfloat16 if options.built_in_bf16 else torch.float32

    def row(name):
        baseline, per_parameter = memory.in_new_process(measure, name, options.steps, dtype)
        return f"{baseline / 2**20:14.0f}{per_parameter:18.2f}"

    names = [*options.contenders, *(name + RELEASED for name in options.contenders if name in RELEASING)]
    print_rows(f"{'baseline, MiB':>14}{'bytes/parameter':>18}", names, row)


if __name__ == "__main__":
    main()
