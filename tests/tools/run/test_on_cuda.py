"""Scripts for CUDA on CUDA, where nothing is redirected and backward runs on autograd's own thread."""

import copy

import pytest
import torch
from torch import nn

from mezzo.tools.run.table import Launch
from tests.engine.test_backward import CHECKPOINTS, TINY, gradients, tolerance
from tests.pretend_cuda.counters import waits
from tests.support import Call, flat, output_dtypes, relative_error, small_network

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "bf16-split": torch.bfloat16}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_checkpointed_script_gets_true_gradients(cuda, precision, kind):
    def forward(self, x):
        return CHECKPOINTS[kind](self.block, self.first(x), self.block.parameters())

    def script(model, x):
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0)
        for _ in range(2):
            optimizer.zero_grad()
            (model(x.cuda()).square().mean() * TINY).backward()
            optimizer.step()
        return gradients(model)

    model = Call(forward, first=nn.Linear(8, 8), block=small_network())
    x = torch.randn(16, 8)
    expected = script(copy.deepcopy(model).double(), x.double())
    with Launch("cuda", precision).applied():
        found = script(model, x)
    assert relative_error(found, expected) < tolerance(precision)


@pytest.mark.parametrize(("precision", "dtype"), PRECISIONS.items())
def test_the_precision_overrides_a_scripts_autocast_and_scaler(cuda, precision, dtype):
    def script(model, uses_amp):
        start = flat(model.parameters()).double()
        optimizer = torch.optim.SGD(model.cuda().parameters(), lr=0.5)
        scaler = torch.amp.GradScaler(enabled=uses_amp)
        for _ in range(4):
            with torch.autocast("cuda", torch.float16, enabled=uses_amp):
                loss = (model(x.cuda()) - 1).square().mean()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return flat(model.parameters()).double().cpu() - start

    model = small_network()
    x = torch.randn(16, 8)
    expected = script(copy.deepcopy(model), uses_amp=False)
    dtypes = output_dtypes(model)
    with Launch("cuda", precision).applied():
        found = script(model, uses_amp=True)
    assert dtypes["0"] is dtype
    assert relative_error(found, expected) < tolerance(precision)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_script_waits_for_the_device_once_a_step(cuda, precision, set_to_none):
    with Launch("cuda", precision).applied():
        model = nn.Sequential(small_network(), nn.BatchNorm1d(4)).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        x = torch.randn(16, 8).cuda()
        for _ in range(3):
            with waits() as places:
                model(x).square().mean().backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad(set_to_none)
    assert len(places) == 1, places
