"""What counts as frozen."""

import pytest
import torch
from torch import nn

import mezzo
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 64))


def packed(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, PackedWeight)]


def adamw(*models):
    return torch.optim.AdamW([weight for model in models for weight in model.parameters()])


@pytest.fixture
def rt():
    return mezzo.Runtime("int8", "cpu")


def test_a_model_with_no_optimiser_is_frozen_whole(rt):
    model = rt.prepare(mlp())
    assert packed(model) == ["0.weight", "2.weight"]
    assert not any(weight.requires_grad for weight in model.parameters())


def test_a_fixed_table_or_vector_is_no_frozen_layer(rt):
    model = nn.Sequential(nn.Embedding(50, 64).requires_grad_(False), mlp())
    model[1][1].requires_grad_(False)
    assert {"1.0.weight", "1.2.weight"} <= set(packed(rt.prepare(model)))


def test_what_trains_beside_a_frozen_layer_is_left_to_train(rt):
    model = mlp()
    model[0].requires_grad_(False)
    assert packed(rt.prepare(model)) == ["0.weight"]
    assert model[2].weight.requires_grad


def test_a_model_that_is_mostly_left_wide_says_so(rt, caplog):
    model = nn.Sequential(mlp(), mlp()).eval()
    model[0][0].requires_grad_(False)
    rt.prepare(model)
    assert "which is 25% of this Sequential" in caplog.text


def test_an_optimiser_with_nothing_to_pack_is_refused(rt):
    generator, critic = mlp(), mlp()
    with pytest.raises(UsageError, match=r"every layer of this Sequential trains.*LoRA"):
        rt.prepare(generator, critic, adamw(generator), adamw(critic))
    assert all(weight.requires_grad for weight in generator.parameters())


@pytest.mark.parametrize("together", [True, False])
def test_a_teacher_is_packed_beside_a_student_that_trains(rt, together):
    student, teacher = mlp(), mlp()
    if not together:
        rt.prepare(teacher)
    rt.prepare(student, [teacher] if together else [], adamw(student))
    assert packed(teacher)
    assert all(weight.requires_grad for weight in student.parameters())


def test_a_later_optimiser_is_refused(rt):
    model = rt.prepare(mlp())
    for models in ([model], [model, nn.Linear(64, 2)], [model[1]]):
        with pytest.raises(UsageError, match="prepared with no optimiser"):
            adamw(*models)


def test_an_earlier_optimiser_is_refused_when_it_steps_or_is_prepared(rt):
    model = mlp()
    optimizer = adamw(model)
    rt.prepare(model)
    for use in (optimizer.step, lambda: rt.prepare(optimizer), lambda: rt.prepare(model, optimizer)):
        with pytest.raises(UsageError, match="prepared with no optimiser"):
            use()


def test_freezing_by_hand_lets_a_new_head_train(rt):
    model = rt.prepare(mlp()).requires_grad_(False).append(nn.Linear(64, 2))
    model, optimizer = rt.prepare(model, adamw(model))
    before = model[3].weight.clone()
    model(torch.randn(4, 64)).sum().backward()
    optimizer.step()
    assert not torch.equal(model[3].weight, before)
    mezzo.Runtime("bf16", "cpu").prepare(model)
    assert [name for name, weight in model.named_parameters() if weight.requires_grad] == ["3.weight", "3.bias"]


def test_another_preset_unpacks_and_thaws(rt):
    model = mlp()
    model[1].requires_grad_(False)
    values = rt.prepare(model)[0].weight.dequantize()
    mezzo.Runtime("bf16", "cpu").prepare(model)
    assert torch.equal(model[0].weight, values)
    assert [weight.requires_grad for weight in model.parameters()] == [True, True, False, False, True, True]
    adamw(model)
