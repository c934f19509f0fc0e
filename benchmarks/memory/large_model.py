"""Train a Llama of 2B parameters in the least memory, and compare the process's peak with the prediction.

The model is built on the meta device and filled from files of random weights. It trains in `bf16-minimal` with AdamW,
released gradients, clipping, checkpointing and no logits. The peak is Linux's, from before the model is built, above
a baseline taken after training a tiny one. The same settings are then predicted for Llama 7B on CUDA.
"""

import argparse
import functools
import gc
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

import mezzo
from benchmarks.common import memory
from mezzo.tools.compare.running import warm_up

PRECISION = "bf16-minimal"
CLIP_NORM = 1.0
LARGE = LlamaConfig(hidden_size=2560, intermediate_size=6912, num_hidden_layers=24, num_attention_heads=20)
TINY = LlamaConfig(hidden_size=256, intermediate_size=512, num_hidden_layers=1, num_attention_heads=2, vocab_size=4096)


def build(config):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.activation_checkpointing_enable()
    return model.train()


def loss(context, model, batch_size):
    # Few distinct tokens, so that the loss can fall within a few steps.
    tokens = torch.randint(256, (batch_size, context))
    return model(tokens, labels=tokens, use_cache=False).loss


def write_weights(config, folder):
    folder.mkdir()
    for number, (name, like) in enumerate(build(config).state_dict().items()):
        value = torch.randn(like.shape) * config.initializer_range if like.ndim > 1 else torch.ones(like.shape)
        save_file({name: value.bfloat16()}, folder / f"{number}.safetensors")


def train(config, weights, context, steps):
    rt = mezzo.Runtime(PRECISION, "cpu")
    model = build(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
    rt.prepare(model, optimizer, weights=weights, logits=False)
    update = rt.updater(optimizer, clip_norm=CLIP_NORM, release_gradients=True)
    losses = []
    for _ in range(steps):
        value = loss(context, model, 1)
        if not update(value).stepped:
            raise RuntimeError("A step was skipped, which may leave the optimiser without its state.")
        losses.append(value.item())
    return losses


def measure(folder, context, steps):
    torch.manual_seed(0)
    train(TINY, folder / "tiny", context, steps=2)
    warm_up(mezzo.Policy.parse(PRECISION), torch.device("cpu"))
    gc.collect()
    baseline = memory.start_watching()
    start = time.perf_counter()
    losses = train(LARGE, folder / "large", context, steps)
    return baseline, memory.peak(), losses, time.perf_counter() - start


def predict(config, context, device):
    settings = {"precision": PRECISION, "clip_norm": CLIP_NORM, "release_gradients": True, "logits": False}
    model = build(config)
    prediction = mezzo.predict_memory(model, functools.partial(loss, context), device=device, **settings)
    print(f"\n{context:,} tokens on {device}\n{prediction}", flush=True)
    return prediction[PRECISION].peak, model.num_parameters()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()

    predicted, parameters = predict(LARGE, options.context, "cpu")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_weights(TINY, folder / "tiny")
        write_weights(LARGE, folder / "large")
        baseline, peak, losses, seconds = memory.in_new_process(measure, folder, options.context, options.steps)
    print(f"Losses {', '.join(f'{value:.3f}' for value in losses)}, in {seconds:.0f} s with loading")
    for name, size in {"above the baseline": peak - baseline, "the whole process": peak}.items():
        figures = f"{size / 2**30:.2f} GiB, {size / parameters:.2f} bytes per parameter"
        print(f"Resident, {name}: {figures}, {size / predicted - 1:+.1%} from the prediction")
    predict(LlamaConfig(), 2048, "cuda")


if __name__ == "__main__":
    main()
