"""Choosing a strategy, and finding the job's other processes."""

import atexit
import datetime
import enum
import functools
import os
import secrets
import time
from typing import Any

import torch
import torch.distributed as dist

from mezzo.distributed.world import World
from mezzo.errors import UsageError, log, suggest

TIMEOUT = datetime.timedelta(minutes=10)
_POLL_SECONDS = 0.005
_EXIT_PAUSE_SECONDS = 0.2


class Strategy(enum.StrEnum):
    SINGLE = "single"
    DDP = "ddp"
    FSDP = "fsdp"

    @classmethod
    def parse(cls, text: object, ranks: int | None = None) -> "Strategy":
        name = str(text).strip().lower()
        names = ["auto", *map(str, cls)]
        if name not in names:
            raise UsageError(f"Unknown strategy {text!r}.{suggest(name, names)} Use one of {', '.join(names)}.")
        if name == "auto":
            return cls.DDP if (ranks or count_processes()) > 1 else cls.SINGLE
        return cls(name)


def count_processes() -> int:
    return dist.get_world_size() if _joined() else _from_launcher("WORLD_SIZE", 1)


def own_device(request: str | torch.device) -> str | torch.device:
    """Each process on a machine takes a GPU of its own, unless it names one."""
    if str(request).strip().lower() in ("auto", "cuda") and torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        index = _from_launcher("LOCAL_RANK", 0)
        present = torch.cuda.device_count()
        if present == 1 and "TORCHELASTIC_RUN_ID" not in os.environ:  # A scheduler may show each process one GPU.
            index = 0
        if index >= present:
            raise UsageError(f"This machine has {present} GPUs and more processes. Lower --nproc-per-node.")
        return torch.device("cuda", index)
    return "cpu" if str(request).strip().lower() == "auto" and torch.backends.mps.is_available() else request


def join(device: torch.device) -> World:
    """Use the default process group, and make it first if the script has not."""
    if not dist.is_available() or device.type == "mps":
        raise UsageError(f"This PyTorch cannot join processes on {device}. Use the cpu or cuda, or strategy='single'.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    pause_at_exit()
    if not _joined():
        _make_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo")
    if device.type == "cpu" and "cpu" not in dist.get_backend_config():
        raise UsageError(f"The process group's backend, {dist.get_backend()}, cannot serve the cpu. Use gloo.")
    world = World(dist.get_rank(), dist.get_world_size())
    if world.rank:
        log.addFilter(_leave_to_rank_0)
    return world


@functools.cache
def pause_at_exit() -> None:
    """gloo's threads need the GIL to free finished work, and abort the process if Python is finalising by then.

    They cannot be joined while anything holds their group, as DDP does, so they are given time instead.
    """
    atexit.register(time.sleep, _EXIT_PAUSE_SECONDS)


def _leave_to_rank_0(record: object) -> bool:
    return False


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _from_launcher(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise UsageError(f"The environment's {name} is {text!r}, not a number. Unset it, or start with torchrun.")
    return int(text)


def _make_group(backend: str) -> None:
    c10d: Any = dist
    store = c10d.HashStore()
    rank = 0
    size = count_processes()
    if size > 1:
        missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
        if missing:
            raise UsageError(
                f"WORLD_SIZE is {size}, but {missing[0]} is not set. Start the processes with torchrun, or pass "
                "strategy='single' to let each train alone."
            )
        store, rank, size = next(c10d.rendezvous("env://", timeout=TIMEOUT))
        store = c10d.PrefixStore(_agree_on_prefix(store, rank, size), store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    atexit.register(_leave)


def _agree_on_prefix(store: Any, rank: int, size: int) -> str:
    """torchrun's store outlives a restart, with the dead processes' addresses in it. So each attempt takes a new name.

    Its count of restarts would not do, since that can differ between machines.
    """
    token = f"mezzo/{secrets.token_hex(8)}"
    if rank:
        store.set(f"mezzo/asking/{rank}", token)
        prefix: str = store.get(token).decode()
        store.set(f"{prefix}/told/{rank}", "")
        return prefix
    deadline = time.monotonic() + TIMEOUT.total_seconds()
    waiting = list(range(1, size))
    while waiting := [other for other in waiting if not store.check([f"{token}/told/{other}"])]:
        if time.monotonic() > deadline:
            raise dist.DistStoreError(f"Rank {waiting[0]} did not join within {TIMEOUT}.")
        for other in waiting:  # The question may still be a dead process's, so it is read again.
            store.set(store.get(f"mezzo/asking/{other}").decode(), token)
        time.sleep(_POLL_SECONDS)
    return token


def _leave() -> None:
    if _joined():
        dist.destroy_process_group()
