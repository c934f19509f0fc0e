import functools
import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

from mezzo import MezzoError, Policy, Runtime, predict_memory
from mezzo.policy import PRESETS
from tests.support import Call

pytestmark = pytest.mark.filterwarnings("error:Something outside the model")

WIDTH = 256
MATRIX = WIDTH * WIDTH


def matrices(count=4, width=WIDTH):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(count)))


def loss(model, batch_size):
    return model(torch.randn(batch_size, WIDTH)).square().mean()


def footprint(model, loss=loss, precision="fp32", **options):
    (found,) = predict_memory(model, loss, precision=precision, **options).values()
    return found


@pytest.mark.parametrize(
    ("precision", "options", "expected"),
    [
        ("fp32", {}, (4, 4, 8, 0, 0)),
        ("bf16", {"ema": True}, (4, 4, 8, 4, 2)),
        ("bf16-split", {}, (2, 2, 10, 0, 0)),
        ("bf16-true", {}, (2, 2, 4, 0, 0)),
        ("bf16-true", {"accumulate": 8}, (2, 4, 4, 0, 0)),
        ("bf16-compact", {"release_gradients": True}, (2, 0, 2, 0, 0)),
        ("bf16-compact", {"release_gradients": True, "clip_norm": 1.0}, (2, 0, 2, 0, 0)),
        ("fp16-true", {}, (2, 0, 0, 0, 0)),
        ("fp32", {"optimizer": None}, (4, 0, 0, 0, 0)),
    ],
)
def test_each_column_in_bytes_per_parameter(precision, options, expected):
    found = footprint(functools.partial(matrices, 24), precision=precision, **options)
    columns = (found.weights, found.gradients, found.optimizer_state, found.ema, found.cast_copies)
    assert [size / (24 * MATRIX) for size in columns] == pytest.approx(expected, abs=0.2)


def test_tied_weights_count_once_and_frozen_ones_take_no_state():
    model = matrices()
    model[1].weight = model[0].weight
    model[3].requires_grad_(False)
    found = footprint(model)
    assert (found.weights, found.gradients) == (3 * 4 * MATRIX, 2 * 4 * MATRIX)
    assert found.optimizer_state == pytest.approx(2 * 8 * MATRIX, abs=100)


def test_a_real_a_meta_a_prepared_and_an_unbuilt_model_agree():
    prepared = Runtime("bf16-true", device="cpu").prepare(matrices())
    models = (matrices(), matrices().to("meta"), prepared, torch.compile(matrices(), backend="eager"), matrices)
    assert len({footprint(model, precision="bf16") for model in models}) == 1


def test_a_compiled_model_still_compiles_afterwards():
    graphs = []
    model = torch.compile(Runtime("bf16", device="cpu").prepare(matrices()), backend=lambda g, _: graphs.append(g) or g)
    footprint(model, precision="bf16")
    assert not graphs
    loss(model, 2)
    assert len(graphs) == 1


def test_a_compiled_function_may_ask():
    scaled = torch.compile(lambda x: x * footprint(matrices()).weights, backend="eager")
    assert scaled(torch.ones(())) == 4 * 4 * MATRIX


def test_the_model_and_the_random_streams_are_left_alone():
    def draws():
        return torch.rand(1).item(), random.random(), np.random.rand()

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    model = nn.Sequential(nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout()).eval()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    attributes = set(vars(model))
    seed()
    expected = draws()
    seed()
    predict_memory(model, lambda model, size: loss(model, size) * sum(draws()), batch_size=4, precision="bf16-true")
    assert draws() == expected
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert (model.training, set(vars(model)), model[0].weight.grad) == (False, attributes, None)


def test_a_model_far_larger_than_memory():
    width = 2**19  # A terabyte in each layer.
    build = functools.partial(matrices, 2, width)
    found = footprint(build, lambda model, size: model(torch.ones(size, width)), "bf16-true", optimizer=None)
    assert found.weights == 2 * 2 * width**2


@pytest.mark.parametrize("start", [1, 5000])
@pytest.mark.parametrize("budget", [4.3e6, 6e6, 1e9])
def test_the_largest_batch_fits_and_the_next_does_not(budget, start):
    largest = footprint(matrices, fit=budget, batch_size=start).largest_batch
    assert footprint(matrices, batch_size=largest).peak <= budget < footprint(matrices, batch_size=largest + 1).peak


@pytest.mark.parametrize("budget", ["1MiB", "3.5MiB"])
def test_a_budget_too_small_for_one_example(budget):
    prediction = predict_memory(matrices, loss, precision="fp32", fit=budget)
    assert prediction["fp32"].largest_batch == 0
    assert "none" in str(prediction)


def test_the_table_has_every_preset_and_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchao", None)
    prediction = predict_memory(matrices, loss)
    rows = {line.split()[0]: line for line in str(prediction).splitlines()}
    assert set(PRESETS) - set(rows) == {"auto"}
    assert rows["fp32"].split()[1:7] == ["1.0", "MiB", "1.0", "MiB", "2.0", "MiB"]
    assert rows["fp16-true"].endswith("inference")
    assert "fp8 needs torchao" in rows["fp8"]
    assert "fp8" not in prediction
    with pytest.raises(MezzoError, match="torchao"):
        predict_memory(matrices, loss, precision="fp8")


def test_layers_kept_in_fp32():
    policy = Policy.parse("bf16-true").replace(keep_fp32="0")
    assert footprint(matrices, precision=policy).weights == (4 + 3 * 2) * MATRIX


def test_code_may_branch_on_what_no_weight_affects():
    def masked_loss(model, batch_size):
        wanted = torch.arange(batch_size) % 2 == 0
        picked = model(torch.randn(batch_size, WIDTH))[wanted]
        assert len(picked) == wanted.sum().item() == sum(wanted.tolist()) == 32
        return picked.mean()

    assert footprint(matrices, masked_loss, batch_size=64).activations > 0


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: x if self.layer(x).sum() > 0 else -x, "item"),
        (lambda self, x: self.layer(x).nonzero(), "nonzero"),
        (lambda self, x: x[self.layer(x) > 0], "index"),
        (lambda self, x: self.layer(x).tolist(), "tolist"),
        (lambda self, x: x.add_(self.layer(x)).detach().numpy(), "numpy"),
    ],
)
def test_code_that_needs_values_is_named_with_its_line(forward, cause):
    with pytest.raises(MezzoError, match=rf"{cause}.* at .*test_predict.py:{forward.__code__.co_firstlineno},"):
        footprint(Call(forward, layer=matrices(1)))


def test_a_loss_that_calls_the_original_model_is_refused():
    model = matrices()
    with pytest.raises(MezzoError, match="first argument"):
        footprint(model, lambda _, batch_size: loss(model, batch_size))
    assert model[0].weight.grad is None


def test_a_tensor_that_outlives_the_prediction_is_reported():
    table = functools.cache(lambda: torch.ones(WIDTH, WIDTH))
    with pytest.warns(UserWarning, match="clear that cache"):
        footprint(matrices, lambda model, _: model(table()).sum())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "a function that builds one"),
        ({"model": nn.LazyLinear(4)}, "lazy"),
        ({"loss": nn.MSELoss()}, "function of the model and a batch size"),
        ({"loss": lambda model, size: model(torch.ones(size, WIDTH))}, "one element"),
        ({"loss": lambda model, size: loss(model, 1), "fit": "1G"}, "no more memory"),
        ({"optimizer": torch.optim.SGD(matrices().parameters())}, "Pass a class"),
        ({"batch_size": 0}, "batch_size"),
        ({"accumulate": 2, "release_gradients": True}, "release_gradients"),
        ({"precision": "bf61"}, "Unknown precision"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(MezzoError, match=message):
        predict_memory(**{"model": matrices, "loss": loss} | arguments)
