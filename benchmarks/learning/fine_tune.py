"""Fine-tune a language model at a small rate, and compare each contender's gain with fp32's.

The gain is the fall in held-out loss from the untouched model. Every contender's final weights are evaluated in
fp32, so that it measures what was learned, and not how the result was computed.

python -m benchmarks.learning.fine_tune PATH/tinyshakespeare.txt --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import gc
import statistics
import time
from pathlib import Path

import torch
import transformers
from torch import nn

from benchmarks.common import contenders
from mezzo.recipes.gpt.objective import next_token_loss

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCH, HELD_OUT_WINDOWS = 64, 4, 64


class Pretrained(nn.Module):
    """From tokens to their loss, with dropout off so that every contender descends the same function."""

    def __init__(self, source):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).eval()

    def forward(self, tokens, targets_BT):
        return nn.functional.cross_entropy(
            self.inner(tokens, use_cache=False).logits.flatten(0, 1), targets_BT.flatten()
        )


def read_windows(source, path):
    """The first nine tenths of the text for training, and windows spread evenly over the rest."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
    if len(tokens) < (least := 10 * BATCH * (CONTEXT + 1)):
        raise SystemExit(f"{path} has {len(tokens)} tokens. Use a text of at least {least}.")
    windows = tokens.unfold(0, CONTEXT + 1, CONTEXT + 1)
    train, rest = windows.tensor_split([len(windows) * 9 // 10])
    return train, rest[:: max(1, len(rest) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS]


@torch.no_grad()
def held_out_loss(source, windows, weights=None):
    model = Pretrained(source)
    if weights is not None:
        model.load_state_dict(weights)
    return statistics.fmean(next_token_loss(model, window[None])[0].item() for window in windows)


def fine_tune(name, source, windows, seed, steps, rate):
    torch.manual_seed(seed)
    batches = torch.randint(len(windows), (steps, BATCH))
    model = Pretrained(source)
    training = contenders.set_up(name, model, torch.optim.AdamW(model.parameters(), lr=rate), clip_norm=1.0)
    for batch in batches:
        training.step(lambda model, batch: next_token_loss(model, windows[batch])[0], batch)
    return training.weights()


def main():
    parser = contenders.argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="the text to fine-tune on")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rate", type=float, default=1e-5)
    parser.add_argument("--fp32-gain", type=float, help="fp32's gain on these seeds, if it was run separately")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    train, held_out = read_windows(options.model, options.data)
    untouched = held_out_loss(options.model, held_out)

    def run(name, seed):
        weights = fine_tune(name, options.model, train, seed, options.steps, options.rate)
        gc.collect()  # A prepared model is in a reference cycle, and holds a gigabyte.
        return held_out_loss(options.model, held_out, weights)

    def row(name):
        started = time.perf_counter()
        loss = statistics.fmean(run(name, seed) for seed in options.seeds)
        seconds, gain = (time.perf_counter() - started) / len(options.seeds), untouched - loss
        if name == "fp32":
            options.fp32_gain = gain
        share = f"{gain / options.fp32_gain:.1%}" if options.fp32_gain else ""
        return f"{loss:15.4f}{gain:9.4f}{share:>15}{seconds:15.0f}"

    print(f"{options.model} starts at a held-out loss of {untouched:.4f}.")
    header = f"{'held-out loss':>15}{'gain':>9}{'share of fp32':>15}{'seconds a run':>15}"
    contenders.print_rows(header, options.contenders, row)


if __name__ == "__main__":
    main()
