"""An optimiser that holds none of its model's live parameters is an error, and no other optimiser is."""

import copy
import gc

import pytest
import torch
from torch import nn
from torch.optim import SGD

from mezzo import MezzoError
from mezzo.engine import lost_parameters
from tests.support import cpu_runtime

PRESETS = ("bf16", "fp16", "bf16-true")


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3))


def loss_of(model):
    return model(torch.randn(2, 5)).square().mean()


def refused():
    return pytest.raises(MezzoError, match="SGD holds none of the Sequential's live parameters")


def by_assigning(model):
    model.load_state_dict(network().state_dict(), assign=True)


def through_meta(model):
    model.to("meta").to_empty(device="cpu").load_state_dict(network().state_dict())


def by_new_layers(model):
    model[0], model[1] = network()


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("replace", [by_assigning, through_meta, by_new_layers])
@pytest.mark.parametrize("is_prepared", [True, False])
def test_a_step_is_refused_once_the_parameters_are_replaced(preset, replace, is_prepared):
    rt = cpu_runtime(preset)
    model = rt.prepare(network())
    optimizer = SGD(model.parameters(), lr=0.1)
    if is_prepared:
        rt.prepare(optimizer)
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    replace(model)
    loss_of(model).backward()
    with refused():
        optimizer.step()
    with refused():
        rt.prepare(model, optimizer)
    rt.prepare(model, SGD(model.parameters(), lr=0.1))[1].step()


@pytest.mark.parametrize("release_gradients", [False, True])
def test_an_updater_is_refused_too(release_gradients):
    rt = cpu_runtime("bf16")
    model = rt.prepare(network())
    update = rt.updater(SGD(model.parameters(), lr=0.1), release_gradients=release_gradients)
    by_assigning(model)
    with refused():
        update(loss_of(model))


def test_live_parameters_that_are_frozen_do_not_count():
    model = network()
    model[0].requires_grad_(False)
    model, optimizer = cpu_runtime("bf16").prepare(model, SGD(model.parameters(), lr=0.1))
    model[1] = nn.Linear(7, 2)
    loss_of(model).backward()
    with refused():
        optimizer.step()


@pytest.mark.parametrize("preset", PRESETS)
def test_an_optimiser_of_a_copy_is_refused(preset):
    rt = cpu_runtime(preset)
    model = network()
    optimizer = SGD(copy.deepcopy(model).parameters(), lr=0.1)
    with refused():
        rt.prepare(model, optimizer)
    rt.prepare(model)
    loss_of(model).backward()
    for stepper in (rt.prepare(optimizer), SGD(copy.deepcopy(model)[1].parameters(), lr=0.1)):
        with refused():
            stepper.step()


@pytest.mark.parametrize("shapes", [[()], [(7,)], [(7, 5), (7,)]])
def test_an_optimiser_of_a_temperature_or_a_latent_may_idle(shapes):
    optimizer = SGD([nn.Parameter(torch.ones(shape)) for shape in shapes], lr=0.1)
    model, optimizer = cpu_runtime("bf16-true").prepare(network(), optimizer)
    loss_of(model).backward()
    optimizer.step()


def test_master_weights_that_are_kept_by_hand_are_no_copy():
    model = network()
    masters = [parameter.detach().clone().requires_grad_() for parameter in model.parameters()]
    model, optimizer = cpu_runtime("bf16").prepare(model, SGD(masters, lr=0.1))
    loss_of(model).backward()
    optimizer.step()


def test_another_models_optimiser_may_idle_and_be_prepared_with_this_one():
    other = cpu_runtime("bf16-true").prepare(network())
    model, optimizer = cpu_runtime("bf16").prepare(network(), SGD(other.parameters(), lr=0.1))
    loss_of(model).backward()
    optimizer.step()


def test_a_twins_optimiser_may_idle_before_the_models_own_has_stepped():
    model = cpu_runtime("bf16").prepare(network())
    optimizers = [SGD(net.parameters(), lr=0.1) for net in (copy.deepcopy(model), model)]
    loss_of(model).backward()
    for optimizer in optimizers:
        optimizer.step()


def test_a_step_may_come_before_any_gradient_while_frozen_and_after_its_model_is_dropped():
    rt = cpu_runtime("bf16-true")
    model = network()
    model, optimizer = rt.prepare(model, SGD(model.parameters(), lr=0.1))
    optimizer.step()
    model.requires_grad_(False)
    optimizer.step()
    model.requires_grad_(True)
    model = network()
    model, _ = rt.prepare(model, SGD(model.parameters(), lr=0.1))
    gc.collect()
    loss_of(model).backward()
    optimizer.step()


def test_a_frozen_parts_optimiser_is_refused_only_if_nothing_trains_the_rest():
    model = cpu_runtime("bf16").prepare(network())
    optimizer = SGD(model[0].requires_grad_(False).parameters(), lr=0.1)
    loss_of(model).backward()
    with refused():
        optimizer.step()
    for stepper in (optimizer, SGD(model[1].parameters(), lr=0.1)):
        stepper.step()


def test_a_step_with_a_gradient_looks_at_no_model(monkeypatch):
    model = network()
    model, optimizer = cpu_runtime("bf16").prepare(model, SGD(model.parameters(), lr=0.1))
    looks = []
    monkeypatch.setattr(lost_parameters, "check_idle", looks.append)
    loss_of(model).backward()
    optimizer.step()
    assert looks == []
    optimizer.zero_grad()
    optimizer.step()
    assert looks == [optimizer]
