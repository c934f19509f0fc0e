"""Things that training scripts do, which must give one process's result on two ranks or be refused."""

import gc

import pytest
import torch
from torch import nn

from mezzo import MezzoError, Runtime
from tests.distributed.support import STRATEGIES, Block, Job, assert_identical, sgd
from tests.support import Call


def own_half(rt, batch):
    return batch.chunk(rt.world_size)[rt.rank]


def channels_last_and_fused(rt):
    model = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, fused=True))
    rt.updater(optimizer)(model(own_half(rt, torch.randn(4, 3, 5, 5))).square().mean())
    return model


def returning_a_distribution(rt):
    model = Call(lambda self, x: torch.distributions.Categorical(logits=self.head(x)), head=nn.Linear(4, 3))
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    update = rt.updater(optimizer)
    for x in torch.randn(2, 6, 4):
        update(model(own_half(rt, x)).entropy().mean())
    return model


def evaluating_freezing_and_editing(rt):
    model = Call(lambda self, x: self.head(self.body(x)), body=Block(), head=nn.Linear(16, 2))
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    x = own_half(rt, torch.randn(4, 16))
    with torch.inference_mode():
        model(x)
    model(x)
    model.head.requires_grad_(False)
    nn.init.constant_(model.body.up.weight, 0.1)
    rt.updater(optimizer)(model(x).square().mean())
    return model


def adding_a_head(rt):
    model, x = nn.Linear(4, 4), own_half(rt, torch.randn(6, 4))
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    update = rt.updater(optimizer)
    torch.manual_seed(rt.rank)
    optimizer.add_param_group({"params": (head := nn.Linear(4, 1)).parameters()})
    update(0 * head(model(x)).mean())
    update(head(model(x)).square().mean())
    return head


def dropping_a_teacher_at_different_times(rt):
    model, teachers = nn.Linear(4, 4), [rt.prepare(nn.BatchNorm1d(4))]
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    if rt.rank:
        teachers.clear()
        gc.collect()
    rt.updater(optimizer)(model(own_half(rt, torch.randn(6, 4))).square().mean())
    return model


def penalising_the_weights(rt):
    model = nn.Linear(4, 4)
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    loss = model(own_half(rt, torch.randn(6, 4))).square().mean()
    wholes = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    rt.updater(optimizer)(loss + sum(p.square().sum() for p in wholes))
    return model


class Forwarding(torch.optim.Optimizer):
    """A wrapper that skips `Optimizer.__init__` and passes on whatever it is asked, as Lightning's does."""

    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def step(self):
        self.inner.step()


def wrapping_the_optimizer(rt):
    model = nn.Linear(4, 4)
    model, optimizer = rt.prepare(model, Forwarding(sgd(model.parameters())))
    rt.updater(optimizer)(model(own_half(rt, torch.randn(6, 4))).square().mean())
    return model


def outcome(habit, strategy):
    torch.manual_seed(0)
    rt = Runtime("fp32", "cpu", strategy)
    return rt.full_state_dict(habit(rt))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(
    "habit",
    [
        channels_last_and_fused,
        returning_a_distribution,
        evaluating_freezing_and_editing,
        adding_a_head,
        dropping_a_teacher_at_different_times,
        penalising_the_weights,
        wrapping_the_optimizer,
    ],
)
def test_a_habit_gives_the_weights_of_one_process(on_ranks, habit, strategy):
    first, second = on_ranks(2, outcome, habit, strategy)
    assert_identical(first, second)
    torch.testing.assert_close(first, outcome(habit, "single"))


def out_of_order(strategy):
    rt, model = Runtime("fp32", "cpu", strategy), nn.Linear(2, 2)
    with pytest.raises(MezzoError, match=r"after rt\.prepare"):
        rt.ema(model, 0.9)
    assert Job("single").feed([(2,)])[0].stepped


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_what_would_drift_silently_is_refused(on_ranks, strategy):
    on_ranks(2, out_of_order, strategy)


def with_a_loss_in_an_attribute():
    def forward(self, x):
        y = self.up(x)
        self.extra = self.router(y).square().mean()
        return y

    rt = Runtime("fp32", "cpu", "fsdp")
    model = nn.Sequential(*(Call(forward, up=nn.Linear(4, 4), router=nn.Linear(4, 2)) for _ in range(2)))
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    with pytest.raises(MezzoError, match="Return every part of the loss"):
        rt.updater(optimizer)(model(torch.ones(3, 4)).mean() + model[1].extra)


def test_a_loss_that_fsdp_cannot_see_is_explained(on_ranks):
    on_ranks(2, with_a_loss_in_an_attribute)


def from_meta():
    rt = Runtime("fp32", "cpu", "fsdp")
    with torch.device("meta"):
        recurrent, norm, masked = nn.LSTM(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)
        masked.register_buffer("mask", torch.ones(4, 4, dtype=torch.bool).tril())
    with pytest.raises(MezzoError, match="mask is on the meta device"):
        rt.prepare(masked)
    assert rt.prepare(norm).running_var.tolist() == [1] * 4
    plain, x = nn.LSTM(4, 4), torch.randn(3, 4)
    plain.load_state_dict(rt.full_state_dict(rt.prepare(recurrent)))
    torch.testing.assert_close(recurrent(x), plain(x))


def test_integer_buffers_and_recurrent_layers_on_the_meta_device(on_ranks):
    on_ranks(2, from_meta)


def normalised(strategy):
    torch.manual_seed(0)
    with pytest.warns(FutureWarning):
        model = nn.utils.weight_norm(nn.Linear(8, 8))
    return Runtime("bf16", "cpu", strategy).prepare(model)(torch.randn(4, 8)).detach()


def test_a_weight_that_is_normalised_first_is_gathered_in_full(on_ranks):
    assert_identical(normalised("single"), *on_ranks(2, normalised, "fsdp"))
