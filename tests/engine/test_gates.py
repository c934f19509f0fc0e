"""A sigmoid that gives a probability runs in fp32, and one that gates an activation costs no memory."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mezzo import Runtime
from tests.support import Call, cpu_runtime, pretend_native, relative_error

PROBABILITIES = {
    "function": lambda self, h, mask: torch.sigmoid(h),
    "method": lambda self, h, mask: h.sigmoid().flatten(),
    "layer": lambda self, h, mask: self.squash(h),
    "expit": lambda self, h, mask: torch.special.expit(h),
    "masked": lambda self, h, mask: mask * F.sigmoid(h),
    "joint": lambda self, h, mask: torch.sigmoid(h) * torch.sigmoid(h),
    "in a product's logarithm": lambda self, h, mask: (h * torch.sigmoid(h).log() / h).exp(),
}


@pytest.mark.parametrize("spelling", PROBABILITIES)
@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_a_confident_probability_keeps_its_loss_and_its_gradient(device, precision, spelling):
    def loss_and_slope(model):
        probability = model(x)
        loss = F.binary_cross_entropy(probability, torch.zeros_like(probability))
        return loss, torch.autograd.grad(loss, model.layer.bias)[0]

    def forward(self, x):
        hidden = self.layer(x)
        return PROBABILITIES[spelling](self, hidden, torch.ones_like(hidden, dtype=torch.bool))

    model = Call(forward, layer=nn.Linear(8, 1024), squash=nn.Sigmoid()).to(device)
    nn.init.constant_(model.layer.bias, 9)
    x = torch.randn(1024, 8, device=device)
    exact = loss_and_slope(model)
    assert max(map(relative_error, loss_and_slope(Runtime(precision, device).prepare(model)), exact)) < 2**-6


GATES = {
    "swish": lambda self, x, h: h * torch.sigmoid(h),
    "quick gelu": lambda self, x, h: h * torch.sigmoid(1.702 * h),
    "on the left": lambda self, x, h: self.up(x).sigmoid() * h,
    "layer": lambda self, x, h: h * self.squash(h),
    "of a layer": lambda self, x, h: self.up(x) * F.sigmoid(h),
}


@pytest.mark.parametrize("spelling", GATES)
def test_a_gate_keeps_only_16_bit_tensors_for_backward(monkeypatch, spelling):
    pretend_native(monkeypatch, "bf16")
    layers = {"gate": nn.Linear(8, 32), "up": nn.Linear(8, 32), "squash": nn.Sigmoid()}
    model = cpu_runtime("bf16").prepare(Call(lambda self, x: GATES[spelling](self, x, self.gate(x)), **layers))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        for _ in range(20):  # Python changes the instructions of code that runs often.
            model(torch.randn(4, 8))
    assert {tensor.dtype for tensor in saved if tensor.ndim} == {torch.bfloat16}
