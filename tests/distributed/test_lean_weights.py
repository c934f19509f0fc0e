"""The user's own arithmetic on lean weights on two ranks, against one process in fp32."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from mezzo import Runtime
from tests.distributed.support import assert_identical
from tests.support import flat, relative_error

RATE = 2**-11


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 15), nn.Linear(15, 3)).bfloat16().float()


def change(start, end):
    return flat(end.values()) - flat(start.values())


def in_state_dict(model):
    for tensor in model.state_dict().values():
        tensor.mul_(1 - RATE)


DECAYS = {
    "in place": lambda model: [p.mul_(1 - RATE) for p in model.parameters()],
    "data": lambda model: [p.data.mul_(1 - RATE) for p in model.parameters()],
    "copy": lambda model: [p.detach().copy_(p * (1 - RATE)) for p in model.parameters()],
    "lists": lambda model: torch._foreach_mul_(list(model.parameters()), 1 - RATE),
    "state dict": in_state_dict,
}


def decay(strategy, precision, name):
    rt = Runtime(precision, "cpu", strategy)
    model = rt.prepare(network())
    start = rt.full_state_dict(model)
    for _ in range(8):
        model(torch.ones(8)).sum().backward()
        with torch.no_grad():
            DECAYS[name](model)
    return change(start, rt.full_state_dict(model)), model[0].weight.dtype


@pytest.mark.parametrize("name", DECAYS)
@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_decay_by_hand_loses_nothing(on_ranks, strategy, precision, name):
    exact, _ = decay("single", "fp32", name)
    for found, dtype in on_ranks(2, decay, strategy, precision, name):
        assert relative_error(found, exact) < 1e-3
        assert dtype is torch.bfloat16


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad.sign(), alpha=2**-16)


def by_assignment(model):
    for weight in model.parameters():
        weight.data = weight.data - 2**-16 * weight.grad.sign()


def in_own_ddp(precision, by_optimizer):
    rt = Runtime(precision, "cpu", "single")
    model = rt.prepare(network(seed=dist.get_rank()))
    wrapper = DistributedDataParallel(model)
    optimizer = SignDescent(model.parameters())
    start = rt.full_state_dict(model)
    for _ in range(4):
        wrapper(torch.full((8,), 3.0 - 4 * dist.get_rank())).sum().backward()
        optimizer.step() if by_optimizer else by_assignment(model)
        model.zero_grad()
    return start, rt.full_state_dict(model)


@pytest.mark.parametrize(
    ("precision", "by_optimizer"), [("bf16-split", True), ("bf16-split", False), ("bf16-true", False)]
)
def test_the_users_own_ddp_goes_on_averaging(on_ranks, precision, by_optimizer):
    runs = on_ranks(2, in_own_ddp, precision, by_optimizer)
    assert_identical(runs[0][1], runs[1][1])
    assert relative_error(change(*runs[0]), change(*on_ranks(2, in_own_ddp, "fp32", by_optimizer)[0])) < 1e-3


def averaged_by_hand(precision):
    model = Runtime(precision, "cpu", "single").prepare(network(seed=dist.get_rank()))
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
        weight.data *= 1 - RATE * dist.get_rank()
        dist.all_reduce(weight.data)
        weight.data /= 2
    return change(network().state_dict(), model.state_dict())


@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
def test_weights_that_are_averaged_by_hand_lose_nothing(on_ranks, precision):
    for found in on_ranks(2, averaged_by_hand, precision):
        assert relative_error(found, -RATE / 2 * flat(network().parameters())) < 1e-3


def wrapped_and_gathered():
    torch.manual_seed(dist.get_rank())
    model = Runtime("bf16-split", "cpu", "single").prepare(nn.Linear(8, 8, bias=False))
    before = model.weight.detach().clone()
    DistributedDataParallel(model)
    gathered = [torch.zeros_like(model.weight) for _ in range(2)]
    dist.all_gather(gathered, model.weight.data)
    return before, gathered


def test_wrapping_copies_every_bit_of_rank_0s_weights(on_ranks):
    (first, gathered), _ = on_ranks(2, wrapped_and_gathered)
    assert torch.equal(gathered[0], first)
    assert torch.equal(gathered[1], first)
