"""A training step with AdamW under each peer and under mezzo, for a model that returns its loss."""

import contextlib
import sys

import torch

import mezzo


def device_of(model):
    return next(model.parameters()).device


def fused_adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def loop(model, optimizer, region=contextlib.nullcontext, backward=torch.Tensor.backward):
    def step(*batch):
        with region():
            loss = model(*batch)
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def bare_fp32(model):
    return loop(model, fused_adamw(model))


def autocast(model):
    return loop(model, fused_adamw(model), region=lambda: torch.autocast(device_of(model).type, torch.bfloat16))


def autocast_fp16(model):
    kind, optimizer = device_of(model).type, fused_adamw(model)
    scaler = torch.amp.GradScaler(kind)

    def step(*batch):
        with torch.autocast(kind, torch.float16):
            loss = model(*batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss

    return step


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(mixed_precision="bf16", cpu=device_of(model).type == "cpu")
    return loop(*accelerator.prepare(model, fused_adamw(model)), backward=accelerator.backward)


def fabric(model):
    from lightning_fabric import Fabric

    launcher = Fabric(accelerator=device_of(model).type, devices=1, precision="bf16-mixed")
    return loop(*launcher.setup(model, fused_adamw(model)), backward=launcher.backward)


def with_mezzo(precision, model, strategy="auto"):
    rt = mezzo.Runtime(precision, device=device_of(model), strategy=strategy)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    update = rt.updater(optimizer)

    def step(*batch):
        with rt.autocast():
            loss = model(*batch)
        # A skipped step would flatter the time, so it is repeated within it, while fp16's loss scale settles.
        if update(loss, weight=batch[-1].numel()).stepped:
            return loss
        return step(*batch) if rt.policy.scale_loss else sys.exit(f"{precision} skipped a step.")

    return step
