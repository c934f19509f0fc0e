from pathlib import Path

import pytest
import torch
import transformers

from mezzo import Policy
from tests.cli.conftest import TEXT


def test_a_run_is_tuned_and_its_policy_samples_and_trains(train, cli):
    assert train().code == 0
    tuned = cli("tune", "run", "--precision", "bf16", "--tolerance", "0.002", "--gradients")
    assert tuned.code == 0
    assert "within the tolerance of 0.002" in tuned.out
    assert Policy.parse("policy.json").keep_fp32
    assert cli("sample", "run", "--precision", "policy.json", "--tokens", "4").code == 0
    assert train("--precision", "policy.json", out="again").code == 0
    assert cli("tune", "run", "--out", "run/policy.json").refused("belongs to the run")


def test_a_latent_run_is_tuned_on_its_own_latents(cli):
    assert cli("train", "unet", "--config", str(Path(__file__).parent.parent / "recipes/unet/tiny.toml")).code == 0
    assert "100.0% of the weights" in cli("tune", "runs/unet", "--tolerance", "0.2").out


@pytest.fixture
def pretrained(configure):
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([TEXT], vocab_size=280)
    sizes = {"vocab_size": len(tokenizer), "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        model.transformer.h[1].mlp.c_fc.weight *= 1e3
        model.transformer.h[1].mlp.c_proj.weight *= 1e5
    for part in (model, tokenizer):
        part.save_pretrained("model")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_transformers_model_in_a_folder(pretrained, cli, encoding):
    Path("sample.TXT").write_text(TEXT, encoding=encoding, newline="\r\n")
    result = cli("tune", "model", "--input", "sample.TXT", "--precision", "fp16-true", "--measure", "top")
    assert result.code == 0
    assert cli("tune", "model", "--input", "sample.TXT", "--out", "model/config.json").refused("no policy file")
    assert "h.1.mlp" in Policy.parse("policy.json").keep_fp32[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "give --input"),
        (["nowhere", "--input", "missing.txt"], "Cannot read the sample of input"),
        (["nowhere", "--precision", "bf17"], "Did you mean"),
        (["nowhere", "--out", "text.txt"], "--out takes"),
        (["nowhere", "--gradients", "--measure", "top"], "Leave one out"),
    ],
)
def test_bad_input(cli, arguments, message):
    assert cli("tune", *arguments).refused(message)
