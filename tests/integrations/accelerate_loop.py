"""A tiny Llama in the loop that Accelerate's own guide gives, for one process or several."""

import os
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from mezzo import Runtime
from tests.support import flat

ORDERS = ("mezzo first", "accelerate first")
TOKENS = torch.randint(32, (32, 8), generator=torch.Generator().manual_seed(0))


def forget_settings():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextmanager
def isolated():
    with mock.patch.dict(os.environ):
        try:
            yield
        finally:
            forget_settings()


def llama():
    """Its weights are those of a bf16 checkpoint, so that every preset starts from the same ones."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2, use_cache=False))
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return model


def build(precision, order=ORDERS[0], mixed="no", device="cpu", lr=1e-3, batch=4, checkpointing=False, **settings):
    """With no `precision`, mezzo takes no part."""
    forget_settings()
    accelerator = Accelerator(
        cpu=str(device) == "cpu", mixed_precision=mixed, gradient_accumulation_steps=2, **settings
    )
    rt = precision and Runtime(precision, device)
    model = llama()
    if checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95 ** (1 / accelerator.num_processes))
    if rt and order == "mezzo first":
        rt.prepare(model, optimizer)
    objects = accelerator.prepare(model, optimizer, scheduler, DataLoader(TOKENS, batch_size=batch))
    if rt and order == "accelerate first":
        objects = rt.prepare(*objects)
    parts = dict(zip(("model", "optimizer", "scheduler", "loader"), objects, strict=True))
    return SimpleNamespace(accelerator=accelerator, rt=rt, **parts)


def train(run, factor=1.0):
    """One epoch, on the loss times `factor`. Returns each step's gradient norm."""
    norms = []
    for tokens in run.loader:
        with run.accelerator.accumulate(run.model):
            run.accelerator.backward(run.model(tokens, labels=tokens).loss * factor)
            if run.accelerator.sync_gradients:
                norms.append(run.accelerator.clip_grad_norm_(run.model.parameters(), 0.5).item())
            run.optimizer.step()
            run.scheduler.step()
            run.optimizer.zero_grad()
    return torch.tensor(norms)


def weights(run):
    return flat(run.accelerator.get_state_dict(run.model).values()).double().cpu()


def share_of_change(found, exact):
    """The weights' change, projected on fp32's."""
    start = flat(llama().state_dict().values())
    return ((found - start) @ (exact - start) / (exact - start).square().sum()).item()
