"""Gradients from `torch.func`, and batches of gradients, against float64."""

import copy

import pytest
import torch
from torch import func, nn

from mezzo import Runtime
from tests import pretend_cuda
from tests.support import flat, relative_error, small_network


def weights_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def gradient(model, loss, x):
    return flat(func.grad(loss)(weights_of(model), x).values())


def per_sample(model, loss, x):
    return flat(func.vmap(func.grad(loss), (None, 0))(weights_of(model), x).values())


def through_vmap(model, loss, x):
    return flat(func.grad(lambda weights: func.vmap(loss, (None, 0))(weights, x).mean())(weights_of(model)).values())


def pulled_back(model, loss, x):
    value, pull_back = func.vjp(lambda x: loss({}, x), x)
    return pull_back(torch.ones_like(value))[0]


def jacobian(model, loss, x):
    return func.jacrev(lambda x: torch.stack([loss({}, x), loss({}, 2 * x)]))(x)


def batched(model, loss, x):
    return torch.autograd.functional.jacobian(lambda x: torch.stack([loss({}, x), loss({}, 2 * x)]), x, vectorize=True)


def hessian_times_vector(model, loss, x):
    return func.jvp(func.grad(lambda x: loss({}, x)), (x,), (64 * x,))[1]


def after_inner_step(model, loss, x):
    weights = dict(model.named_parameters())
    slopes = func.grad(loss)(weights, x)
    size = flat(slopes.values()).norm()
    loss({name: weights[name] - 0.1 * slopes[name] / size for name in weights}, x).backward()
    return flat(weight.grad for weight in weights.values())


@pytest.mark.parametrize(
    "derive",
    [gradient, per_sample, through_vmap, pulled_back, jacobian, batched, hessian_times_vector, after_inner_step],
)
@pytest.mark.parametrize(("precision", "factor"), [("fp16", 2**-19), ("fp16", 2**6), ("bf16-true", 1)])
def test_a_transform_gives_true_units_and_keeps_small_gradients(device, precision, factor, derive):
    def run(model, x):
        def loss(weights, x):
            return func.functional_call(model, weights, x).square().mean() * factor

        return derive(model, loss, x)

    if derive is hessian_times_vector and device.type == "cuda" and pretend_cuda.is_active():
        pytest.skip("the pretend device has no forward-mode differentiation")
    model = small_network().to(device)
    x = torch.randn(16, 8, device=device)
    exact = run(copy.deepcopy(model).double(), x.double())
    found = run(Runtime(precision, device).prepare(model), x)
    assert relative_error(found, exact) < (2**-7 if precision == "fp16" else 2**-5)


def test_a_million_outputs_keep_their_gradients_in_a_region(device):
    def loss(weight, x):
        return nn.functional.mse_loss(x @ weight, targets.to(x.dtype))

    targets = 1e-3 * torch.randn(1024, 1024, device=device)
    x = torch.randn(1024, 8, device=device)
    weight = torch.zeros(8, 1024, device=device)
    with Runtime("fp16", device).autocast():
        found = func.grad(loss)(weight, x)
    assert 0 < relative_error(found, func.grad(loss)(weight.double(), x.double())) < 2**-8
