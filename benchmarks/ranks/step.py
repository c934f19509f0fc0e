"""Time a GPT training step on several ranks under mezzo, hand-written DDP and FSDP2, and Fabric, interleaved.

torchrun --nproc-per-node 2 -m benchmarks.ranks.step --precision fp32
"""

import argparse
import contextlib
import functools
import logging

import torch
import torch.distributed as dist
from lightning_fabric import Fabric
from lightning_fabric.strategies import ModelParallelStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from benchmarks.common.loops import fused_adamw, loop, with_mezzo
from benchmarks.common.models import BATCH, Block, PlainGPT, plain_batch
from benchmarks.common.timing import measure, report

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def by_hand_ddp(precision, model):
    region = functools.partial(torch.autocast, "cpu", torch.bfloat16) if precision == "bf16" else contextlib.nullcontext
    return loop(DistributedDataParallel(model, gradient_as_bucket_view=True), fused_adamw(model), region)


def shard(precision, model, mesh):
    options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(DTYPES[precision], torch.float32)}
    for block in [module for module in model.modules() if isinstance(module, Block)]:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def by_hand_fsdp(precision, model):
    model = shard(precision, model, init_device_mesh("cpu", (dist.get_world_size(),)))
    return loop(model, fused_adamw(model))


BY_HAND = {"ddp": by_hand_ddp, "fsdp": by_hand_fsdp}


def fabric(strategy, precision, model):
    word = "bf16-mixed" if precision == "bf16" and strategy == "ddp" else "32-true"
    if strategy == "fsdp":
        strategy = ModelParallelStrategy(
            lambda module, mesh: shard(precision, module, mesh["data_parallel"]), dist.get_world_size(), 1
        )
    launcher = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy=strategy, precision=word)
    launcher.launch()
    model = launcher.setup_module(model)
    return loop(model, launcher.setup_optimizers(fused_adamw(model)), backward=launcher.backward)


def in_step(step):
    """A step ends when the last rank has finished it."""

    def waiting(*batch):
        loss = step(*batch)
        dist.barrier()
        return loss

    return waiting


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--precision", choices=DTYPES, default="fp32")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--strategies", nargs="+", choices=BY_HAND, default=list(BY_HAND))
    options = parser.parse_args()
    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    dist.init_process_group("gloo")
    for strategy in options.strategies:
        peers = {f"{strategy} by hand": BY_HAND[strategy], f"Fabric {strategy}": functools.partial(fabric, strategy)}
        steps = {}
        for name, setup in (peers | {f"mezzo {strategy}": functools.partial(with_mezzo, strategy=strategy)}).items():
            torch.manual_seed(0)
            steps[name] = in_step(setup(options.precision, PlainGPT()))
        warm_up = min(2, options.rounds // 2)
        results = measure(steps, plain_batch(BATCH // dist.get_world_size()), options.rounds, warm_up)
        if dist.get_rank() == 0:
            report(*results, peers)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
