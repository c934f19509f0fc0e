"""Train peft's LoRA on a frozen base in each format, and compare the held-out losses.

python -m benchmarks.learning.frozen_lora PATH/tinyshakespeare.txt

Every linear layer but the head gets an adapter. For a seed, every base has the same initial adapters and the same
batches, and each result is judged on the base that it trained on. NF4's values are written into the model, which then
runs under `bf16`. Its embedding table and head stay in bf16, as in QLoRA.
"""

import argparse
import gc
import statistics
from pathlib import Path

import peft
import torch
import transformers

import mezzo
from benchmarks.common import nf4
from benchmarks.learning.fine_tune import BATCH, CONTEXT, Pretrained, read_windows
from mezzo.recipes.gpt.objective import next_token_loss

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRESET_OF_BASE = {"bf16": "bf16", "int8": "int8", "int4": "int4", "nf4-64": "bf16"}


def train(base, windows, seed, options):
    model = Pretrained(options.model)
    if base == "nf4-64":
        nf4.round_layers(model.inner)
    torch.manual_seed(seed)
    batches = torch.randint(len(windows), (options.steps, BATCH))
    adapter = peft.LoraConfig(r=options.rank, lora_alpha=2 * options.rank, target_modules="all-linear")
    model.inner = peft.get_peft_model(model.inner, adapter).eval()
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, options.rate, weight_decay=0)
    model, optimizer = mezzo.Runtime(PRESET_OF_BASE[base], "cpu").prepare(model, optimizer)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, options.steps)
    for batch in batches:
        next_token_loss(model, windows[batch])[0].backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


@torch.no_grad()
def held_out_loss(model, windows):
    return sum(len(batch) * next_token_loss(model, batch)[0].item() for batch in windows.split(BATCH)) / len(windows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--bases", nargs="+", choices=PRESET_OF_BASE, default=list(PRESET_OF_BASE))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rate", type=float, default=1e-3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    windows, held_out = read_windows(options.model, options.text)
    untouched = held_out_loss(Pretrained(options.model), held_out)
    print(f"{options.model} starts at a held-out loss of {untouched:.4f} in fp32, on {len(held_out) * CONTEXT} tokens.")
    print(f"Rank {options.rank}, {options.steps} steps of {BATCH} x {CONTEXT} tokens.")
    print(f"{'':10}{'held-out loss':>15}{f'over {options.bases[0]}':>12}   each seed")
    means = []
    for base in options.bases:
        losses = []
        for seed in options.seeds:
            losses.append(held_out_loss(train(base, windows, seed, options), held_out))
            gc.collect()  # A prepared model is in a reference cycle.
        means.append(statistics.fmean(losses))
        each = " ".join(f"{loss:.4f}" for loss in losses)
        print(f"{base:10}{means[-1]:15.4f}{means[-1] / means[0] - 1:+12.2%}   {each}", flush=True)


if __name__ == "__main__":
    main()
