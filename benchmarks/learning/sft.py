"""Fine-tune SmolLM2-135M-Instruct with TRL's SFTTrainer: in fp32, with the trainer's defaults, and with one more line.

The gain is the fall in held-out loss, of the saved model loaded in fp32 without mezzo. Each contender has a process of
its own, for its peak resident memory, and the processes take turns step by step, for the time.

python -m benchmarks.learning.sft PATH/tinyshakespeare.txt
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers
import trl

import mezzo
from benchmarks.common import memory

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 128
BATCH = 4
HELD_OUT_WINDOWS = 32
# The dtype in which the model is loaded, and the trainer's flags. Any other name is a preset, on top of "defaults".
PEERS = {
    "fp32": (torch.float32, {"bf16": False}),
    "defaults": ("auto", {}),
    "fp32-weights": (torch.float32, {}),
}


class Turns(transformers.TrainerCallback):
    """Takes a step when it is told to, and answers with the seconds."""

    def __init__(self, pipe):
        self.pipe = pipe

    def on_train_begin(self, *_, **__):
        self.pipe.send(None)

    def on_step_begin(self, *_, **__):
        self.pipe.recv()
        self.started = time.perf_counter()

    def on_step_end(self, *_, **__):
        self.pipe.send(time.perf_counter() - self.started)


def fine_tune(name, windows, options, folder, pipe):
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    dtype, flags = PEERS.get(name, PEERS["defaults"])
    data = datasets.Dataset.from_dict({"input_ids": windows})
    args = trl.SFTConfig(
        folder,
        max_steps=options.steps,
        learning_rate=options.rate,
        per_device_train_batch_size=BATCH,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
        **flags,
    )
    make_trainer = trl.SFTTrainer  # It is imported on first use.
    before = memory.start_watching()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype)
    trainer = make_trainer(model, args, train_dataset=data, callbacks=[Turns(pipe)])
    trainer.remove_callback(transformers.ProgressCallback)
    if name not in PEERS:
        mezzo.Runtime(name).prepare(trainer)
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else memory.peak() - before
    pipe.recv()  # The others may still be timing a step.
    trainer.save_model()
    pipe.send(peak)


def read_windows(path):
    """The first nine tenths of the text for training, and windows spread evenly over the rest."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokens = torch.tensor(tokenizer(path.read_text(encoding="utf-8"), verbose=False).input_ids)
    windows = tokens.unfold(0, CONTEXT, CONTEXT)
    train, rest = windows.tensor_split([len(windows) * 9 // 10])
    return train, rest[:: max(1, len(rest) // HELD_OUT_WINDOWS)][:HELD_OUT_WINDOWS]


@torch.no_grad()
def held_out_loss(source, windows):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    return statistics.fmean(model(window[None], labels=window[None]).loss.item() for window in windows)


def ask(pipe):
    pipe.send(None)
    return pipe.recv()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the text to fine-tune on")
    parser.add_argument("--contenders", nargs="*", default=["fp32-weights", "bf16-true", "bf16-compact"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rate", type=float, default=2e-5, help="by default the trainer's own")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    train, held_out = read_windows(options.data)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    spawn = multiprocessing.get_context("spawn")
    names = ["fp32", "defaults", *options.contenders]
    with tempfile.TemporaryDirectory() as folder:
        pipes = {}
        for name in names:
            pipes[name], theirs = spawn.Pipe()
            arguments = name, train.tolist(), options, f"{folder}/{name}", theirs
            spawn.Process(target=fine_tune, args=arguments, daemon=True).start()
            theirs.close()
        for pipe in pipes.values():
            pipe.recv()
        rounds = [{name: ask(pipe) for name, pipe in pipes.items()} for _ in range(options.steps)]
        peaks = {name: ask(pipe) for name, pipe in pipes.items()}
        untouched = held_out_loss(MODEL, held_out)
        gains = {name: untouched - held_out_loss(f"{folder}/{name}", held_out) for name in names}

    seconds = {name: sum(times[name] for times in rounds) for name in names}
    print(f"{MODEL} starts at a held-out loss of {untouched:.4f}. TRL {trl.__version__}.")
    print(f"{'':14}{'gain':>8}{'of fp32':>9}{'peak MiB':>10}{'of defaults':>13}{'seconds':>9}{'of defaults':>13}")
    for name in names:
        print(
            f"{name:14}{gains[name]:8.4f}{gains[name] / gains['fp32']:9.1%}"
            f"{peaks[name] / 2**20:10.0f}{peaks[name] / peaks['defaults']:12.2f}x"
            f"{seconds[name]:9.1f}{seconds[name] / seconds['defaults']:12.2f}x"
        )


if __name__ == "__main__":
    main()
