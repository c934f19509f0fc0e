"""Matmuls that are no layer's stay in fp32, and a layer's are lowered."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mezzo import Runtime
from tests.support import HALF_DTYPES, Call, cpu_runtime, relative_error

# P positions, C coordinates, F frequencies.
ANGLES = {
    "@": lambda x_PC, w_CF: x_PC @ w_CF,
    "einsum": lambda x_PC, w_CF: torch.einsum("pc,cf->pf", x_PC, w_CF),
    "einsum with an ellipsis": lambda x_PC, w_CF: torch.einsum("...c, cf", x_PC, w_CF),
    "bmm": lambda x_PC, w_CF: torch.bmm(x_PC[None], w_CF[None])[0],
    "addmm": lambda x_PC, w_CF: torch.addmm(x_PC.new_zeros(()), x_PC, w_CF),
    "addr": lambda x_PC, w_CF: torch.addr(x_PC.new_zeros(()), x_PC[:, 0], w_CF[0]),
    "inner": lambda x_PC, w_CF: torch.inner(x_PC, w_CF.T),
    "outer": lambda x_PC, w_CF: torch.outer(x_PC[:, 0], w_CF[0]),
    "multi_dot": lambda x_PC, w_CF: torch.linalg.multi_dot([x_PC, w_CF]),
    "linear": lambda x_PC, w_CF: F.linear(x_PC, w_CF.detach().T),
}


@pytest.mark.parametrize("spelling", ANGLES)
@pytest.mark.parametrize(("coordinates", "is_learned"), [(1, False), (3, True)])
@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_positions_times_frequencies_stay_fp32_in_a_model(device, precision, coordinates, is_learned, spelling):
    frequencies = torch.rand(coordinates, 64, device=device)
    model = Call(
        lambda self, x: ANGLES[spelling](x, self.frequencies).cos(),
        frequencies=nn.Parameter(frequencies) if is_learned else frequencies,
        layer=nn.Linear(8, 8),
    )
    positions = 2000 * torch.rand(2**14, coordinates, device=device)
    exact = ANGLES[spelling](positions.double(), frequencies.double()).cos()
    assert relative_error(Runtime(precision, device).prepare(model)(positions), exact) < 1e-3
    assert model.layer.weight.element_size() == (2 if precision == "bf16-true" else 4)


@pytest.mark.parametrize("spelling", ["@", "einsum", "addmm", "inner"])
def test_fourier_features_of_many_inputs_stay_fp32(spelling):
    model = Call(lambda self, x: ANGLES[spelling](x, self.table).sin(), table=30 * torch.randn(24, 64))
    x = torch.randn(100, 24)
    exact = model(x)
    assert torch.equal(cpu_runtime("bf16").prepare(model)(x), exact)


def test_a_fixed_filter_stays_fp32():
    def variance(self, image):
        blur = torch.full((1, 1, 3, 3), 1 / 9)
        return F.conv2d(image * image, blur) - F.conv2d(image, blur) ** 2

    image = (100 + torch.randn(1, 1, 8, 8)).requires_grad_()
    assert torch.equal(cpu_runtime("bf16").prepare(Call(variance))(image), variance(None, image))


def test_positions_stay_fp32_in_a_compiled_model():
    model = Call(lambda self, x: (x @ self.table).sin(), table=torch.rand(2, 16))
    x = 2000 * torch.rand(100, 2)
    exact = model(x)
    compiled = torch.compile(cpu_runtime("bf16").prepare(model), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), exact)


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_models_layers_are_lowered_however_they_are_written(mode, is_frozen):
    def forward(self, x):
        heads = x.view(2, 4, 8)
        results = [
            x @ self.weight,
            x @ self.weight.T,
            torch.einsum("bi,oi->bo", x, self.weight),
            F.linear(x, F.normalize(self.weight)),
            F.linear(x[:, :2], self.weight[:, :2]),
            heads @ heads.mT,
            x[:, :2].softmax(-1) @ (x @ self.weight)[:2],
        ]
        return {result.dtype for result in results}

    model = cpu_runtime("bf16").prepare(Call(forward, weight=nn.Parameter(torch.randn(8, 8), not is_frozen)))
    with mode():
        assert model(torch.randn(8, 8)) == {torch.bfloat16}


DATA_WORK = {
    "rotation": lambda x: x[:, :2] @ x[:2, :2],
    "covariance": lambda x: torch.einsum("ni,nj->ij", x, x),
    "projection": lambda x: F.linear(x, x[:16]),
    "filter": lambda x: F.conv1d(x[None, :16], x[:16, :5][None]),
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None, :16]] * 3),
}


@pytest.mark.parametrize("work", DATA_WORK)
@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
def test_outside_a_model_only_a_trainable_or_16_bit_operand_lowers_a_matmul(device, precision, dtype, work):
    x = torch.randn(2**14, 64, device=device)
    in_region = Runtime(precision, device).autocast()(DATA_WORK[work])
    assert torch.equal(in_region(x), DATA_WORK[work](x))
    x = x[:64].clone()
    assert in_region(x.to(dtype)).dtype is dtype
    assert in_region(x.requires_grad_()).dtype is (torch.float32 if work == "rotation" else dtype)


def test_a_hand_written_step_in_a_region_is_that_of_fp32():
    def precondition(grad):
        return torch.linalg.solve(grad @ grad.T + 1e-12 * torch.eye(16), grad)

    grad = 1e-5 * torch.randn(16, 32)
    assert torch.equal(cpu_runtime("fp16").autocast()(precondition)(grad), precondition(grad))


def test_an_optimizer_that_multiplies_steps_in_a_region_as_outside():
    def stepped(layer):
        layer.weight.grad = torch.full_like(layer.weight, 1e-5)
        torch.optim.Adafactor([layer.weight]).step()
        return layer.weight

    layer = nn.Linear(16, 16)
    expected = stepped(copy.deepcopy(layer))
    assert torch.equal(cpu_runtime("fp16").autocast()(stepped)(layer), expected)
