"""Run the doctor on real models and on the recipes, where it should be silent, and on one where it should not.

python -m benchmarks.doctor.models models    # three pretrained models, trained under plain autocast
python -m benchmarks.doctor.models recipes   # each recipe in each preset, trained and sampled
python -m benchmarks.doctor.models t5        # flan-t5-small after .half()
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images

import mezzo
from benchmarks.common.memory import in_new_process
from mezzo.cli import main as command_line
from mezzo.policy import PRESETS
from mezzo.recipes import RECIPES

TEXT = (Path(__file__).parents[2] / "docs" / "guide.md").read_text()


def tokens(name, step, count=32):
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT[400 * step :][:1200], return_tensors="pt").input_ids
    return ids[:, : 2 * count].view(2, count)


def causal_batch(name, step):
    ids = tokens(name, step)
    return {"input_ids": ids, "labels": ids}


def masked_batch(name, step):
    ids, attended = tokens(name, step), torch.ones(2, 32, dtype=torch.long)
    attended[1, -8:] = 0
    hidden = (torch.rand(ids.shape) < 0.15) & attended.bool()
    mask = transformers.AutoTokenizer.from_pretrained(name).mask_token_id
    return {"input_ids": ids.masked_fill(hidden, mask), "labels": ids.where(hidden, -100), "attention_mask": attended}


def image_batch(name, step):
    photos = torch.stack([torch.tensor(photo) for photo in load_sample_images().images]).permute(0, 3, 1, 2)
    crops = photos[..., 20 * step :][..., :427] / 127.5 - 1
    return {"pixel_values": F.interpolate(crops, 128, mode="area"), "labels": torch.tensor([698, 985])}


MODELS = {
    "distilbert/distilgpt2": (transformers.AutoModelForCausalLM, causal_batch),
    "google-bert/bert-base-uncased": (transformers.AutoModelForMaskedLM, masked_batch),
    "microsoft/resnet-50": (transformers.AutoModelForImageClassification, image_batch),
}


def train_model(name, dtype, steps):
    torch.manual_seed(0)
    kind, batch = MODELS[name]
    with mezzo.diagnose(steps=steps, quiet=True) as report:
        model = kind.from_pretrained(name).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
        scaler = torch.amp.GradScaler("cpu", enabled=dtype is torch.float16)
        for step in range(steps + 16):  # The scaler skips its first few.
            with torch.autocast("cpu", dtype):
                loss = model(**batch(name, step % 10)).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return summary(report)


def short_run(recipe, steps):
    """The default model and data, with fewer steps and a smaller evaluation."""
    latent = {"autoencoder_steps": steps, "eval_samples": 8}
    own = {"gpt": {}, "masked-diffusion": {"eval_quizzes": 16}}.get(recipe, latent)
    return "".join(f"{name} = {value}\n" for name, value in ({"steps": steps, "warmup_steps": 2} | own).items())


def run_recipe(recipe, precision, config):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trained_in = "fp32" if precision == "fp16-true" else precision
        with mezzo.diagnose(quiet=True) as report:
            codes = [command_line(["train", recipe, "--out", folder, "--precision", trained_in, "--config", config])]
            codes.append(
                command_line(["sample", folder, "--precision", precision, *["--tokens=32"] * (recipe == "gpt")])
            )
    return summary(report) if not any(codes) else f"FAILED with {codes}"


def half_t5(name="google/flan-t5-small"):
    with mezzo.diagnose(quiet=True) as report, torch.no_grad():
        encoder = transformers.T5EncoderModel.from_pretrained(name).half()
        encoder(tokens(name, 0))
    return str(report)


def summary(report):
    text = str(report)
    return text if report.faults or "Could not examine" in text else text.rpartition("\n")[2]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("models", "recipes", "t5"))
    parser.add_argument("--only", nargs="*", help="models, recipes, dtypes or presets")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    def chosen(names):
        return [name for name in names if name in (options.only or ())] or list(names)

    if options.what == "t5":
        print(half_t5())
    for name in chosen(MODELS) if options.what == "models" else ():
        for dtype in chosen(("bfloat16", "float16")):
            print(
                f"{name} in {dtype}:",
                in_new_process(train_model, name, getattr(torch, dtype), options.steps),
                flush=True,
            )
    for recipe in chosen(RECIPES) if options.what == "recipes" else ():
        with tempfile.NamedTemporaryFile("w", suffix=".toml") as config:
            config.write(short_run(recipe, options.steps))
            config.flush()
            for precision in chosen([name for name, row in PRESETS.items() if not (row.candidates or row.frozen)]):
                print(f"{recipe} in {precision}:", run_recipe(recipe, precision, config.name), flush=True)


if __name__ == "__main__":
    main()
