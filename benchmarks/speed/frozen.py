"""How fast frozen weights in 8 and 4 bits decode on a CPU: the linear layers alone, and whole tokens.

Contenders take turns, and times are for one token. The 1B Llama has random weights, and takes about 9 GiB in all.
torchao's int8 is also timed on the kernel that `torch.compile` gives it, since without that it widens every weight.
"""

import argparse
import copy
import functools
import random
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM, LlamaConfig

import mezzo
from benchmarks.common import llama_cpp, timing

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
PRESETS = ("bf16-true", "int8", "int4")
PLAIN = "plain bf16"
PROMPT = 16


def random_llama(depth):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(**LLAMA_1B, num_hidden_layers=depth), dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    values = 0.02 * torch.randn(2**22)  # Drawing every weight would take longer than the timing.
    for weight in model.parameters():
        for part in weight.detach().view(-1).split(len(values)):
            part.copy_(values[: len(part)] if weight.ndim > 1 else 1)
    return model.eval()


def frozen_copy(model):
    """It shares the weights' memory."""
    shared = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for weight in model.parameters()}
    return copy.deepcopy(model, shared)


def prepared(model, preset):
    return mezzo.Runtime(preset, "cpu").prepare(frozen_copy(model))


class LinearLayers(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.table = model.get_input_embeddings()
        self.layers = nn.ModuleList(module for module in model.modules() if isinstance(module, nn.Linear))
        self.inputs = {layer.in_features: torch.randn(1, 1, layer.in_features).bfloat16() for layer in self.layers}

    def forward(self, with_head):
        for layer in self.layers:
            if with_head or layer.out_features != self.table.num_embeddings:
                result = layer(self.inputs[layer.in_features])
        return result[0, 0, 0]


def time_layers(model, rounds):
    layers = LinearLayers(model)
    steps = {preset: prepared(layers, preset) for preset in PRESETS}
    for with_head in (False, True):
        print(f"\nThe linear layers of a 1B Llama, {'with' if with_head else 'without'} the head")
        seconds, _ = timing.measure(steps, (with_head,), rounds, warm_up=2)
        timing.report(seconds, None, PRESETS[:1])


def with_torchao(model, config):
    model = frozen_copy(model)
    quantize_(model, config)
    return model


def on_int8_kernel(model):
    def forward(codes, scales, inputs):
        return torch._weight_int8pack_mm(inputs.flatten(0, -2), codes, scales).unflatten(0, inputs.shape[:-1])

    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = functools.partial(forward, layer.weight.qdata, layer.weight.scale.flatten().bfloat16())
    return model


def compiled(model):
    model.generation_config.cache_implementation = "static"
    eager = model.forward
    fast = torch.compile(eager, dynamic=False)

    @functools.wraps(eager)
    def forward(**inputs):
        return (fast if inputs["input_ids"].size(1) == 1 else eager)(**inputs)

    model.forward = forward
    return model


def generating(model, tokens):
    prompt = torch.arange(100, 100 + PROMPT)[None]
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "pad_token_id": 0}
    start = time.perf_counter()
    model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    return time.perf_counter() - start


def contenders(model, options):
    int8 = Int8WeightOnlyConfig()
    int4 = PrototypeInt4WeightOnlyConfig(group_size=128 if model.config.hidden_size % 128 == 0 else 64)
    models = {PLAIN: model, **{f"mezzo {preset}": prepared(model, preset) for preset in PRESETS}}
    models["torchao int8, on its kernel"] = on_int8_kernel(with_torchao(model, int8))
    models["torchao int4"] = with_torchao(model, int4)
    if options.compile:
        models["torchao int8, compiled"] = compiled(with_torchao(model, int8))
        models["torchao int4, compiled"] = compiled(with_torchao(model, int4))
    return models


def time_tokens(title, model, tokens, options):
    print(f"\n{title}: {tokens} tokens after a prompt of {PROMPT}")
    models = contenders(model, options)
    for each in models.values():
        generating(each, tokens if options.compile else 2)
    runs = {name: functools.partial(generating, each, tokens) for name, each in models.items()}
    with tempfile.TemporaryDirectory() as folder:
        if options.llama_cpp is None:
            print("llama.cpp is left out, since --llama-cpp is not given.")
        else:
            print(f"llama.cpp was built for {llama_cpp.instructions(options.llama_cpp)}.")
            source = Path(folder, "model.gguf")
            llama_cpp.write(model, source)
            for kind in ("Q8_0", "Q4_0"):
                file = llama_cpp.quantize(options.llama_cpp, source, kind)
                runs[f"llama.cpp {kind}"] = functools.partial(
                    llama_cpp.seconds, options.llama_cpp, file, PROMPT, tokens
                )
        seconds = {name: [] for name in runs}
        order = random.Random(0)
        for _ in range(options.rounds):
            for name in order.sample(list(runs), len(runs)):
                seconds[name].append(runs[name]() / tokens)
    timing.report(seconds, None, [PLAIN])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=["layers", "smol", "llama"], default=["layers", "smol", "llama"])
    parser.add_argument("--llama-cpp", type=Path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--compile", action="store_true", help="add torchao under torch.compile, which takes minutes")
    parser.add_argument("--depth", type=int, default=16, help="the Llama's blocks")
    parser.add_argument("--rounds", type=int, default=4)
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.get_num_threads()} threads")
    if "smol" in options.parts:
        time_tokens("SmolLM2-135M", AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16), 64, options)
    model = random_llama(options.depth) if {"layers", "llama"} & set(options.parts) else None
    if "layers" in options.parts:
        time_layers(model, 5 * options.rounds)
    if "llama" in options.parts:
        time_tokens("A 1B Llama", model, 32, options)


if __name__ == "__main__":
    main()
