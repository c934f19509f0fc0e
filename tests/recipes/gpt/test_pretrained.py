import json
import shutil
import sys

import numpy as np
import pytest
import torch

from mezzo import Runtime
from mezzo.cli import main
from mezzo.errors import UsageError
from mezzo.recipes.gpt import LanguageModelling, text
from mezzo.recipes.gpt.settings import GPTSettings

transformers = pytest.importorskip("transformers")

TEXT = "The cat sat  on the mat.\n\nThen the café shut. \n" * 30


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([TEXT], vocab_size=280)
    config = transformers.GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=16,
        n_embd=12,
        n_layer=2,
        n_head=3,
        bos_token_id=0,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config).eval()
    for parameter in model.parameters():  # Zero biases and unit gains would hide a swapped name.
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, model, tokenizer


@pytest.fixture
def values(original, tmp_path):
    (tmp_path / "a.txt").write_text(TEXT, encoding="utf-8")
    return {
        "pretrained": str(shutil.copytree(original[0], tmp_path / "gpt2")),
        "data": str(tmp_path / "a.txt"),
    }


def build(values, tmp_path):
    return LanguageModelling(GPTSettings.for_new_run(values), Runtime("fp32", "cpu"), tmp_path, None)


def test_logits_and_streamed_tokens_match_transformers(original, values, tmp_path, monkeypatch):
    _, theirs, tokenizer = original
    monkeypatch.setattr(text, "CHUNK_CHARACTERS", 23)
    task = build(values | {"context": 10}, tmp_path)
    tokens = np.concatenate([*task.corpus.train.chunks(), *task.corpus.held_out.chunks()])
    assert tokens.tolist() == tokenizer.encode(TEXT)
    batch = task.windows[0][:, :-1]
    torch.testing.assert_close(task.model(batch), theirs(batch).logits)


@pytest.mark.parametrize("setting", ["pretrained", "tokenizer"])
def test_a_run_outlives_its_source(values, tmp_path, capsys, setting):
    (tmp_path / "c.toml").write_text(f"{setting} = 'gpt2'\ndata = 'a.txt'\ncontext = 8\nlayers = 2")
    train = ["train", "gpt", "--out", str(tmp_path / "run")]
    assert main([*train, "--config", str(tmp_path / "c.toml"), "--steps", "1"]) == 0
    shutil.rmtree(values["pretrained"])
    assert main([*train, "--resume", "--steps", "2"]) == 0
    capsys.readouterr()
    assert main(["sample", str(tmp_path / "run"), "--prompt", "The cat", "--tokens", "3"]) == 0
    assert capsys.readouterr().out.startswith("The cat")


@pytest.mark.parametrize(
    ("extra", "edit", "message"),
    [
        ({"width": 24}, {}, "has width = 12, not 24"),
        ({"context": 17}, {}, "only 16 positions"),
        ({}, {"activation_function": "relu"}, "activation_function = 'relu'"),
        ({}, {"model_type": "bert"}, "model_type = 'bert'"),
        ({}, {"n_layer": 3}, r"lacks the weight h\.2"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(values, tmp_path, extra, edit, message):
    config = tmp_path / "gpt2" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | edit))
    with pytest.raises(UsageError, match=message):
        build(values | extra, tmp_path)


@pytest.mark.parametrize(("pattern", "message"), [("tokenizer*", "tokenizer"), ("*.safetensors", "Cannot load")])
def test_an_incomplete_folder_is_refused(values, tmp_path, pattern, message):
    for file in (tmp_path / "gpt2").glob(pattern):
        file.unlink()
    with pytest.raises(UsageError, match=message):
        build(values, tmp_path)


def test_the_missing_extra_is_named(values, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="'hf' extra: pip install \"transformers"):
        build(values, tmp_path)
