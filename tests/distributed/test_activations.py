"""int8 activations on two ranks, against one process."""

import pytest
import torch
from torch import nn

from mezzo import Policy, Runtime
from tests.support import OpLog, flat, relative_error


def step(strategy, preset):
    torch.manual_seed(0)
    rt = Runtime(Policy.parse(preset).replace(activations="int8"), "cpu", strategy)
    blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(9, 64), *blocks)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    start = flat(rt.full_state_dict(model).values())
    with OpLog() as log:
        loss = model(torch.arange(80) % 9).square().mean()
    loss.backward()
    optimizer.step()
    return flat(rt.full_state_dict(model).values()) - start, len(log.dtypes("to_int8"))


@pytest.mark.parametrize("preset", ["bf16", "bf16-split"])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_same_activations_are_packed_and_no_gathered_weight(on_ranks, strategy, preset):
    expected, count = step("single", preset)
    assert count == 8
    for found, packed in on_ranks(2, step, strategy, preset):
        assert packed == count
        assert relative_error(found, expected) < 2e-3
