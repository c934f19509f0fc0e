"""Reading a run's folder as a user's script would."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file


def _strict(text):
    return json.loads(text, parse_constant=lambda name: 1 / 0)  # NaN and Infinity are not JSON.


def metrics(run):
    return [_strict(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def summary(run):
    return _strict(Path(run, "summary.json").read_text())


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def assert_same_run(a, b):
    assert metrics(a) == metrics(b)
    assert summary(a) | {"seconds": 0} == summary(b) | {"seconds": 0}
    (shard_a,), (shard_b,) = (Path(run, "checkpoint").glob("*.safetensors") for run in (a, b))
    torch.testing.assert_close(load_file(shard_a), load_file(shard_b), rtol=0, atol=0)
