import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from tests.support import OpLog, cpu_runtime, flat, relative_error, small_network


def prepared_and_plain(model, make_optimizer):
    twin = copy.deepcopy(model)
    return cpu_runtime("fp32").prepare(model, make_optimizer(model.parameters())), (
        twin,
        make_optimizer(twin.parameters()),
    )


def assert_same_steps(pairs, losses):
    for model, optimizer in pairs:
        for loss in losses:
            optimizer.zero_grad()
            loss(model).backward()
            optimizer.step()
    assert relative_error(*(flat(model.parameters()) for model, _ in pairs)) < 1e-6


@pytest.mark.parametrize(
    ("kind", "settings", "fused"),
    [
        (AdamW, {}, True),
        (Adam, {"amsgrad": True}, True),
        (SGD, {"momentum": 0.9}, True),
        (Adagrad, {}, True),
        (AdamW, {"fused": False}, False),
        (AdamW, {"foreach": True}, False),
        (AdamW, {"foreach": False}, False),
        (RMSprop, {}, False),
    ],
)
def test_the_step_is_fused_only_where_the_user_left_it_open(kind, settings, fused):
    pairs = prepared_and_plain(small_network(), lambda parameters: kind(parameters, lr=0.01, **settings))
    with OpLog() as log:
        assert_same_steps(pairs, [lambda model: model(torch.ones(2, 8)).sum()] * 3)
    assert any(name.startswith("_fused") for name, _ in log.ops) == fused


def test_momentum_starts_late_for_a_parameter_that_was_unused():
    pairs = prepared_and_plain(small_network(), lambda parameters: SGD(parameters, lr=0.01, momentum=0.9))

    def part(model):
        return model[0](torch.ones(8)).sum()

    def whole(model):
        return model(torch.ones(8)).sum()

    assert_same_steps(pairs, [part, whole, whole])


@pytest.mark.parametrize("kind", [SGD, Adagrad])
def test_sparse_gradients_step(kind):
    pairs = prepared_and_plain(nn.Embedding(5, 3, sparse=True), lambda parameters: kind(parameters, lr=0.1))
    assert_same_steps(pairs, [lambda model: model(torch.tensor([1, 1, 3])).sum()] * 2)


def test_complex_parameters_step():
    pairs = prepared_and_plain(nn.Linear(2, 2, dtype=torch.complex64), AdamW)
    assert_same_steps(pairs, [lambda model: model.weight.abs().sum()] * 2)


def test_state_in_another_layout_is_paired_with_the_right_elements():
    pairs = prepared_and_plain(nn.Conv2d(3, 4, 2), lambda parameters: AdamW(parameters, lr=0.1))
    x = torch.randn(1, 3, 4, 4)
    for layout in (torch.contiguous_format, torch.channels_last):
        for model, _ in pairs:
            model.to(memory_format=layout)
        assert_same_steps(pairs, [lambda model: model(x).square().sum()] * 2)


def test_a_weight_that_is_cut_down_to_a_view_steps_its_own_elements():
    pairs = prepared_and_plain(nn.Linear(16, 4, bias=False), lambda parameters: AdamW(parameters, lr=0.1))
    for model, _ in pairs:
        model.weight.data = model.weight.data[:, :8]
    assert_same_steps(pairs, [lambda model: model(torch.arange(8.0)).square().sum()] * 2)


def test_state_from_before_prepare_is_widened_with_its_parameter():
    model = small_network().bfloat16()
    optimizer = AdamW(model.parameters())
    model(torch.ones(8).bfloat16()).sum().backward()
    optimizer.step()
    cpu_runtime("bf16").prepare(model, optimizer)
    optimizer.step()
    assert {(s["exp_avg"].dtype, s["step"].item()) for s in optimizer.state.values()} == {(torch.float32, 2)}


def test_backward_through_weights_that_have_since_stepped_raises_as_it_does_unfused():
    (model, optimizer), _ = prepared_and_plain(small_network(), AdamW)
    loss = model(torch.ones(8)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_closure_may_make_sparse_gradients():
    pairs = prepared_and_plain(nn.Embedding(5, 3, sparse=True), lambda parameters: SGD(parameters, lr=0.1))
    for model, optimizer in pairs:
        optimizer.step(lambda model=model: model(torch.tensor([1])).sum().backward())
    assert torch.equal(*(model.weight for model, _ in pairs))
