"""An earlier plain backward pass joins an updater's next step, and another updater's never does."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests.support import cpu_runtime, flat, relative_error, small_network

TOLERANCES = {"fp32": 1e-5, "fp16": 2**-8, "bf16-split": 2**-5}
MODES = {"one call": {}, "a group": {"accumulate": 3}, "released": {"release_gradients": True}}


def weights(rt, *models):
    return flat(value for model in models for value in rt.full_state_dict(model).values()).double()


def exact_gradient(model, loss_of):
    twin = copy.deepcopy(model).double()
    loss_of(twin).backward()
    return flat(torch.zeros_like(p) if p.grad is None else p.grad for p in twin.parameters())


def penalty(model):
    return model[0].weight.float().square().sum() / 64


@pytest.mark.parametrize("wrap", [int, torch.tensor])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_plain_pass_is_added_to_the_weighted_mean(precision, mode, wrap):
    rt, model, x = cpu_runtime(precision), small_network(), torch.randn(9, 8)
    model.extra = nn.Identity()
    model.extra.weight = nn.Parameter(torch.ones(3))  # Only the plain pass reaches it.
    batches = x.split([2, 6, 1]) if mode == "a group" else [x]
    exact = exact_gradient(
        model, lambda twin: twin(x.double()).square().mean() + len(batches) * (penalty(twin) + twin.extra.weight.mean())
    )
    update = rt.updater(rt.prepare(model, SGD(model.parameters(), lr=1))[1], **MODES[mode])
    before = weights(rt, model)
    for batch in batches:
        model.zero_grad()
        penalty(model).backward()
        model.extra.weight.float().mean().backward()
        step = update(model(batch).square().mean(), weight=wrap(len(batch)))
    assert relative_error(before - weights(rt, model), exact) < TOLERANCES[precision]
    assert step.grad_norm == pytest.approx(exact.norm().item(), rel=TOLERANCES[precision])
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_plain_pass_over_a_million_weights_is_clipped_with_the_rest():
    rt, model, x = cpu_runtime("bf16-split"), nn.Sequential(nn.Linear(1024, 1024)), torch.randn(4, 1024)
    exact = exact_gradient(model, lambda twin: twin(x.double()).square().mean() + penalty(twin))
    penalty(rt.prepare(model)).backward()
    update, before = rt.updater(SGD(model.parameters(), lr=1), clip_norm=0.25), weights(rt, model)
    update(model(x).square().mean())
    assert relative_error(before - weights(rt, model), 0.25 * exact / exact.norm()) < 2**-6
    assert model[0].weight.dtype is torch.bfloat16


@pytest.mark.parametrize("sparse_first", [False, True])
def test_a_plain_pass_waits_through_an_empty_group_and_a_checkpoint(tmp_path, sparse_first):
    def build():
        rt, table = cpu_runtime("bf16"), nn.Embedding.from_pretrained(torch.zeros(3, 1), freeze=False, sparse=True)
        return rt, table, rt.updater(rt.prepare(table, SGD(table.parameters(), lr=1))[1], accumulate=2)

    losses = [lambda table: table.weight.sum(), lambda table: 2 * table(torch.tensor([0, 0])).sum()]
    plain, own = reversed(losses) if sparse_first else losses
    rt, table, update = build()
    plain(table).backward()
    assert not any(update(own(table), weight=0).stepped for _ in range(3))
    rt.save(tmp_path, table=table, update=update)
    rt, table, update = build()
    rt.load(tmp_path, table=table, update=update)
    assert update(own(table)).stepped
    assert table.weight.flatten().tolist() == [-5, -1, -1]


@pytest.mark.parametrize("made", ["at once", "later", "by another runtime"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_generators_pass_leaves_nothing_in_the_critics_step(precision, mode, made):
    generator, critic, x = nn.Linear(2, 8), small_network(), torch.randn(5, 8)
    has_plain = made != "later"
    exact = exact_gradient(critic, lambda twin: twin(x.double()).square().mean() + 2 * has_plain * penalty(twin))
    rt = cpu_runtime(precision)
    critics_rt = cpu_runtime(precision) if made == "by another runtime" else rt
    update_generator = rt.updater(SGD(rt.prepare(generator).parameters()), **MODES[mode])
    make = functools.cache(lambda: critics_rt.updater(SGD(critic.parameters(), lr=1), **MODES[mode]))
    before = weights(critics_rt, critics_rt.prepare(critic))
    for _ in range(2):
        if has_plain:
            make()
            penalty(critic).backward()
        update_generator(critic(generator(torch.randn(5, 2))).mean())
    make()(critic(x).square().mean())
    make().flush()
    assert relative_error(before - weights(critics_rt, critic), exact) < TOLERANCES[precision]


@pytest.mark.parametrize("had_updater", [False, True])
def test_a_parameter_that_the_user_steps_gets_the_updaters_gradient(had_updater):
    rt = cpu_runtime("bf16")
    model = rt.prepare(small_network())
    earlier = rt.updater(SGD(model.parameters())) if had_updater else None
    update, by_hand = rt.updater(SGD(model[0].parameters())), rt.prepare(SGD(model[2].parameters(), lr=1))
    before = model[2].bias.detach().clone()
    update(model(torch.ones(8)).sum())
    by_hand.step()
    torch.testing.assert_close(model[2].bias, before - 1)
    del earlier


def as_pre_hook(parameters, look):
    optimizer = AdamW(parameters)
    optimizer.register_step_pre_hook(lambda *_: look())
    return optimizer


def as_post_hook(parameters, look):
    optimizer = AdamW(parameters)
    optimizer.register_step_post_hook(lambda *_: look())
    return optimizer


def as_subclass(parameters, look):
    class Looking(AdamW):
        def step(self):
            look()
            super().step()

    return Looking(parameters)


def as_wrapper(parameters, look):
    optimizer = AdamW(parameters)
    step = optimizer.step
    optimizer.step = functools.wraps(step)(lambda: look() or step())
    return optimizer


def clipped_step(precision, make, accumulate, width=8):
    """The gradient that the user's code saw, the right one, and the weights afterwards."""
    torch.manual_seed(0)
    rt, model, x, seen = cpu_runtime(precision), nn.Linear(width, width), torch.randn(6, width), []
    exact = exact_gradient(model, lambda twin: twin(x.double()).square().mean())
    optimizer = make(rt.prepare(model).parameters(), lambda: seen.append(flat(p.grad for p in model.parameters())))
    update = rt.updater(optimizer, accumulate=accumulate, clip_norm=0.01)
    for batch in x.chunk(accumulate):
        update(model(batch).square().mean())
    assert model.weight.dtype is rt.policy.weights
    return seen, 0.01 * exact / exact.norm(), weights(rt, model)


@pytest.mark.parametrize("make", [as_pre_hook, as_post_hook, as_subclass, as_wrapper])
@pytest.mark.parametrize(
    ("precision", "accumulate", "width"), [("fp16", 2, 8), ("bf16-true", 1, 1024), ("bf16-split", 3, 8)]
)
def test_the_users_code_in_a_step_sees_the_gradient_that_is_applied(precision, accumulate, width, make):
    (seen,), exact, _ = clipped_step(precision, make, accumulate, width)
    assert relative_error(seen, exact) < 2**-6


def test_a_hook_for_all_optimisers_sees_it_too_and_changes_no_bit():
    def as_global_hook(parameters, look):
        handles.append(register_optimizer_step_pre_hook(lambda *_: look()))
        return AdamW(parameters)

    handles = []
    try:
        (seen,), exact, watched = clipped_step("bf16-compact", as_global_hook, 1)
    finally:
        handles.pop().remove()
    assert relative_error(seen, exact) < 2**-6
    assert torch.equal(watched, clipped_step("bf16-compact", lambda parameters, _: AdamW(parameters), 1)[2])


def test_a_hook_may_replace_the_gradient():
    rt, model = cpu_runtime("bf16-split"), nn.ParameterList([torch.zeros(4)])
    model, optimizer = rt.prepare(model, SGD(model.parameters(), lr=1))
    optimizer.register_step_pre_hook(lambda *_: setattr(model[0], "grad", model[0].grad + torch.arange(4)))
    rt.updater(optimizer, clip_norm=1)(8 * model[0].sum())
    assert weights(rt, model).tolist() == pytest.approx([-0.5, -1.5, -2.5, -3.5])


def test_a_kept_weight_in_two_optimisers_is_clipped_once():
    rt, model = cpu_runtime("bf16-split", ("0",)), nn.ParameterList([torch.zeros(4)])
    rt.updater([SGD(rt.prepare(model).parameters(), lr=1) for _ in range(2)], clip_norm=1)(8 * model[0].sum())
    assert model[0].tolist() == pytest.approx([-1] * 4)
