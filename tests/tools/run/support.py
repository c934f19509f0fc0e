"""The body of a `with launched():` block stands for a script."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from mezzo.tools.run.table import Launch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

each_precision = pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", FP32), ("bf16", BF16), ("fp16", FP16)], ids=["fp32", "bf16", "fp16"]
)
old_spellings = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@contextlib.contextmanager
def launched(precision=None):
    launch = Launch("cpu", precision)
    with launch.applied():
        yield launch


def matmul_dtype(trains=True):
    return (torch.ones(2, 8) @ torch.ones(8, 2, requires_grad=trains)).dtype


def loss_of(model, seed=0):
    x = torch.randn(8, 8, generator=torch.Generator().manual_seed(seed))
    return F.mse_loss(model(x).float(), x[:, :4])


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model, seed).backward()
        optimizer.step()


def gradient_of(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters()])
