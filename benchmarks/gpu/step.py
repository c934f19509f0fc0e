"""An AdamW step in each lean preset, finite check included: its share of the memory bandwidth, and its speed.

python -m benchmarks.gpu.step

The parameters have the shapes of a 1B Llama's. The bytes are the fewest that the step must move: the gradient is read
for the check and again for the step, and all else is read once and written once.

A step is timed twice. Queued behind other work, as after backward, it shows the device's time, which gives the
bandwidth. On an idle device, Python's time counts too.
"""

import statistics

import torch
from torch import nn

import mezzo
from benchmarks.gpu import common
from mezzo.formats import BLOCK, PACKED_FORMATS
from mezzo.policy import PRESETS

LEAN_PRESETS = [name for name, policy in PRESETS.items() if policy.trains and policy.weights is not torch.float32]
BASELINE = "fused fp32 AdamW"
COPY = "copy"
# Enough copies to keep the fastest card busy while Python queues a step.
COPIES_AHEAD = 20


def llama_shapes(width, layers):
    """Llama 3.2 1B's, at a width of 2048 and 16 layers."""
    attention = [(width, width), (width // 4, width)] * 2
    layer = [*attention, *[(4 * width, width)] * 3, (width,), (width,)]
    return [(128256 * width // 2048, width), *layer * layers, (width,)]


def stepper(preset, shapes):
    """`optimizer.step`, with random gradients that stay in place. With no preset it is PyTorch's own."""
    model = nn.ParameterList(0.02 * torch.randn(shape, device="cuda") for shape in shapes)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=None if preset else True)
    if preset:
        mezzo.Runtime(preset, "cuda").prepare(model, optimizer)
    for parameter in model.parameters():
        parameter.grad = 1e-3 * torch.randn(parameter.shape, dtype=parameter.dtype, device="cuda")
    before = model[0].detach().clone()
    for _ in range(common.WARM_UP):
        optimizer.step()
    if torch.equal(before, model[0]) or not model[0].isfinite().all():
        raise SystemExit(f"{preset or BASELINE} took no sound step, so its time would mean nothing.")
    return optimizer.step


def bytes_per_parameter(policy, checks=True):
    weight = policy.weights.itemsize * (2 if policy.remainder else 1)
    packed = PACKED_FORMATS.get(policy.moments)
    moment = packed[True].nbytes(BLOCK) / BLOCK if packed else policy.moments.itemsize
    return (2 if checks else 1) * policy.weights.itemsize + 2 * (weight + 2 * moment)


def rated_bandwidth():
    """Bytes a second, or None. The clock is in kHz and the bus in bits, and the memory moves data on both edges."""
    gpu = torch.cuda.get_device_properties("cuda")
    return 2 * 1e3 * getattr(gpu, "memory_clock_rate", 0) * getattr(gpu, "memory_bus_width", 0) / 8 or None


def row(name, moved, queued, idle):
    """`moved` is bytes, and the others are seconds in each round, all by name."""
    bandwidth, copied = (moved[key] / statistics.median(queued[key]) for key in (name, COPY))
    rated = rated_bandwidth()
    shares = f"{f'{bandwidth / rated:.0%}' if rated else '-':>10}{bandwidth / copied:9.0%}"
    times = [
        f"{1e3 * statistics.median(seconds[name]):10.2f}  "
        f"{'' if name == COPY else common.speed(seconds[name], seconds[BASELINE]):22}"
        for seconds in (queued, idle)
    ]
    return f"{name:18}{moved[name] / 1e9:6.1f}{bandwidth / 1e9:7.0f}{shares}{''.join(times)}".rstrip()


def main():
    parser = common.argument_parser(__doc__)
    parser.add_argument("--layers", type=int, default=16, help="fewer, for a card with under 48 GB")
    options = common.parse(parser)
    shapes = llama_shapes(64, 2) if options.rehearse else llama_shapes(2048, options.layers)
    count = sum(torch.Size(shape).numel() for shape in shapes)
    rated = rated_bandwidth()
    rating = f"is rated at {rated / 1e9:.0f} GB/s" if rated else "gives no rated bandwidth"
    print(f"{count:,} parameters in {len(shapes)} tensors. The card {rating}.", flush=True)

    source = torch.randn(2**16 if options.rehearse else 2**28, device="cuda")
    target = source.clone()
    baseline = {COPY: lambda: target.copy_(source), BASELINE: stepper(None, shapes)}
    moved = {COPY: 2 * source.nbytes, BASELINE: count * bytes_per_parameter(PRESETS["fp32"], checks=False)}

    def keep_busy():
        for _ in range(COPIES_AHEAD):
            target.copy_(source)

    print(f"\n{'':18}{'GB':>6}{'GB/s':>7}{'of rated':>10}{'of copy':>9}", end="")
    print(f"{'queued ms':>10}  {'speed (quartiles)':22}{'idle ms':>10}  speed (quartiles)")
    for preset in LEAN_PRESETS:
        works = baseline | {preset: stepper(preset, shapes)}
        moved[preset] = count * bytes_per_parameter(PRESETS[preset])
        queued = common.take_turns(works, options, keep_busy)
        idle = common.take_turns(works, options)
        for name in works if preset == LEAN_PRESETS[0] else [preset]:
            print(row(name, moved, queued, idle), flush=True)
        del works
        common.free_memory()


if __name__ == "__main__":
    main()
