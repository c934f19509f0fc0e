from pathlib import Path

import pytest


@pytest.fixture
def sample(cli, train):
    train()
    Path("text.txt").unlink()
    Path("run").rename("moved")
    return lambda *flags: cli("sample", "moved", "--tokens", "30", *flags)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_moved_run_samples_without_its_data(sample, precision):
    result = sample("--prompt", "12 green", "--precision", precision, "--out", "samples/a.txt")
    assert (result.code, result.out[:8], len(result.out)) == (0, "12 green", 8 + 30 + 1)
    assert Path("samples/a.txt").read_text() == result.out


def test_the_seed_decides_the_sample_unless_it_is_greedy(sample):
    assert sample("--seed", "1").out == sample("--seed", "1").out != sample("--seed", "2").out
    assert sample("--temperature", "0", "--seed", "1").out == sample("--top-k", "1", "--seed", "2").out


def test_bad_requests_are_one_line(sample, cli):
    assert sample("--prompt", "green Zébra").refused("no token for 'Z', 'é'")
    assert sample("--prompt", "\udcff").refused("UTF-8")
    assert sample("--temperature", "nan").refused("'temperature' must be")
    assert sample("--precision", "fp33").refused("Unknown precision")
    assert sample("--out", "moved/config.toml").refused("belongs to the run")
    assert sample("--out", "moved").refused("not a regular file")
    assert cli("sample", "run").refused("holds no run")
    Path("moved/checkpoint").rename("elsewhere")
    assert sample().refused("no checkpoint yet")
