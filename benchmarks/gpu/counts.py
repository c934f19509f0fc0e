"""What an AdamW step asks of a GPU: launches, waits, and bytes moved. It needs no GPU.

python -m tests.pretend_cuda python -m benchmarks.gpu.counts

Waits are those of a whole step. Launches and bytes leave out those of its forward and backward. A copy to the device
counts as one launch, and so does a foreach or fused op, which CUDA splits into several for a long list. Bytes are those
of each kernel's operands: once if read, and once if written. A stand-in counts Triton's launches.
"""

import argparse
import contextlib
import ctypes
import sys
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mezzo
from mezzo.errors import muted
from mezzo.kernels import triton
from mezzo.kernels.steps import checks
from mezzo.policy import PRESETS
from tests import pretend_cuda
from tests.pretend_cuda import counters

# fp8 changes the layers, and steps as bf16 does.
PRESET_NAMES = [
    name for name, policy in PRESETS.items() if policy.trains and not (policy.candidates or policy.fp8 or policy.frozen)
]
# Enough for fp16's loss scale to settle.
WARM_UP = 3
# They write their first argument without reading it.
OVERWRITING = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")
# They read no values.
SHAPED_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")


def nbytes(values):
    return sum(value.nbytes for value in tree_leaves(values) if isinstance(value, Tensor) and value.is_cuda)


class Traffic(TorchDispatchMode):
    """The bytes that PyTorch's kernels read and write, and the launches and bytes of Triton's."""

    def __init__(self):
        super().__init__()
        self.moved = 0
        self.triton_launches = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if func.is_view or "empty" in name or name in ("_unsafe_view", "set_", "resize_"):
            return result
        schema = func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | (kwargs or {})
        written = {
            argument.name for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write
        }
        if name.startswith("_fused_") and given.get("grad_scale") is None:
            written.discard("grads")  # They are written only to unscale them.
        unread = {"out", "self"} if name in (*OVERWRITING, *SHAPED_LIKE) else {"out"}
        self.moved += nbytes([value for key, value in given.items() if key not in unread])
        self.moved += nbytes([given.get(key) for key in written] if written else result)
        return result


@contextlib.contextmanager
def standing_in_for_triton(traffic):
    """Take the Triton route as far as each launch."""
    from mezzo.kernels.triton import norms, steps

    def launch(*arguments, **options):
        traffic.triton_launches += 1

    def launch_norm(table, count, results, *arguments, **options):
        launch()
        ctypes.memset(results.data_ptr(), 0, results.nbytes)  # Whatever was there might skip the step.

    def run_step(work, run=steps.run):
        sources = work.variant.source_parts
        traffic.moved += sum(nbytes(row[:sources]) + 2 * nbytes(row[sources:]) for row in work.tensors)
        run(work)

    def run_norm(tensors, run=norms.run):
        traffic.moved += nbytes(list(tensors))
        return run(tensors)

    def kernel(function):
        return mock.MagicMock(**{"__getitem__.return_value": function})

    with (
        mock.patch.object(triton, "why_unusable", return_value=None),
        mock.patch.object(checks, "require"),
        mock.patch.multiple(steps, run=run_step, apply=kernel(launch), advance=kernel(launch)),
        mock.patch.multiple(norms, run=run_norm, norm_of_each_chunk=kernel(launch_norm)),
    ):
        yield


def count(work, traffic, between=lambda: None):
    """For the last of several calls from one line, since fp16 learns from the call stack that it is in a loop."""
    for calls_left in reversed(range(WARM_UP + 1)):
        traffic.moved = traffic.triton_launches = 0
        mode = contextlib.nullcontext() if calls_left else traffic  # It is slow.
        with counters.kernels() as launched, counters.waits() as waits, mode:
            work()
        counted = np.array([launched.total() + traffic.triton_launches, len(waits), traffic.moved])
        between()
    return counted


def network(layers):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256)) for _ in range(layers)))


def plain_loop(rt, model, optimizer):
    def step(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


TWO_PASSES = "released, clipped"
LOOPS = {
    "plain loop": plain_loop,
    "updater": lambda rt, model, optimizer: rt.updater(optimizer, clip_norm=1.0),
    "released": lambda rt, model, optimizer: rt.updater(optimizer, release_gradients=True),
    TWO_PASSES: lambda rt, model, optimizer: rt.updater(optimizer, release_gradients=True, clip_norm=1.0),
}


def counts_for(preset, layers, traffic):
    """For each loop, and then for the moving average."""
    rt = mezzo.Runtime(preset, "cuda")
    inputs, targets = torch.randn(2, 4, 256, device="cuda")

    def loss_of(model):
        return nn.functional.mse_loss(model(inputs), targets)

    model = rt.prepare(network(layers))
    optimizer = rt.prepare(torch.optim.AdamW(model.parameters(), 1e-4))
    passes = count(lambda: loss_of(model).backward(), traffic, lambda: (optimizer.step(), optimizer.zero_grad()))
    passes[1] = 0  # A wait anywhere in the step stalls it.
    backward = passes - count(lambda: loss_of(model), traffic)
    backward[1] = 0

    def of_loop(name):
        model = rt.prepare(network(layers))
        step = LOOPS[name](rt, model, rt.prepare(torch.optim.AdamW(model.parameters(), 1e-4)))
        found = count(lambda: step(loss_of(model)), traffic) - passes
        return found - backward if name == TWO_PASSES else found

    return [*map(of_loop, LOOPS), count(rt.ema(model, 0.999).update, traffic)]


def counts_of_pytorch(layers):
    model = network(layers).cuda()
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    return [count(torch.optim.AdamW(model.parameters(), fused=True).step, Traffic())]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=50, help="each has four tensors")
    parser.add_argument("--precisions", nargs="+", default=PRESET_NAMES, choices=PRESET_NAMES)
    options = parser.parse_args()
    if not pretend_cuda.is_active():
        sys.exit("Only the pretend device counts launches. Put `python -m tests.pretend_cuda` before the command.")
    torch.set_num_threads(1)
    sizes = [parameter.numel() for parameter in network(options.layers).parameters()]
    print(f"{sum(sizes):,} parameters in {len(sizes)} tensors. The updater clips.")
    print("Each cell is launches / waits / bytes for each parameter.")

    def show(name, cells):
        texts = [f"{launches} / {waits} / {moved / sum(sizes):.1f}" for launches, waits, moved in cells]
        print(f"{name:18}{''.join(f'{text:>22}' for text in texts)}", flush=True)

    for route in ("Triton", "Plain PyTorch"):
        print(f"\n{route:18}{''.join(f'{title:>22}' for title in (*LOOPS, 'average'))}")
        traffic = Traffic()
        with muted(), standing_in_for_triton(traffic) if route == "Triton" else contextlib.nullcontext():
            for preset in options.precisions:
                show(preset, counts_for(preset, options.layers, traffic))
    print()
    show("Fused fp32 AdamW", counts_of_pytorch(options.layers))


if __name__ == "__main__":
    main()
