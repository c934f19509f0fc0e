"""What `mezzo run` costs on the benchmark GPT: a CUDA script's step, against the same loop written with `Runtime`.

python -m benchmarks.speed.mezzo_run

Both are in one process and take turns. The patches hold only during the script's turn, and are put on before its clock
starts, as they are once in a real run.
"""

import argparse
import random
import time

import torch

from benchmarks.common.loops import with_mezzo
from benchmarks.common.models import BATCH, CONTEXT, VOCABULARY, PlainGPT
from benchmarks.common.timing import report
from mezzo.tools.run.table import Launch


def cuda_script():
    """An ordinary fp32 loop for a GPU. It has no autocast, no scaler and no fused step."""
    model = PlainGPT().cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(tokens, targets):
        loss = model(tokens.cuda(), targets.cuda())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def compare(precision, rounds, warm_up=2):
    launch = Launch("cpu", precision)
    torch.manual_seed(0)
    with launch.applied():
        script = cuda_script()
    torch.manual_seed(0)
    runtime = with_mezzo(precision, PlainGPT())
    tokens = torch.randint(VOCABULARY, (BATCH, CONTEXT + 1))
    batch = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def timed(step):
        start = time.perf_counter()
        return step(*batch).item(), time.perf_counter() - start

    def timed_script():
        with launch.applied():
            return timed(script)

    turns = {f"Runtime {precision}": lambda: timed(runtime), f"mezzo run {precision}": timed_script}
    seconds, losses, order = {name: [] for name in turns}, {}, random.Random(0)
    for index in range(warm_up + rounds):
        for name in order.sample(list(turns), len(turns)):
            losses[name], taken = turns[name]()
            seconds[name] += [taken] * (index >= warm_up)
    report(seconds, losses, [f"Runtime {precision}"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="*", default=["fp32", "bf16", "fp16", "bf16-true"], help="presets")
    parser.add_argument("--rounds", type=int, default=25)
    options = parser.parse_args()
    for precision in options.only:
        compare(precision, options.rounds)


if __name__ == "__main__":
    main()
