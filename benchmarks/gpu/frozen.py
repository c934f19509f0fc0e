"""The linear layers of a Llama 7B block with packed weights, against the same layers in plain bf16.

python -m benchmarks.gpu.frozen

Each is timed twice. Replayed from a CUDA graph, it shows the device's time, which for one token gives the bandwidth.
Run eagerly, Python's time counts too. Several blocks take turns, so that no cache holds their weights.
"""

import statistics

import torch
from torch import nn

import mezzo
from benchmarks.gpu import common
from mezzo.kernels.frozen_on_gpu import FEW_ROWS

BASELINE = "plain bf16"
BLOCKS = 4
# On both sides of the change from the codes to cuBLAS, then a batch being sampled, then a prompt.
TOKENS = (1, FEW_ROWS, FEW_ROWS + 1, 64, 2048)


class Layers(nn.Module):
    def __init__(self, width, mlp_width):
        super().__init__()
        shapes = [*[(width, width)] * 4, *[(width, mlp_width)] * 2, (mlp_width, width)] * BLOCKS
        options = {"bias": False, "device": "cuda", "dtype": torch.bfloat16}
        self.layers = nn.ModuleList(nn.Linear(*shape, **options) for shape in shapes)

    def forward(self, inputs):
        """`inputs` has a tensor for each width. A prepared model widens its output, so only one is returned."""
        for layer in self.layers:
            output = layer(inputs[layer.in_features])
        return output


def built(preset, widths):
    torch.manual_seed(0)
    model = Layers(*widths).requires_grad_(False)
    return model if preset == BASELINE else mezzo.Runtime(preset, "cuda").prepare(model)


def stored_bytes(model):
    parts = [(p.codes, p.scales) if hasattr(p, "codes") else (p,) for p in model.parameters()]
    return sum(part.nbytes for each in parts for part in each)


def captured(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


@torch.no_grad()
def main():
    options = common.parse(common.argument_parser(__doc__))
    widths = (64, 96) if options.rehearse else (4096, 11008)
    models = {preset: built(preset, widths) for preset in (BASELINE, "int8", "int4")}
    print(f"{'':12}{'tokens':>6}{'GB/s':>7}", end="")
    print(f"{'graph ms':>10}  {'speed (quartiles)':22}{'eager ms':>10}  speed (quartiles)")
    for tokens in TOKENS:
        inputs = {width: torch.randn(tokens, width, device="cuda").bfloat16() for width in widths}
        works = {name: lambda model=model, inputs=inputs: model(inputs) for name, model in models.items()}
        for _ in range(common.WARM_UP):
            outputs = {name: work().float() for name, work in works.items()}
        for name, output in outputs.items():
            if not (output - outputs[BASELINE]).norm() < outputs[BASELINE].norm() / 4:
                raise SystemExit(f"{name} is far from {BASELINE}, so its time would mean nothing.")
        eager = common.take_turns(works, options)
        # The pretend device has no graphs.
        replays = works if options.rehearse else {name: captured(work) for name, work in works.items()}
        graphed = common.take_turns(replays, options)
        for name, model in models.items():
            bandwidth = stored_bytes(model) / statistics.median(graphed[name])
            times = [
                f"{1e3 * statistics.median(seconds[name]):10.3f}  {common.speed(seconds[name], seconds[BASELINE]):22}"
                for seconds in (graphed, eager)
            ]
            print(f"{name:12}{tokens:6}{bandwidth / 1e9:7.0f}{''.join(times)}".rstrip(), flush=True)


if __name__ == "__main__":
    main()
