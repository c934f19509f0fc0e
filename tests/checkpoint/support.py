"""What the checkpoint tests share, the functions that run in child processes included."""

import json
import os
import signal
import sys
from collections import deque

import numpy as np
import torch
from torch import nn

from mezzo import Policy, checkpoint
from mezzo.checkpoint import manifest, tensor_files


def save(path, /, *, precision="fp32", models=(), options=None, **state):
    checkpoint.save(path, state, policy=Policy.parse(precision), models=models, options=options)


def load(path, /, *, precision="fp32", models=(), options=None, **state):
    return checkpoint.load(path, state, policy=Policy.parse(precision), models=models, options=options)


class Holder:
    """The least that has a state_dict."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def network(width=4):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 2))


def train(model, optimizer, steps=2):
    x = torch.linspace(-1, 1, 15).reshape(5, 3).sin().to(next(model.parameters()))

    def closure():
        optimizer.zero_grad()
        loss = (model(x) - 1).square().mean()
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def trained(width=4, **settings):
    model = network(width)
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    train(model, optimizer)
    return model, optimizer


def fingerprint(value):
    """A value that is equal only for states with the same types, order and bits."""
    if isinstance(value, torch.Tensor):
        if value.is_sparse:
            content = fingerprint((value._indices(), value._values(), value.is_coalesced()))
        else:
            dense = value.detach().to_dense().resolve_conj().resolve_neg().cpu()
            content = bytes(dense.clone(memory_format=torch.contiguous_format).untyped_storage())
        return value.dtype, value.layout, value.shape, content
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        extras = getattr(value, "default_factory", None), getattr(value, "_metadata", None)
        return type(value), [fingerprint(item) for item in value.items()], extras
    if isinstance(value, list | tuple | deque):
        return type(value), [fingerprint(item) for item in value], getattr(value, "maxlen", None)
    return type(value), value if isinstance(value, int | set | frozenset) else repr(value)


def states(*objects):
    return [fingerprint(item.state_dict()) for item in objects]


def read_manifest(folder):
    document = json.loads((folder / manifest.NAME).read_text())
    del document["sha256"]
    return document


def write_manifest(folder, document):
    """Write an edited manifest with a checksum that matches."""
    (folder / manifest.NAME).write_text(manifest.dumps(document))


def shard_files(folder):
    return sorted(folder.glob("mezzo-*.safetensors"))


def numbered(number):
    return {"number": number, **{name: torch.full((4096,), float(number)) for name in "ab"}}


def save_and_die(save_function, path, at_call):
    """Save over `path`, and be killed just before the `at_call`th operation that changes the disk."""
    tensor_files.SHARD_BYTES = 20_000
    calls = 0

    def count(frame, event, function):
        nonlocal calls
        if event == "c_call" and function.__name__ in ("write", "flush", "fsync", "replace", "unlink"):
            calls += not isinstance(function.__self__, str | bytes)
            if calls == at_call:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)
    save_function(path, numbered(2))
    sys.setprofile(None)


def save_with_mezzo(path, state):
    save(path, **state)


def save_with_torch(path, state):
    with path.open("wb") as file:
        torch.save(state, file)
        file.flush()
