"""A release of PyTorch that no longer reaches one of mezzo's hooks must raise. Each case imitates such a release."""

import subprocess
import sys

import pytest
import torch

import mezzo
from mezzo._torch import hooks

PROGRAM = """
import torch, torch.utils.checkpoint, mezzo
from torch.autograd.function import BackwardCFunction

plain_engine = torch.autograd.Variable._execution_engine
plain_frame = torch.utils.checkpoint._CheckpointFrame.__init__
plain_methods = {{name: method for name, method in vars(BackwardCFunction).items() if name.startswith("apply")}}
{before}
model = mezzo.Runtime("fp16", "cpu").prepare(torch.nn.Linear(2, 2))
{after}
torch.utils.checkpoint.checkpoint(model, torch.ones(2), use_reentrant=False).sum().backward()
"""
RELEASES = {
    "backward": (
        "torch.autograd._engine_run_backward = lambda *args, **kwargs: plain_engine.run_backward(*args, **kwargs)",
        "",
    ),
    "activation checkpointing": ("", "torch.utils.checkpoint._CheckpointFrame.__init__ = plain_frame"),
    "autograd.Function": ("", "[setattr(BackwardCFunction, *item) for item in plain_methods.items()]"),
    "an optimiser's step": ("torch.optim.Optimizer._patch_step_function = lambda self: None", ""),
    "GradScaler._unscale_grads_": ("del torch.amp.GradScaler._unscale_grads_", ""),
}


@pytest.mark.parametrize("hook", RELEASES)
def test_a_hook_that_is_not_honoured_raises(hook):
    before, after = RELEASES[hook]
    program = PROGRAM.format(before=before, after=after)
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert f"mezzo cannot hook into {hook}," in errors.splitlines()[-1]


def test_the_first_backward_pass_may_be_a_batch_of_gradients(monkeypatch):
    model = mezzo.Runtime("fp32", "cpu").prepare(torch.nn.Linear(2, 2))
    monkeypatch.setattr(hooks, "_reached", set())
    (rows,) = torch.autograd.grad(model(torch.ones(2)), model.bias, torch.eye(2), is_grads_batched=True)
    assert torch.equal(rows, torch.eye(2))
