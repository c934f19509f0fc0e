"""What would make a rank wait for its GPU."""

import torch
import torch.distributed as dist
from torch import nn

from mezzo import Runtime
from mezzo.distributed import ddp, replicas
from mezzo.distributed.world import ALONE, World
from tests.distributed.cluster import Cluster
from tests.distributed.support import Job
from tests.pretend_cuda.counters import waits


def test_running_statistics_are_merged_on_the_device(cuda):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(3)).to(cuda)
    model[1].running_mean += 3
    with waits() as places:
        replicas.merge_buffers([model], 0.5, ALONE)
    assert places == []
    assert [buffer.tolist() for buffer in model[1].buffers()] == [[1.5] * 3, [0.5] * 3, 0]


def used_in_each_round():
    """DDP copies this map from the device, and so waits, if it finds a zero in it."""
    maps = []
    live = []
    add_up = ddp._add_up

    def recording(state, bucket):
        maps.extend(used.tolist() for used in live)
        return add_up(state, bucket)

    ddp._add_up = recording
    try:
        job = Job("ddp")
        unused = job.model.unused.weight.clone()
        job.feed([(2, 2)])
        live.append(job.update._ranks._reducer._ddp.reducer._get_local_used_map())  # In the hook it would deadlock.
        job.feed([(2, 2)] * 2)
    finally:
        ddp._add_up = add_up
    assert torch.equal(job.model.unused.weight, unused)
    return maps


def test_ddp_finds_no_parameter_unused_though_the_model_has_one(on_ranks):
    for maps in on_ranks(2, used_in_each_round):
        assert [0 in used for used in maps] == [False, False]


def with_a_group_for_cuda_alone():
    dist.init_process_group("cuda:gloo")
    world = World(dist.get_rank(), 2)
    return world.gather(world.rank + 1), world.sum(torch.ones(1)).item()


def test_small_messages_stay_on_the_cpu_in_a_group_for_cuda_alone():
    cluster = Cluster(2)
    try:
        assert cluster.call(with_a_group_for_cuda_alone) == [([(1, 2)], 2)] * 2
    finally:
        cluster.stop()


def flattens_when_sharded():
    flattened = []

    class Recurrent(nn.RNN):
        def flatten_parameters(self):
            flattened.append(self)

    layer = Recurrent(4, 4)
    flattened.clear()
    Runtime("fp32", "cpu", "fsdp").prepare(layer)(torch.ones(2, 4))[0].sum().backward()
    return len(flattened)


def test_a_sharded_recurrent_layer_is_never_flattened(on_ranks):
    """On a GPU, that would fail on a shard, and take a gathered weight out of the memory that FSDP fills."""
    assert on_ranks(2, flattens_when_sharded) == [0, 0]
