"""Packed moments, read and written as those of any optimiser."""

import copy
import functools
import io
import pickle

import pytest
import torch
from torch import nn, optim

from tests.support import cpu_runtime, relative_error

SIZES = [(47, 41), (1024, 1024)]
HELD_BYTES = {"bf16-compact": 2.1, "bf16-minimal": 1.15}
ERRORS = {"bf16-compact": 2**-4, "bf16-minimal": 0.4}

pytestmark = pytest.mark.parametrize("packed", ERRORS)


def build(precision, shape=SIZES[0]):
    torch.manual_seed(0)
    layer = nn.Linear(*shape, bias=False)
    return cpu_runtime(precision).prepare(layer, optim.AdamW(layer.parameters()))


def feed(layer, optimizer, *steps):
    for step in steps:
        gradient = torch.randn(layer.weight.shape, generator=torch.Generator().manual_seed(step)) / 100
        layer.weight.grad = gradient.to(layer.weight.dtype)
        optimizer.step()


def held_bytes(optimizer):
    (state,) = optimizer.state.values()
    return sum(value.nbytes for value in state.values()) / max(value.numel() for value in state.values())


READS = {
    "index": lambda optimizer, state: state["exp_avg_sq"],
    "get": lambda optimizer, state: state.get("exp_avg_sq"),
    "items": lambda optimizer, state: next(value for name, value in state.items() if name == "exp_avg_sq"),
    "values": lambda optimizer, state: list(state.values())[2],
    "numpy": lambda optimizer, state: torch.tensor(list(state.values())[2].float().numpy()),
    "pickle": lambda optimizer, state: pickle.loads(pickle.dumps(list(state.values())))[2],
    "dict": lambda optimizer, state: dict(state)["exp_avg_sq"],
    "copy": lambda optimizer, state: state.copy()["exp_avg_sq"],
    "deepcopy": lambda optimizer, state: copy.deepcopy(state)["exp_avg_sq"],
    "state_dict": lambda optimizer, state: optimizer.state_dict()["state"][0]["exp_avg_sq"],
}


@pytest.mark.parametrize(("read", "shape"), [*((read, SIZES[0]) for read in READS), ("items", SIZES[1])])
def test_a_moment_reads_as_its_values_and_reading_changes_nothing(packed, read, shape):
    runs = [build(precision, shape) for precision in (packed, "fp32", packed)]
    for run in runs:
        feed(*run, 0, 1)
    found, exact = (READS[read](optimizer, optimizer.state[layer.weight]).clone() for layer, optimizer in runs[:2])
    assert relative_error(found, exact) < ERRORS[packed]
    for run in runs:
        feed(*run, 2, 3)
    assert torch.equal(runs[0][0].weight, runs[2][0].weight)
    assert runs[0][0].weight.dtype is torch.bfloat16
    assert held_bytes(runs[0][1]) < HELD_BYTES[packed]


def mask_rows(optimizer, state):
    for value in state.values():
        if value.ndim:
            value[::2] = 0


def replace_the_dict(optimizer, state):
    (parameter,) = optimizer.state
    optimizer.state[parameter] = {name: value * 4 if value.ndim else value for name, value in state.items()}


def edit_a_state_dict(optimizer, state):
    saved = optimizer.state_dict()
    saved["state"][0]["exp_avg"] = -saved["state"][0]["exp_avg"]
    optimizer.load_state_dict(saved)


WRITES = {
    "reset": lambda optimizer, state: state["exp_avg"].zero_(),
    "scale": lambda optimizer, state: state["exp_avg_sq"].data.mul_(16),
    "mask": mask_rows,
    "replace": lambda optimizer, state: state.update(exp_avg=torch.full(state["exp_avg"].shape, 3e-4)),
    "foreach": lambda optimizer, state: torch._foreach_mul_([value for value in state.values() if value.ndim], 3),
    "put back": lambda optimizer, state: state.update(state.items()),
    "move": lambda optimizer, state: [setattr(value, "data", value.data.to("cpu") * 2) for value in state.values()],
    "replace the dict": replace_the_dict,
    "through a state dict": lambda optimizer, state: optimizer.state_dict()["state"][0]["exp_avg"].neg_(),
    "edit a state dict": edit_a_state_dict,
}


@pytest.mark.parametrize(("write", "shape"), [*((write, SIZES[0]) for write in WRITES), ("mask", SIZES[1])])
def test_a_write_to_a_moment_takes_effect(packed, write, shape):
    runs = [build(precision, shape) for precision in (packed, "fp32")]
    for layer, optimizer in runs:
        feed(layer, optimizer, 0, 1)
        WRITES[write](optimizer, optimizer.state[layer.weight])
        feed(layer, optimizer, 2)
    assert held_bytes(runs[0][1]) < HELD_BYTES[packed]
    tolerance = min(2 * ERRORS[packed], 0.5)
    for name in ("exp_avg", "exp_avg_sq"):
        assert relative_error(*(optimizer.state[layer.weight][name] for layer, optimizer in runs)) < tolerance


def test_a_moment_that_the_user_holds_stays_the_optimisers(packed):
    found = []
    for precision in (packed, "fp32"):
        layer, optimizer = build(precision)
        state = optimizer.state[layer.weight]
        feed(layer, optimizer, 0)
        average = state["exp_avg"]
        feed(layer, optimizer, 1)
        average[::2] = 0
        feed(layer, optimizer, 2)
        found.append(average)
    assert relative_error(*found) < ERRORS[packed]


def test_a_state_dict_is_small_and_exact_after_a_write_and_never_names_codes_as_a_moment(packed):
    first, second = (build(packed) for _ in range(2))
    feed(*first, 0, 1)
    first[1].state[first[0].weight]["exp_avg"].mul_(0.3)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    weights, saved = torch.load(file)
    assert sum(value.nbytes for value in saved["state"][0].values()) < HELD_BYTES[packed] * first[0].weight.numel()
    assert not {"exp_avg", "exp_avg_sq"} & saved["state"][0].keys()
    second[0].load_state_dict(weights)
    second[1].load_state_dict(saved)
    for run in (first, second):
        feed(*run, 2, 3)
    assert torch.equal(first[0].weight, second[0].weight)


def test_a_state_dict_with_codes_under_the_moments_names_loads(packed):
    first, second = (build(packed) for _ in range(2))
    feed(*first, 0)
    saved = first[1].state_dict()
    saved["state"][0] = {name.removesuffix("_codes"): value for name, value in saved["state"][0].items()}
    second[1].load_state_dict(saved)
    torch.testing.assert_close(*(dict(optimizer.state[layer.weight]) for layer, optimizer in (first, second)))


@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (3, 1, 11)])
@pytest.mark.parametrize(
    "make", [functools.partial(optim.Adam, amsgrad=True), functools.partial(optim.SGD, momentum=0.9)]
)
def test_a_state_dict_of_any_shape_loads_before_its_optimiser_is_prepared(packed, make, shape):
    models = [nn.ParameterList([torch.ones(shape)]) for _ in range(2)]
    first, second = (make(model.parameters()) for model in models)
    cpu_runtime(packed).prepare(models[0], first)
    models[0][0].grad = torch.randn(shape, dtype=torch.bfloat16)
    first.step()
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    cpu_runtime(packed).prepare(models[1], second)
    torch.testing.assert_close(dict(second.state[models[1][0]]), dict(first.state[models[0][0]]), rtol=0, atol=0)
