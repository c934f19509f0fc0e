"""What int8 activations save and cost on pretrained language models: bytes, the gradient's error and a step's time.

python -m benchmarks.accuracy.int8_activations PATH/tinyshakespeare.txt

The bytes are those that the graph holds after the model's body, without its head. The error is that of the whole
gradient against fp32's, as a mean over the batches. A step is forward, backward and AdamW. Dropout is off.
"""

import argparse
import functools
import gc
import statistics
from pathlib import Path

import torch
import transformers

import mezzo
from benchmarks.common import timing
from benchmarks.memory.activations import kept_bytes

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
POLICIES = {"bf16-true": "bf16-true", "int8": mezzo.Policy.parse("bf16-true").replace(activations="int8")}


def load(name, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def loss_of(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


def body_bytes(model, tokens):
    return kept_bytes(functools.partial(model.base_model, use_cache=False), [tokens])


def gradient(model, tokens):
    return torch.autograd.grad(loss_of(model, tokens), list(model.parameters()))


def error(found, exact):
    squares = sum((ours.float() - theirs).square().sum() for ours, theirs in zip(found, exact, strict=True))
    return (squares / sum(part.square().sum() for part in exact)).sqrt().item()


def step(model, optimizer, tokens):
    loss = loss_of(model, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def compare(name, text, options):
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False, return_tensors="pt").input_ids[0]
    windows = tokens.unfold(0, options.context, options.context)
    batches = windows[:: len(windows) // options.batches][: options.batches, None].to(options.device)
    plain = body_bytes(load(name, torch.bfloat16).to(options.device), batches[0])
    runtimes = {key: mezzo.Runtime(policy, options.device) for key, policy in POLICIES.items()}
    models = {key: rt.prepare(load(name)) for key, rt in runtimes.items()}
    kept = {key: body_bytes(model, batches[0]) for key, model in models.items()}

    reference = load(name).to(options.device)
    errors = {key: [] for key in models}
    for batch in batches:
        exact = gradient(reference, batch)
        for key, model in models.items():
            errors[key].append(error(gradient(model, batch), exact))
    del reference, exact

    steps = {
        key: functools.partial(step, model, runtimes[key].prepare(torch.optim.AdamW(model.parameters(), 1e-5)))
        for key, model in models.items()
    }
    seconds, _ = timing.measure(steps, [batches[0]], options.rounds, warm_up=1)

    print(f"\n{name}, {options.context} tokens. Plain bf16 keeps {plain / 2**20:.1f} MiB.")
    print(f"{'':10}{'MiB':>8}{'of plain':>10}{'error':>9}{'ratio':>8}{'ms':>8}   time ratio (quartiles)")
    for key in models:
        mean = statistics.mean(errors[key])
        ratios = [ours / theirs for ours, theirs in zip(seconds[key], seconds["bf16-true"], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        print(
            f"{key:10}{kept[key] / 2**20:8.1f}{kept[key] / plain:10.3f}{mean:9.2%}"
            f"{mean / statistics.mean(errors['bf16-true']):8.2f}{1e3 * statistics.median(seconds[key]):8.0f}"
            f"   {middle:.3f} ({low:.3f} to {high:.3f})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--batches", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in options.models:
        compare(name, options.text.read_text(encoding="utf-8")[:200_000], options)
        gc.collect()


if __name__ == "__main__":
    main()
