"""The processes that run one command."""

import os

import torch

from mezzo import Runtime
from mezzo.distributed import joining
from mezzo.distributed.world import ALONE, World
from mezzo.errors import UsageError


def everyone() -> World:
    return joining.join(torch.device("cpu")) if joining.count_processes() > 1 else ALONE


def runtime(precision: str, device: str, strategy: str) -> Runtime:
    rt = Runtime(precision, device, strategy)
    if rt.world_size != everyone().size:
        raise UsageError("With the strategy 'single', every process would write the same files. Use ddp or fsdp.")
    return rt


def may_restart() -> bool:
    """Whether torchrun repeats this command if it fails, so that one command has to both begin and continue a run."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"
