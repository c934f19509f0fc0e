import copy
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import LBFGS, SGD, AdamW, SparseAdam
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR

from mezzo import MezzoError
from mezzo.engine import gradients
from tests.support import LEAN_PRESETS, TRAINING_PRESETS, cpu_runtime, flat, relative_error, small_network


def setup(precision="fp32", model=None, **settings):
    """With SGD at a rate of 1, the change in the weights is the applied gradient."""
    rt, model = cpu_runtime(precision), model or small_network()
    model, optimizer = rt.prepare(model, SGD(model.parameters(), lr=1))
    return model, rt.updater(optimizer, **settings)


def float64_gradient(model, x):
    twin = copy.deepcopy(model).double()
    return flat(torch.autograd.grad(twin(x.double()).square().mean(), list(twin.parameters())))


def applied_gradient(model, update, batches, weight=len):
    before = flat(model.parameters())
    steps = [update(model(x).square().mean(), weight=weight(x)) for x in batches]
    steps.append(update.flush())
    return before - flat(model.parameters()), steps


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(any), st.lists(st.booleans(), min_size=5))
def test_a_group_applies_the_gradient_of_the_joined_batch(sizes, as_tensor):
    torch.manual_seed(0)
    (model, update), x, kinds = setup(accumulate=5), torch.randn(sum(sizes), 8), iter(as_tensor)
    exact = float64_gradient(model, x)
    found, steps = applied_gradient(
        model, update, x.split(sizes), lambda x: torch.tensor(len(x)) if next(kinds) else len(x)
    )
    assert relative_error(found, exact) < 1e-5
    assert [step.grad_norm for step in steps if step.stepped] == [pytest.approx(exact.norm().item(), rel=1e-5)]


@pytest.mark.parametrize("unit", [1e-12, 3, 1e12])
@pytest.mark.parametrize("wrap", [float, torch.tensor])
def test_the_unit_of_the_weights_changes_nothing_even_in_fp16(unit, wrap):
    (model, update), x = setup("fp16", accumulate=3), torch.randn(1031, 8)
    exact = float64_gradient(model, x)
    found, _ = applied_gradient(model, update, x.split([1, 1000, 30]), lambda x: wrap(unit * len(x)))
    assert relative_error(found, exact) < 2**-9


@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_group_with_no_weight_changes_nothing(zero, accumulate):
    model, update = setup(accumulate=accumulate)
    found, steps = applied_gradient(model, update, [torch.full((2, 8), math.nan)] * 2, lambda x: zero)
    assert not found.any()
    assert not any(step.stepped or step.skipped for step in steps)


@pytest.mark.parametrize("zero", [0, torch.tensor(0)])
def test_a_nan_under_a_weight_of_zero_does_not_spoil_its_group(zero):
    (model, update), x = setup(accumulate=2), torch.randn(4, 8)
    exact = float64_gradient(model, x)
    found, _ = applied_gradient(model, update, [x * math.nan, x], lambda x: zero if x.isnan().any() else 4)
    assert relative_error(found, exact) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_before_step_sees_the_unscaled_gradient_and_clipping_follows(precision):
    seen, x = [], torch.randn(6, 8)
    model, update = setup(
        precision,
        accumulate=2,
        clip_norm=0.1,
        before_step=lambda: seen.append(flat(p.grad for p in model.parameters())),
    )
    exact = float64_gradient(model, x)
    found, steps = applied_gradient(model, update, x.split([4, 2]))
    assert [relative_error(gradient, exact) < 2**-9 for gradient in seen] == [True]
    assert relative_error(found, 0.1 * exact / exact.norm()) < 2**-9
    assert steps[1].grad_norm == pytest.approx(exact.norm().item(), rel=2**-9)
    assert all(p.grad is None for p in model.parameters())


def test_clamping_in_before_step_does_not_hide_an_overflow():
    model, update = setup(
        "fp16", nn.Linear(4, 1), before_step=lambda: nn.utils.clip_grad_value_(model.parameters(), 100)
    )
    assert update(model(torch.ones(2, 4)).sum() / 64).stepped
    before = flat(model.parameters())
    assert update(model(torch.ones(2, 4)).sum()).skipped
    assert torch.equal(flat(model.parameters()), before)
    steps = [update(model(torch.ones(2, 4)).sum()) for _ in range(3)]
    assert steps[-1].grad_norm == pytest.approx(2 * 5**0.5)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_600_micro_batches_add_up_in_fp32(precision):
    seen, gradients = [], torch.randn(600, 256)
    model, update = setup(
        precision, nn.ParameterList([torch.zeros(256)]), accumulate=600, before_step=lambda: seen.append(model[0].grad)
    )
    in_bf16 = torch.zeros(256, dtype=torch.bfloat16)
    for gradient in gradients:
        update((model[0] * gradient).sum())
        in_bf16 += gradient.bfloat16()
    assert relative_error(seen[0], gradients.mean(0)) < 2**-8 < 0.02 < relative_error(in_bf16, gradients.sum(0))
    assert model.float()[0].grad_dtype is torch.float32


def test_fp32_takes_the_steps_of_a_bare_loop_bit_for_bit():
    rt, model, x = cpu_runtime("fp32"), small_network(), torch.randn(5, 8)
    twin = copy.deepcopy(model)
    optimizer, bare = AdamW(model.parameters()), AdamW(twin.parameters(), fused=True)
    scheduler, bare_scheduler = StepLR(optimizer, 2), StepLR(bare, 2)
    update = rt.updater(rt.prepare(model, optimizer)[1], scheduler=scheduler)
    for _ in range(5):
        update(model(x).square().mean(), weight=5)
        twin(x).square().mean().backward()
        bare.step(), bare_scheduler.step(), bare.zero_grad()
    assert torch.equal(flat(model.parameters()), flat(twin.parameters()))


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_batch_changes_nothing_and_leaves_finite_statistics(precision, poison):
    rt, x = cpu_runtime(precision), torch.randn(16, 8)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    model, optimizer = rt.prepare(model, AdamW(model.parameters()))
    scheduler = StepLR(optimizer, 1)
    update = rt.updater(optimizer, accumulate=2, scheduler=scheduler)

    def group(*batches):
        return [update(model(batch).square().mean() / 16) for batch in batches][-1]

    def state():
        moments = (value for state in optimizer.state.values() for value in state.values())
        return flat([*model.parameters(), model[1].running_mean, model[1].running_var, *moments])

    assert group(x, x).stepped
    before = state()
    step = group(x * poison, x)
    assert (step.stepped, step.skipped, scheduler.last_epoch) == (False, True, 1)
    assert torch.equal(state(), before)
    assert group(x, x).stepped


def test_statistics_are_mended_from_what_was_loaded_and_deliberate_infinities_stay(tmp_path):
    rt, model = cpu_runtime("bf16"), nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.LazyBatchNorm1d())
    model.register_buffer("mask", torch.zeros(2))
    update = rt.updater(rt.prepare(model, SGD(model.parameters()))[1])
    saved = nn.BatchNorm1d(2)
    saved.running_mean.fill_(7)
    rt.save(tmp_path, norm=saved)
    rt.load(tmp_path, norm=model[1])
    assert update(model(torch.full((4, 2), math.nan)).sum()).skipped
    assert flat([model[1].running_mean, model[2].running_mean, model[2].running_var]).tolist() == [7, 7, 0, 0, 1, 1]
    model.mask[0] = -math.inf
    steps = [update(model(torch.randn(4, 2) * poison).sum()).stepped for poison in (1, math.nan)]
    assert (steps, model.mask.tolist()) == ([True, False], [-math.inf, 0])


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_parameters_that_autograd_gives_one_gradient_each_get_it_once(precision):
    (a, b), update = setup(precision, nn.ParameterList([torch.zeros(3), torch.zeros(3)]), accumulate=4)
    for _ in range(4):
        update(((a[None] + b[None]) * torch.ones(2, 3)).sum() / 2)
    assert flat([a, b]).tolist() == [-1] * 6


def test_an_error_in_backward_drops_the_group():
    def out_of_memory(gradient):
        raise torch.OutOfMemoryError

    (model, update), x = setup(accumulate=2), torch.randn(4, 8)
    exact, hidden = float64_gradient(model, x), model[:2](100 * x)
    hidden.register_hook(out_of_memory)
    with pytest.raises(torch.OutOfMemoryError):
        update(model[2](hidden).sum())
    assert relative_error(applied_gradient(model, update, [x])[0], exact) < 1e-5


def test_an_optimiser_of_another_model_gets_a_warning():
    with pytest.warns(UserWarning, match="reached none of this optimiser's parameters"):
        setup()[1](small_network()(torch.ones(8)).sum())


def test_frozen_and_unused_parameters_are_left_alone():
    rt, model = cpu_runtime("fp16"), nn.ModuleList([nn.Linear(2, 2) for _ in range(3)])
    model[0].requires_grad_(False)
    model, optimizer = rt.prepare(model, AdamW(model.parameters(), weight_decay=0.5))
    before = [layer.weight.clone() for layer in model]
    rt.updater(optimizer, clip_norm=1)(model[1](model[0](torch.ones(2))).mean() / 8)
    assert [torch.equal(layer.weight, old) for layer, old in zip(model, before, strict=True)] == [
        True,
        False,
        True,
    ]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("wrap", [int, torch.tensor])
def test_sparse_gradients_accumulate_and_clip_as_dense_ones_do(precision, wrap):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        model, update = setup(precision, nn.Embedding(6, 4, sparse=sparse), accumulate=3, clip_norm=0.1)
        batches = torch.tensor([1, 1, 2, 1, 1, 4]).split([2, 0, 4])
        results.append(applied_gradient(model, update, batches, lambda x: wrap(len(x)))[0])
    assert relative_error(*results) < 1e-5


def test_a_list_of_optimisers_steps_and_skips_together():
    rt, model = cpu_runtime("bf16"), nn.Sequential(nn.Embedding(6, 4, sparse=True), nn.Linear(4, 1))
    model, optimizers = rt.prepare(model, [SparseAdam(model[0].parameters()), AdamW(model[1].parameters())])
    update, tokens = rt.updater(optimizers), torch.tensor([1, 2])
    assert update(model(tokens).mean() + model[1].bias.sum() * math.nan).skipped
    assert [len(optimizer.state) for optimizer in optimizers] == [0, 0]
    assert update(model(tokens).mean()).stepped
    assert [len(optimizer.state) for optimizer in optimizers] == [1, 2]


def test_a_parameter_unfrozen_or_added_later_trains_or_is_refused_by_name():
    rt, model = cpu_runtime("bf16"), small_network().bfloat16()
    model[0].requires_grad_(False)
    model, optimizer = rt.prepare(model, AdamW(model[2].parameters()))
    update, before = rt.updater(optimizer), model[0].weight.clone()
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters()})
    with pytest.raises(MezzoError, match=r"0\.weight is trainable but stored in torch.bfloat16.*rt.prepare"):
        update(model(torch.ones(8)).sum())
    rt.prepare(model, optimizer)
    assert update(model(torch.ones(8)).sum()).stepped
    assert (model[0].weight != before).all()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_step_reads_from_the_device_once(monkeypatch, precision):
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__", "__int__", "numpy"):
        read = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, read=read: reads.append(read) or read(tensor))
    model, update = setup(precision, nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), accumulate=2, clip_norm=1)
    counts = []
    for scale in (0.01, 0.01, 0.01, 0.01, math.nan, 0.01):
        loss = model(torch.randn(4, 8)).square().mean() * scale
        reads.clear()
        update(loss, weight=torch.tensor(4))
        counts.append(len(reads))
    assert counts[2:] == [0, 1, 0, 1]  # Before the first step, fp16 checks each pass.


def test_the_norm_of_a_large_gradient_is_accurate():
    gradient = torch.randn(2**24)
    assert relative_error(gradients.total_norm([gradient], gradient.device), gradient.double().norm()) < 2e-5


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (
            lambda rt, m, o: rt.updater(o, scheduler=ReduceLROnPlateau(o)),
            r"scheduler.step\(metric\) yourself",
        ),
        (lambda rt, m, o: rt.updater(o, scheduler=StepLR(SGD(m.parameters()), 1)), "another optimiser"),
        (lambda rt, m, o: rt.updater(o, scheduler=math.cos), "LambdaLR"),
        (lambda rt, m, o: rt.updater(LBFGS(m.parameters())), "LBFGS.*closure"),
        (lambda rt, m, o: rt.updater(m), "got Linear"),
        (lambda rt, m, o: rt.updater(o, accumulate=0), "accumulate.*not 0"),
        (lambda rt, m, o: rt.updater(o, clip_norm=0), "None for no clipping"),
        (lambda rt, m, o: rt.updater(o)(m.bias), r"shape \[2\]"),
        (lambda rt, m, o: rt.updater(o)(F.relu(m.bias).sum().detach()), "no trainable parameter"),
        (lambda rt, m, o: rt.updater(o)(m.bias.sum(), weight=-1), "weight.*not -1"),
        (lambda rt, m, o: rt.updater(o)(m.bias.sum(), weight=torch.tensor(math.nan)), "weight.*not nan"),
    ],
)
def test_misuse_gets_an_error_with_the_fix(misuse, message):
    rt, model = cpu_runtime("fp32"), nn.Linear(2, 2)
    with pytest.raises(MezzoError, match=message):
        misuse(rt, *rt.prepare(model, SGD(model.parameters())))
