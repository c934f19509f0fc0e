"""mezzo's bf16 attention against PyTorch's: speed, and error against float64.

Without native bf16, PyTorch's bf16 kernel is far slower than its fp32 one, so the speed is then against that.

python -m benchmarks.speed.attention [--threads N] [--seconds S]
"""

import argparse
import dataclasses
import functools
import statistics
import time

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.table import Table

from mezzo import hardware
from mezzo.kernels.cpu import attention

# B batch, H heads, L tokens, E head size.


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    batch: int
    heads: int
    tokens: int
    head_size: int
    is_causal: bool = False
    padded: bool = False
    dropout_p: float = 0.0
    key_heads: int | None = None
    score_spread: float = 1.0


CASES = (
    Case("small GPT", 12, 4, 64, 32, is_causal=True),
    Case("GPT", 8, 6, 256, 64, is_causal=True),
    Case("GPT, peaked", 8, 6, 256, 64, is_causal=True, score_spread=16),
    Case("GPT, dropout", 8, 6, 256, 64, is_causal=True, dropout_p=0.1),
    Case("padding mask", 8, 12, 128, 64, padded=True),
    Case("image patches", 4, 6, 197, 64),
    Case("small heads", 4, 8, 1024, 16),
    Case("grouped heads", 1, 8, 1024, 128, is_causal=True, key_heads=2),
    Case("long", 1, 2, 4096, 64, is_causal=True),
)


def make_call(case):
    """Operands that are views of one projection, as in a model, with a gradient and the other arguments."""
    heads = (case.heads, *[case.key_heads or case.heads] * 2)
    projection_BLHE = torch.randn(case.batch, case.tokens, sum(heads), case.head_size)
    projection_BLHE[:, :, : case.heads] *= case.score_spread
    operands = [x.transpose(1, 2) for x in projection_BLHE.bfloat16().split(heads, dim=2)]
    options = {"is_causal": case.is_causal, "dropout_p": case.dropout_p, "enable_gqa": bool(case.key_heads)}
    if case.padded:
        lengths_B111 = torch.randint(case.tokens // 2, case.tokens, (case.batch, 1, 1, 1))
        options["attn_mask"] = torch.arange(case.tokens) < lengths_B111
    return operands, torch.randn_like(operands[0]), options


def infer(function, operands, grad_output, options):
    return function(*operands, **options)


def train(function, operands, grad_output, options):
    operands = [x.detach().requires_grad_() for x in operands]
    output = function(*operands, **options)
    return output, *torch.autograd.grad(output, operands, grad_output)


def time_both(step, call, seconds):
    """Median seconds of PyTorch's and of mezzo's. They take turns, so that noise falls on both alike."""
    operands, grad_output, options = call
    dtype = torch.bfloat16 if hardware.Format.BF16 in hardware.native_formats(torch.device("cpu")) else torch.float32
    theirs = [x.to(dtype) for x in operands], grad_output.to(dtype), options
    runs = [
        functools.partial(step, F.scaled_dot_product_attention, *theirs),
        functools.partial(step, attention.attend, *call),
    ]
    for run in runs:
        run()
    timings = ([], [])
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(timings[0]) < 3:
        for run, samples in zip(runs, timings, strict=True):
            start = time.perf_counter()
            run()
            samples.append(time.perf_counter() - start)
    return [statistics.median(samples) for samples in timings]


def error_ratios(operands, grad_output, options):
    """mezzo's error over PyTorch's, for the output and each gradient."""
    builtin = F.scaled_dot_product_attention
    exact = train(builtin, [x.double() for x in operands], grad_output.double(), options)
    ours, theirs = (train(f, operands, grad_output, options) for f in (attention.attend, builtin))
    return [((a - x).norm() / (b - x).norm()).item() for a, b, x in zip(ours, theirs, exact, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to time each figure")
    arguments = parser.parse_args()
    if not attention.supported():
        raise SystemExit("The attention kernel does not run here: it needs AVX2, without AMX.")
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)

    cpu = hardware.device_name(torch.device("cpu"))
    table = Table(
        *(
            "Case",
            "B, H, L, E",
            "Forward",
            "With backward",
            "PyTorch, mezzo (ms)",
            "Error ratio: out, q, k, v",
        ),
        title=f"Speed-up over PyTorch on {cpu}, threads: {arguments.threads}",
    )
    for case in CASES:
        call = make_call(case)
        forward, both = (time_both(step, call, arguments.seconds) for step in (infer, train))
        # The two drop different weights, so under dropout they have no exact result in common.
        errors = "-" if case.dropout_p else ", ".join(f"{ratio:.2f}" for ratio in error_ratios(*call))
        table.add_row(
            case.name,
            f"{case.batch}, {case.heads}, {case.tokens}, {case.head_size}",
            *(f"{theirs / ours:.2f}x" for theirs, ours in (forward, both)),
            ", ".join(f"{1000 * seconds:.2f}" for seconds in both),
            errors,
        )
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
