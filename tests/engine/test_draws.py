"""Draws and positions that take their dtype from a 16-bit activation are those of fp32."""

import pytest
import torch
import torch.nn.functional as F
from torch import distributions, nn

from mezzo import Runtime
from tests.support import Call, cpu_runtime

DRAWS = {
    "rand_like": torch.rand_like,
    "randn_like": torch.randn_like,
    "randint_like": lambda h: torch.randint_like(h, 1000),
    "rand": lambda h: torch.rand(h.shape, dtype=h.dtype, device=h.device),
    "uniform_": lambda h: torch.empty_like(h).uniform_(),
    "normal_": lambda h: h.new_empty(h.shape).normal_(0, 2),
    "normal": lambda h: torch.normal(h, 1.0),
    "poisson": lambda h: torch.poisson(h + 1024),
    "multinomial": lambda h: torch.multinomial(h + 1, 1),
    "gumbel_softmax": F.gumbel_softmax,
    "Normal": lambda h: distributions.Normal(h, 1).rsample(),
    "Uniform": lambda h: distributions.Uniform(h, h + 1).sample(),
    "Gamma": lambda h: distributions.Gamma(h + 2, 1).sample(),
    "arange": lambda h: torch.arange(5000, dtype=h.dtype, device=h.device),
    "linspace": lambda h: torch.linspace(0, 1, 5000, dtype=h.dtype, device=h.device),
}


def drawn(model, x):
    torch.manual_seed(1)
    return model(x)


@pytest.mark.parametrize("draw", DRAWS)
@pytest.mark.parametrize(("precision", "mode"), [("bf16-true", torch.enable_grad), ("fp16", torch.inference_mode)])
def test_a_model_draws_what_it_draws_in_fp32(device, precision, mode, draw):
    model = Call(lambda self, x: DRAWS[draw](self.layer(x)), layer=nn.Linear(8, 1024, bias=False)).to(device)
    x = torch.zeros(1024, 8, device=device)
    exact = drawn(model, x)
    Runtime(precision, device).prepare(model)
    with mode():
        assert torch.equal(drawn(model, x), exact)
    assert model.layer.weight.element_size() == (2 if precision == "bf16-true" else 4)


def test_a_compiled_model_draws_in_fp32():
    model = Call(lambda self, x: torch.rand_like(self.layer(x)) + torch.arange(len(x))[:, None], layer=nn.Linear(8, 8))
    x = torch.zeros(64, 8)
    exact = drawn(model, x)
    compiled = torch.compile(cpu_runtime("bf16").prepare(model), backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(drawn(compiled, x), exact)


@pytest.mark.parametrize("draw", [lambda weight: weight.data.uniform_(), torch.rand_like])
def test_a_draw_that_stays_in_16_bits_is_rounded_from_fp32_and_below_one(draw):
    weight = nn.Parameter(torch.empty(2**20, dtype=torch.bfloat16))
    found = drawn(cpu_runtime("bf16").autocast()(draw), weight)
    assert torch.equal(found, drawn(torch.rand, 2**20).bfloat16().clamp(max=1 - 2**-8))


def test_a_draw_into_part_of_a_tensor_reaches_that_tensor():
    def forward(self, x):
        hidden = self.layer(x).detach()
        hidden[0].uniform_(5, 6)
        return hidden

    hidden = cpu_runtime("bf16").prepare(Call(forward, layer=nn.Linear(8, 512)))(torch.zeros(2, 8))
    assert 5 <= hidden[0].min() < hidden[0].max() < 6


def test_outside_a_model_a_named_dtype_stands():
    with cpu_runtime("bf16").autocast():
        named = torch.rand(4, dtype=torch.bfloat16)
        assert (named.dtype, torch.rand_like(named).dtype) == (torch.bfloat16, torch.float32)
