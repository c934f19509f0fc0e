"""Moving a model between devices with nothing else changed, and lending it to one for a stage."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mezzo._torch import hooks, tagging
from mezzo._torch.modules import convert_tensors
from mezzo.engine import weight_cache
from mezzo.engine.layers import record_in
from mezzo.engine.records import RECORD
from mezzo.engine.rules import Rules, Scope
from mezzo.errors import UsageError


@contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """What is on `device` already, such as a weight shared with an enclosing stage, stays there afterwards."""
    residents = {tensor for tensor in _tensors(model) if tensor.device == device}
    homes = {tensor.device for tensor in _tensors(model)} - {device}
    if not homes:
        yield
        return
    if len(homes) > 1 or torch.device("meta") in homes:
        raise UsageError(
            f"This {type(model).__name__} is on {' and '.join(sorted(map(str, homes)))}, so it has no one place to "
            "return to. Load its weights, and call rt.prepare(model, offload=True)."
        )
    try:
        move(model, device)  # Inside the `try`, since a full device fails half way.
        yield
    finally:
        move(model, homes.pop(), staying=residents)


def move(model: nn.Module, device: torch.device, staying: Collection[Tensor] = ()) -> None:
    """Unlike `model.to(device)`, this keeps a buffer that several modules share as one tensor."""
    gradients = [p.grad for p in model.parameters() if p in staying and p.grad is not None]
    places = {tensor: tensor for tensor in (*staying, *gradients)}
    buffers = set(model.buffers())
    records = {p: vars(p)[RECORD] for p in model.parameters() if RECORD in vars(p)}

    def place(tensor: Tensor) -> Tensor:
        moved = places[tensor] if tensor in places else tensor.to(device)
        if tensor in buffers:
            places[tensor] = moved
        return moved

    weight_cache.clear()  # An enclosing region would hold its 16-bit copies on the device.
    # Weights that were moved under inference mode could never be trained again.
    with torch.inference_mode(False), tagging.heeding():  # A remainder moves with its weight.
        convert_tensors(model, place)
    for parameter, record in records.items():  # PyTorch moves a quantised weight by swapping all its attributes.
        vars(parameter)[RECORD] = record


def follow_moves(model: nn.Module) -> None:
    """Have each part of a prepared model run under the rules of whichever device it is moved to."""
    _watch_moves()
    following: dict[Scope, Scope] = {}
    for record in filter(None, map(record_in, model.modules())):
        if record.scope.by_device is None:
            record.scope = following.setdefault(record.scope, dataclasses.replace(record.scope, by_device={}))
        _follow(record.module)


@functools.cache
def _watch_moves() -> None:
    hooks.after_conversion(_follow)


def _follow(module: nn.Module) -> None:
    record = record_in(module)
    scopes = None if record is None else record.scope.by_device
    if record is None or scopes is None:
        return
    rules = record.scope.rules
    scopes[rules.device_type] = record.scope
    devices = {tensor.device for tensor in _tensors(module)}
    if len(devices) != 1 or torch.device("meta") in devices:
        return
    device = devices.pop()
    if device.type not in scopes:
        moved = Rules(device, *rules.key[1:])
        scopes[device.type] = dataclasses.replace(record.scope, rules=moved)
    record.scope = scopes[device.type]


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())
