"""Whole training steps of transformers' Llama, with no checkpointing: speed and peak memory.

python -m benchmarks.gpu.training 1b [--compile]      bf16-true against autocast with fused AdamW, at 4,096 tokens
python -m benchmarks.gpu.training wide --compile      each fp8 preset against bf16, at width 4,096

--compile compiles each layer, and the loss. The layers share one graph, which is far sooner compiled than the model.
"""

import importlib.util
import statistics
from typing import NamedTuple

import torch

import mezzo
from benchmarks.gpu import common
from mezzo.policy import PRESETS

AUTOCAST = "autocast"


class Workload(NamedTuple):
    contenders: tuple[str, ...]
    """The first is the baseline."""
    batch: int
    tokens: int
    config: dict[str, int]


def sizes(width, mlp, layers, heads, vocabulary):
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": vocabulary,
    }


FP8_PRESETS = [name for name, policy in PRESETS.items() if policy.fp8]
WORKLOADS = {
    # Llama 3.2 1B.
    "1b": Workload((AUTOCAST, "bf16-true"), 1, 4096, sizes(2048, 8192, 16, 32, 128256)),
    # Layers of Llama 3 8B. With so few of them, its vocabulary would be much of the step.
    "wide": Workload(("bf16", *FP8_PRESETS), 4, 4096, sizes(4096, 14336, 2, 32, 1024)),
}
TOY = {"batch": 1, "tokens": 32, "config": sizes(64, 128, 2, 4, 128)}


def llama(workload, device="cuda"):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        **workload.config, max_position_embeddings=workload.tokens, tie_word_embeddings=True, use_cache=False
    )
    with torch.device(device):
        return transformers.LlamaForCausalLM(config)


class Training:
    def __init__(self, name, workload, tokens, backend):
        common.free_memory()
        before = torch.cuda.memory_allocated()
        self.name = name
        self.tokens = tokens
        self.model = llama(workload)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True if name == AUTOCAST else None)
        if name != AUTOCAST:
            mezzo.Runtime(name, "cuda").prepare(self.model, self.optimizer)
        if backend:
            for layer in self.model.model.layers:
                layer.compile(backend=backend)
            self.model.loss_function = torch.compile(self.model.loss_function, backend=backend)
        self.losses = []
        for _ in range(common.WARM_UP):
            self.step()
        common.free_memory()
        torch.cuda.reset_peak_memory_stats()
        self.step()
        # Earlier contenders are at rest, so all that has been added is this one's.
        self.peak = torch.cuda.max_memory_allocated() - before

    def forward(self):
        if self.name != AUTOCAST:
            return self.model(self.tokens, labels=self.tokens).loss
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(self.tokens, labels=self.tokens).loss

    def step(self):
        loss = self.forward()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.detach())


def report(trainings, seconds):
    baseline = trainings[0]
    print(f"\n{'':14}{'ms':>8}{'peak GiB':>10}{'memory':>8}{'first loss':>12}{'last':>8}   speed (quartiles)")
    for training in trainings:
        times = seconds[training.name]
        share = f"{training.peak / baseline.peak:.2f}x" if baseline.peak else "-"
        print(
            f"{training.name:14}{1e3 * statistics.median(times):8.1f}{training.peak / 2**30:10.2f}{share:>8}"
            f"{training.losses[0]:12.3f}{training.losses[-1]:8.3f}   {common.speed(times, seconds[baseline.name])}",
            flush=True,
        )


def main():
    parser = common.argument_parser(__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--compile", action="store_true")
    options = common.parse(parser)
    workload = WORKLOADS[options.workload]._replace(**TOY if options.rehearse else {})
    if importlib.util.find_spec("transformers") is None:
        common.skip("it needs transformers")
    try:
        for name in set(workload.contenders) - {AUTOCAST}:
            mezzo.Runtime(name, "cuda")
    except mezzo.MezzoError as error:
        common.skip(error)
    # The pretend device has no Triton for Inductor to generate.
    backend = ("aot_eager" if options.rehearse else "inductor") if options.compile else None
    print(f"{workload.batch} x {workload.tokens} tokens, {'compiled' if backend else 'eager'}: {workload.config}")

    tokens = torch.randint(workload.config["vocab_size"], (workload.batch, workload.tokens), device="cuda")
    baseline = Training(workload.contenders[0], workload, tokens, backend)
    for name in workload.contenders[1:]:
        pair = [baseline, Training(name, workload, tokens, backend)]
        report(pair, common.take_turns({training.name: training.step for training in pair}, options))
        for losses in (torch.stack(training.losses) for training in pair):
            if not (losses.isfinite().all() and losses[-1] != losses[0]):  # Skipped steps would flatter the time.
                raise SystemExit("A loss is not finite or has not moved, so these times mean nothing.")
        del pair


if __name__ == "__main__":
    main()
