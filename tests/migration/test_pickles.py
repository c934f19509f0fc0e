"""What an earlier release pickled opens as if this one had prepared it."""

import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mezzo
from mezzo.engine.layers import kept_parameters, record_in
from mezzo.migration import _MOVED
from tests.migration.sample_objects import LEAN, PRESETS, TOKENS, Network, step
from tests.support import cpu_runtime, flat

FIXTURE = Path(__file__).parent / "release-1.pt"
KEPT = ("head", "embedding.weight")


@pytest.fixture
def cases():
    return torch.load(FIXTURE, weights_only=False)


def prepared_today(preset, model):
    rt = cpu_runtime(preset, KEPT)
    twin = Network()
    twin.load_state_dict(rt.full_state_dict(model))
    return rt, rt.prepare(twin)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_model_computes_what_it_did(cases, preset):
    model = cases[preset]["model"]
    outputs = model(TOKENS), model.encode(TOKENS)
    # Another CPU may sum in another order, which is far less than a layer in another format would change.
    torch.testing.assert_close(outputs, cases[preset]["outputs"], rtol=1e-5, atol=1e-5)
    assert kept_parameters(model) == {model.embedding.weight, *model.head.parameters()}


@pytest.mark.parametrize("preset", [preset for preset in PRESETS if preset not in ("fp16-true", "bf16-compact")])
def test_a_model_trains_as_one_that_was_prepared_today(cases, preset):
    model = cases[preset]["model"]
    rt, twin = prepared_today(preset, model)
    for each in (model, twin):
        optimizer = torch.optim.SGD(each.parameters(), lr=1e3)
        optimizer.zero_grad()
        (each(TOKENS).square().mean() * 1e-7).backward()  # It underflows fp16 without a loss scale.
        optimizer.step()
    assert torch.equal(flat(rt.full_state_dict(model).values()), flat(rt.full_state_dict(twin).values()))


@pytest.mark.parametrize("preset", LEAN)
def test_a_lean_optimiser_goes_on_under_its_own_preset(cases, preset):
    model = cases[preset]["model"]
    optimizer = cases[preset]["optimizer"]
    rt, twin = prepared_today(preset, model)
    twins_optimizer = rt.prepare(torch.optim.AdamW(twin.parameters()))
    twins_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer)
    step(twin, twins_optimizer)
    assert dict(optimizer.state[model.body[0].weight].items())["exp_avg"].element_size() == rt.policy.moments.itemsize
    assert torch.equal(flat(rt.full_state_dict(model).values()), flat(rt.full_state_dict(twin).values()))


def test_split_weights_keep_all_their_bits(cases):
    case = cases["bf16-split"]
    rt = case["runtime"]
    assert rt.policy == mezzo.Policy.parse("bf16-split").replace(keep_fp32=KEPT)
    torch.testing.assert_close(rt.full_state_dict(case["model"]), case["weights"], rtol=0, atol=0)

    thirds = {key: value / 3 for key, value in case["weights"].items()}
    case["model"].load_state_dict(thirds)
    torch.testing.assert_close(rt.full_state_dict(case["model"]), thirds, rtol=0, atol=0)
    with case["ema"].applied():
        torch.testing.assert_close(rt.full_state_dict(case["model"]), case["weights"], rtol=0, atol=0)


def test_a_pipeline_still_works_in_fp32(cases):
    pipeline, (_, expected) = cases["pipeline"]
    latents_dtype, output = pipeline(torch.ones(2, dtype=torch.bfloat16))
    assert latents_dtype is torch.float32
    torch.testing.assert_close(output, expected)
    assert record_in(pipeline.components["model"]).follows_pipeline


def test_saving_again_leaves_nothing_of_the_earlier_release(cases):
    file = io.BytesIO()
    torch.save(cases, file)
    assert [word for word in (b"mezzo.migration", b"_mezzo_", b"__setstate__") if word in file.getvalue()] == []


def test_a_fresh_process_needs_only_torch_load():
    code = (
        f"import torch; print(torch.load({str(FIXTURE)!r}, weights_only=False)['bf16']['model'](torch.arange(2)).shape)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2])
    assert printed.strip() == "torch.Size([2, 6])"


@pytest.mark.parametrize(("module", "name"), [(module, name) for module, names in _MOVED.items() for name in names])
def test_every_moved_name_has_a_home(module, name):
    assert callable(pickle.loads(f"c{module}\n{name}\n.".encode()))
