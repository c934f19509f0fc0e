"""The user's own backward, clipping and step on two ranks, against one process."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from mezzo import MezzoError, Runtime
from mezzo.engine.shards import held
from tests.distributed.support import STRATEGIES, Network, assert_identical, change_error
from tests.support import flat, relative_error, small_network

# In bf16-true, each shard draws rounding noise of its own.
PRECISIONS = {"fp32": 1e-5, "bf16": 2**-5, "fp16": 2**-8, "bf16-split": 2**-5, "bf16-true": 0.45}


def own_half(rt, number):
    tokens = torch.randint(23, (8,), generator=torch.Generator().manual_seed(number))
    return tokens.chunk(rt.world_size)[rt.rank]


def loss_of(model, tokens):
    return nn.functional.cross_entropy(model(tokens), (3 * tokens + 1) % 23)


def train(strategy, precision, pauses=False, wraps=False, poisoned=None):
    rt = Runtime(precision, "cpu", strategy)
    torch.manual_seed(0)
    model = Network()
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.8, momentum=0.9))
    runner = DistributedDataParallel(model, find_unused_parameters=True) if wraps else model
    before = rt.full_state_dict(model)
    norms = []
    for step in range(3):
        for part in range(3):
            with rt.no_sync(runner) if pauses and part < 2 else nullcontext():
                factor = math.nan if (step, rt.rank) == (poisoned, rt.world_size - 1) else 1 / 24  # No overflow.
                (loss_of(runner, own_half(rt, 3 * step + part)) * factor).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.06).item())
        optimizer.step()
        optimizer.zero_grad()
    return before, rt.full_state_dict(model), norms


@pytest.mark.parametrize("pauses", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize(("strategy", "wraps"), [("ddp", False), ("fsdp", False), ("ddp", True)])
def test_a_plain_loop_gives_one_processs_result(on_ranks, strategy, wraps, precision, pauses):
    reference = train("single", precision)
    runs = on_ranks(2, train, strategy, precision, pauses, wraps)
    assert_identical(runs[0][1], runs[1][1])
    assert runs[0][2] == runs[1][2] == pytest.approx(reference[2], rel=min(PRECISIONS[precision], 2**-4))
    assert change_error(runs[0], reference) < PRECISIONS[precision]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_bad_batch_on_one_rank_skips_the_step_on_all(on_ranks, strategy, precision):
    runs = on_ranks(2, train, strategy, precision, poisoned=1)
    assert_identical(runs[0][1], runs[1][1])
    assert change_error(runs[0], train("single", precision, poisoned=1)) < PRECISIONS[precision]


def gradients_after_each_pass(precision):
    rt = Runtime(precision, "cpu", "ddp")
    layer = rt.prepare(nn.Linear(1, 1, bias=False))
    seen = []
    for is_paused in (False, True, True, False):
        with rt.no_sync(layer) if is_paused else nullcontext():
            layer(torch.full((1,), 1.0 + 2 * rt.rank)).sum().backward()
        seen.append(layer.weight.grad.item())
    return seen


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
def test_grad_is_the_mean_after_backward_but_inside_no_sync(on_ranks, precision):
    assert on_ranks(2, gradients_after_each_pass, precision) == [[2, 3, 4, 8], [2, 5, 8, 8]]


def step_after_paused_passes():
    rt = Runtime("bf16", "cpu", "ddp")
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    layer, optimizer = rt.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1))
    with rt.no_sync(layer):
        layer(torch.full((1,), 1.0 + 2 * rt.rank)).sum().backward()
    optimizer.step()
    return layer.weight.item()


def test_a_step_reduces_what_no_sync_has_left(on_ranks):
    assert on_ranks(2, step_after_paused_passes) == [-2, -2]


def under_own_ddp(precision, averages, wraps_first):
    """Its hook either averages as usual or sends nothing, and then nobody else may."""
    rt = Runtime(precision, "cpu", "ddp")
    torch.manual_seed(0)
    model = small_network()
    wrapper = DistributedDataParallel(model if wraps_first else rt.prepare(model))

    def keep(state, bucket):
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    wrapper.register_comm_hook(dist.group.WORLD, allreduce_hook if averages else keep)
    if wraps_first:
        rt.prepare(model)
    wrapper(torch.full((2, 8), 1.0 - 2 * rt.rank)).square().mean().backward()
    return flat(parameter.grad for parameter in model.parameters())


@pytest.mark.parametrize("wraps_first", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
def test_under_the_users_own_ddp_mezzo_reduces_nothing(on_ranks, precision, wraps_first):
    own = on_ranks(2, under_own_ddp, precision, averages=False, wraps_first=wraps_first)
    assert relative_error(*own) > 0.5
    for mean in on_ranks(2, under_own_ddp, precision, averages=True, wraps_first=wraps_first):
        assert relative_error(mean, (own[0].float() + own[1].float()) / 2) < 2**-7


def wrap_then_prepare(strategy, **settings):
    rt = Runtime("bf16-true", "cpu", strategy)
    wrapper = DistributedDataParallel(small_network(), **settings)
    try:
        rt.prepare(wrapper)
    except MezzoError as error:
        return str(error)
    for _ in range(3):  # DDP rearranges its buckets after the first pass.
        wrapper.zero_grad()
        wrapper(torch.full((2, 8), 1.0 - 2 * rt.rank)).square().mean().backward()
    return flat(parameter.grad for parameter in wrapper.parameters())


@pytest.mark.parametrize("setting", ["static_graph", "find_unused_parameters", "gradient_as_bucket_view"])
def test_a_wrapper_that_came_first_follows_the_weights_to_bf16(on_ranks, setting):
    expected, _ = on_ranks(2, under_own_ddp, "bf16-true", averages=True, wraps_first=False)
    for mean in on_ranks(2, wrap_then_prepare, "ddp", **{setting: True}):
        assert torch.equal(mean, expected)


def test_a_model_in_a_wrapper_is_not_sharded(on_ranks):
    assert "cannot be sharded" in on_ranks(2, wrap_then_prepare, "fsdp")[0]


def by_hand(strategy, pauses):
    """300 micro-batches on a million weights, then clipping, with no optimiser."""
    rt = Runtime("bf16-true", "cpu", strategy)
    layer = rt.prepare(nn.Linear(1024, 1024, bias=False))
    for number in range(300 if pauses else 3):
        with rt.no_sync(layer) if pauses and number < 299 else nullcontext():
            layer(torch.full((1024,), 1.0 + 2 * rt.rank)).sum().backward()
    total = held(layer.weight.grad).unique().tolist()
    nn.utils.clip_grad_norm_(layer.parameters(), 1.0)
    return total, held(layer.weight.grad).max().item(), layer.weight.dtype


@pytest.mark.parametrize(("strategy", "pauses", "total"), [("ddp", True, 600), ("ddp", False, 6), ("fsdp", False, 6)])
def test_a_million_gradients_are_summed_and_clipped_as_one_process_would(on_ranks, strategy, pauses, total):
    assert on_ranks(2, by_hand, strategy, pauses) == [([total], pytest.approx(2**-10, rel=2**-7), torch.bfloat16)] * 2
