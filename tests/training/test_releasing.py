import math

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from mezzo import MezzoError
from tests.support import LEAN_PRESETS, cpu_runtime, flat, small_network


def setup(precision, kind=optim.AdamW, **settings):
    torch.manual_seed(0)
    rt, model = (
        cpu_runtime(precision),
        nn.Sequential(nn.Embedding(4, 8), small_network(), nn.Linear(4, 8), nn.Linear(8, 4)),
    )
    model[3].weight = model[0].weight
    model, optimizer = rt.prepare(
        model, kind([{"params": model[:2].parameters()}, {"params": [*model[2].parameters(), model[3].bias]}])
    )
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return rt, model, rt.updater(optimizer, scheduler=scheduler, **settings)


def loss_of(model):
    return model(torch.arange(4)).square().mean() / 8


@pytest.mark.parametrize(
    ("precision", "kind"),
    [*((name, optim.AdamW) for name in ("fp32", "fp16", *LEAN_PRESETS)), ("bf16-true", optim.RMSprop)],
)
def test_releasing_takes_the_same_steps(precision, kind):
    results = []
    for release in (False, True):
        rt, model, update = setup(precision, kind, release_gradients=release)
        norms = [update(loss_of(model), weight=4).grad_norm for _ in range(4)]
        results.append((flat(rt.full_state_dict(model).values()).tolist(), norms))
    assert results[1] == (results[0][0], pytest.approx(results[0][1], rel=1e-5))


def test_no_earlier_gradient_is_alive_when_the_next_arrives():
    _, model, update = setup("bf16-compact", release_gradients=True)
    alive = []
    for parameter in model.parameters():
        parameter.register_hook(lambda _: alive.append(sum(p.grad is not None for p in model.parameters())))
    update(loss_of(model))
    assert alive == [0] * 8


def test_a_bad_gradient_skips_only_the_parameters_that_it_reaches():
    _, model, update = setup("bf16-split", release_gradients=True)
    before = [model[2].weight.clone(), model[2].bias.clone()]
    step = update(loss_of(model) + model[2].bias.sum() * math.nan)
    assert (step.stepped, step.skipped) == (True, True)
    assert [torch.equal(*pair) for pair in zip(model[2].parameters(), before, strict=True)] == [False, True]


@pytest.mark.parametrize(("factor", "weight", "skipped"), [(math.nan, 1, True), (1, torch.tensor(0), False)])
def test_a_wholly_bad_or_empty_batch_changes_nothing(factor, weight, skipped):
    _, model, update = setup("bf16-true", release_gradients=True)
    before = flat(model.parameters())
    step = update(loss_of(model) * factor, weight=weight)
    assert (step.stepped, step.skipped) == (False, skipped)
    assert torch.equal(flat(model.parameters()), before)
    assert update.state_dict()["schedulers"][0]["state"]["last_epoch"] == 0


def test_a_gradient_that_arrives_in_parts_is_an_error():
    _, model, update = setup("bf16-true", release_gradients=True)
    with pytest.raises(MezzoError, match="use_reentrant=False"):
        update(checkpoint(model[3], model[0](torch.arange(4)), use_reentrant=True).sum())


@pytest.mark.parametrize("settings", [{"accumulate": 2}, {"before_step": print}])
def test_what_needs_all_gradients_is_refused(settings):
    with pytest.raises(MezzoError, match=f"{next(iter(settings))} needs them all at once"):
        setup("bf16-compact", release_gradients=True, **settings)


def test_a_weight_that_backward_reads_again_is_stepped_last():
    results = []
    for release in (False, True):
        rt, model, update = setup("bf16-true", release_gradients=release)
        update(model[1:](model[0].weight @ model[2].weight.detach() @ model[2].weight.detach().T).square().mean())
        results.append(flat(rt.full_state_dict(model).values()))
    assert torch.equal(*results)
