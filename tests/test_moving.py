"""The pages in docs/moving: the old loop, the new loop and the import of the old checkpoint all run as written."""

import copy
import os
import re
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_, parameters_to_vector
from torch.utils.data import DataLoader, TensorDataset

import mezzo

PAGES = Path(__file__).parent.parent / "docs/moving"
# Uneven, with a short last group of four, so that a loop which groups or weighs them otherwise would show.
BATCHES = [rows.tolist() for rows in torch.arange(96).split([24, 8, 8, 8, 8, 8, 8, 16, 8])]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    from accelerate.state import AcceleratorState, GradientState

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ), torch.compiler.set_stance("force_eager"):  # torchao compiles its step.
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture
def model():
    # torchao holds a moment in 8 bits from 4096 values on.
    return nn.Sequential(OrderedDict(body=nn.Linear(64, 64), activation=nn.Tanh(), head=nn.Linear(64, 16)))


@pytest.fixture
def data():
    return TensorDataset(torch.randn(96, 64) / 2, torch.randint(16, (96,)))


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", (PAGES / f"{page}.md").read_text(), re.DOTALL | re.MULTILINE)


def run(blocks, model, data):
    names = {"model": copy.deepcopy(model), "loader": DataLoader(data, batch_sampler=BATCHES)}
    exec("\n".join(blocks), names)
    return names


def train_in_float64(model, data, accumulate, clipped_and_scheduled):
    model = copy.deepcopy(model).double()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=10)
    for first in range(0, len(BATCHES), accumulate):
        optimizer.zero_grad()
        for rows in BATCHES[first : first + accumulate]:
            x, y = data[rows]
            (F.cross_entropy(model(x.double()), y) / accumulate).backward()
        if clipped_and_scheduled:
            clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if clipped_and_scheduled:
            scheduler.step()
    return model, optimizer


def weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu().double()


def moments(optimizer, name="exp_avg"):
    return torch.cat([state[name].dequantize().flatten().cpu().double() for state in optimizer.state.values()])


def error(value, reference):
    return (value - reference).norm() / reference.norm()


@pytest.mark.parametrize("page", ["autocast", "accelerate", "fabric"])
def test_the_new_loop_takes_the_steps_of_the_old_one_and_resumes_it(page, model, data):
    before, after, importing = blocks_of(page)
    _, exact = train_in_float64(model, data, accumulate=4, clipped_and_scheduled=True)
    old, new = run([before], model, data), run([after], model, data)
    # A first moment is linear in the gradients, so it has only their error: a few roundings of 2**-9.
    assert error(moments(new["optimizer"]), moments(exact)) < 2**-6
    assert error(moments(old["optimizer"]), moments(exact)) < 2**-6
    assert new["scheduler"].get_last_lr() == [exact.param_groups[0]["lr"]]

    new["scheduler"].step()  # Or it would agree with the old one without being loaded.
    exec(importing, new)
    assert torch.equal(weights(new["model"]), weights(old["model"]))
    assert torch.equal(moments(new["optimizer"]), moments(old["optimizer"]))
    assert new["scheduler"].get_last_lr() == old["scheduler"].get_last_lr()
    new["model"](data[:8][0].to(new["rt"].device)).square().mean().backward()
    new["optimizer"].step()
    assert not torch.equal(weights(new["model"]), weights(old["model"]))


def test_the_compact_loop_follows_adamw_and_takes_over_torchaos_moments(model, data):
    before, after, importing, _ = blocks_of("torchao")
    exact, _ = train_in_float64(model, data, accumulate=1, clipped_and_scheduled=False)
    old, new = run([before], model, data), run([after], model, data)
    # Weights up to 2**-3 lie 2**-11 apart in bf16, which is half a step, so rounding is a tenth of nine steps' travel.
    assert error(weights(new["model"]) - weights(model), weights(exact) - weights(model)) < 2**-2

    exec(importing, new)
    assert torch.equal(weights(new["model"]), weights(old["model"]))
    assert {state["exp_avg_codes"].dtype for state in new["optimizer"].state_dict()["state"].values()} == {torch.uint8}
    wide = mezzo.Runtime("fp32", "cpu")
    plain = wide.prepare(torch.optim.AdamW(wide.prepare(model).parameters()))
    wide.load("runs/moved", model=model, optimizer=plain)
    for name in ("exp_avg", "exp_avg_sq"):  # 127 codes over up to 16 binades are at most 2**-3 apart.
        assert error(moments(plain, name), moments(old["optimizer"], name)) < 2**-3


@pytest.mark.usefixtures("fp8_at_any_width")
def test_the_float8_example_converts_all_but_the_head(model, data):
    new = run(["import mezzo, torch", blocks_of("torchao")[-1]], model, data)
    x = data[:][0]
    with torch.no_grad():
        body, head = (error(new["model"][i](x.to(new["rt"].device)).cpu(), model[i](x)) for i in (0, 2))
    assert head < 2**-20
    assert 2**-7 < body < 2**-4  # More than bf16's rounding, and within e4m3's.
