"""Each example runs on a tiny model in a folder, so that no test needs a download."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from tests.integrations import tiny_trainers
from tests.integrations.accelerate_loop import isolated
from tests.integrations.tiny_diffusers import ddpm

EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_language_model_learns_and_continues_the_prompt(run, tmp_path):
    text = "The cat sat on the mat. " * 100
    (tmp_path / "text.txt").write_text(text)
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([text], vocab_size=280)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    arguments = "--model", tmp_path, "--text", tmp_path / "text.txt", "--prompt", "The cat"
    output = run("fine_tune_language_model.py", *arguments)
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)\nThe cat.", output, re.DOTALL).groups())
    assert after < before - 0.05


def test_the_text_pipeline_continues_the_prompt_in_half_the_memory(run, tmp_path):
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(["The cat sat on the mat."], vocab_size=280)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2)
    for part in (transformers.GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path)

    def size(precision):
        output = run("transformers_pipeline.py", "--model", tmp_path, "--prompt", "The cat", "--precision", precision)
        return int(re.search(r"([\d,]+) bytes.\nThe cat.", output, re.DOTALL)[1].replace(",", ""))

    assert size("bf16-true") == size("fp32") / 2


def test_the_packed_model_is_saved_small_and_continues_the_prompt(run, tmp_path):
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(["The cat sat on the mat."], vocab_size=280)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=64, n_layer=2, n_head=2, n_positions=32)
    for part in (transformers.GPT2LMHeadModel(config), tokenizer):
        part.save_pretrained(tmp_path)
    output = run("sample_packed.py", "--model", tmp_path, "--out", tmp_path / "packed", "--prompt", "The cat")
    sizes = re.search(r"from ([\d,]+) to ([\d,]+) bytes.\nThe cat.", output, re.DOTALL).groups()
    wide, packed = (int(size.replace(",", "")) for size in sizes)
    assert packed < wide / 5


def test_the_sft_trainer_learns_and_saves_for_transformers_alone(run, tmp_path):
    model = tiny_trainers.save_models(tmp_path) / "llama"
    with isolated():
        output = run("sft_trainer.py", "--model", model, "--out", tmp_path / "run")
    before, after = map(float, re.search(r"([\d.]+) -> ([\d.]+)", output).groups())
    assert after < before - 0.005
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run").dtype is torch.bfloat16


def test_the_accelerate_loop_learns_and_trains_on_from_its_save(run, tmp_path):
    def losses():
        with isolated():
            output = run("accelerate_loop.py", "--out", tmp_path / "run")
        return [float(loss) for loss in re.search(r"([\d.]+) -> ([\d.]+)", output).groups()]

    start, saved = losses()
    resumed, end = losses()
    assert end < resumed < (start + saved) / 2 < start - 0.1


def test_the_pipeline_draws_nearly_the_same_pictures_in_16_bits(run, tmp_path):
    ddpm()[0].save_pretrained(tmp_path)

    def pictures(precision):
        out = tmp_path / f"{precision}.png"
        run("sample_diffusers_pipeline.py", "--model", tmp_path, "--steps", 2, "--precision", precision, "--out", out)
        return np.asarray(Image.open(out), dtype=float)

    exact = pictures("fp32")
    assert exact.shape == (8, 4 * 8, 3)
    assert 0 < np.abs(pictures("bf16-true") - exact).mean() < exact.std() / 20


def test_lightning_gains_with_mezzos_bf16_weights_what_it_gains_in_fp32(run):
    exact, own, ours = map(float, re.findall(r"fell by (\S+)", run("lightning_trainer.py", "--steps", 64)))
    assert own < exact / 2
    assert ours == pytest.approx(exact, rel=0.15)
