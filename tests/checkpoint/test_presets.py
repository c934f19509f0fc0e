"""A checkpoint from any preset loads in any other."""

import itertools
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from mezzo import MezzoError
from tests.support import LEAN_PRESETS, cpu_runtime, flat, relative_error, small_network

MOMENT_ERRORS = {"bf16-minimal": 0.25, "bf16-true": 2**-7, "bf16-compact": 2**-3}


def build(precision, kind=torch.optim.AdamW):
    rt = cpu_runtime(precision, ("2.bias",))
    model = small_network()
    model, optimizer = rt.prepare(model, kind(model.parameters(), lr=0.01))
    return rt, {"model": model, "optimizer": optimizer, "update": rt.updater(optimizer, accumulate=2)}


def train(state, calls):
    for call in calls:
        x = torch.randn(16, 8, generator=torch.Generator().manual_seed(call))
        state["update"](state["model"](x).square().mean() / 8)


def in_fp32(state):
    """The weights and both moments."""
    model, optimizer = cpu_runtime("fp32").prepare(state["model"], state["optimizer"])
    moments = [flat(optimizer.state[p][name] for p in model.parameters()) for name in ("exp_avg", "exp_avg_sq")]
    return flat(model.parameters()), *moments


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(("fp16", *LEAN_PRESETS), 2)))
def test_weights_moments_and_a_half_finished_group_carry_over(tmp_path, saved, loaded):
    rt, first = build(saved)
    train(first, range(7))
    rt.save(tmp_path, **first)
    rt, second = build(loaded)
    rt.load(tmp_path, **second)
    assert second["update"].flush().grad_norm == pytest.approx(first["update"].flush().grad_norm, rel=1e-6)
    rt.load(tmp_path, **second)
    cpu_runtime(saved).load(tmp_path, **first)
    weights, *moments = map(relative_error, in_fp32(second), in_fp32(first))
    assert weights <= (2**-8 if loaded in MOMENT_ERRORS else 0)
    assert max(moments) <= MOMENT_ERRORS.get(loaded, 0)


@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
def test_the_general_route_resumes_bit_for_bit(tmp_path, precision):
    (rt, first), (other_rt, second) = (build(precision, torch.optim.NAdam) for _ in range(2))
    train(first, range(5))
    rt.save(tmp_path, **first)
    other_rt.load(tmp_path, **second)
    for state in (first, second):
        train(state, range(5, 10))
    assert torch.equal(*(flat(rt.full_state_dict(state["model"]).values()) for state in (first, second)))


@pytest.mark.parametrize("precision", [*LEAN_PRESETS, "fp16-true"])
def test_exported_weights_load_in_transformers(tmp_path, precision):
    rt = cpu_runtime(precision)
    config = GPT2Config(vocab_size=20, n_embd=16, n_layer=1, n_head=2, n_positions=8)
    weights = rt.full_state_dict(rt.prepare(GPT2LMHeadModel(config)))
    assert weights["lm_head.weight"].data_ptr() == weights["transformer.wte.weight"].data_ptr()
    plain = GPT2LMHeadModel(config)
    plain.load_state_dict(weights)
    plain.save_pretrained(tmp_path)
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(loaded[key], value.float()) for key, value in weights.items())


def test_a_failed_load_leaves_split_weights_whole(tmp_path):
    class Refusing:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            raise ValueError

    rt, first = build("bf16-split")
    _, second = build("bf16-split")
    train(first, range(2))
    rt.save(tmp_path, **first, last=Refusing())
    before = flat(rt.full_state_dict(second["model"]).values())
    with pytest.raises(MezzoError, match="'last'"):
        rt.load(tmp_path, **second, last=Refusing())
    assert torch.equal(flat(rt.full_state_dict(second["model"]).values()), before)


def test_the_committed_checkpoint_with_8_bit_moments_opens_whole():
    """Beside the codes it holds what the release that saved it decoded them to."""
    rt, state = build("fp32")
    ema = rt.ema(state["model"], 0.5)
    values = rt.load(Path(__file__).parent / "version-1-compact", **state, ema=ema)
    assert [torch.equal(*pair) for pair in zip(in_fp32(state), values["decoded"], strict=True)] == [True] * 3
    assert torch.equal(flat(ema.state_dict()["weights"].values()), values["average"])
    assert state["update"].flush().stepped


@pytest.mark.parametrize("through", ["rt.save", "torch.save"])
def test_a_split_weight_that_is_frozen_again_when_it_loads_keeps_the_bits_that_it_trained(through, tmp_path):
    rt = cpu_runtime("bf16-split")
    trained = rt.prepare(small_network())
    resumed = rt.prepare(small_network().requires_grad_(False))
    if through == "rt.save":
        rt.save(tmp_path, model=trained)
        rt.load(tmp_path, model=resumed)
    else:
        torch.save(trained.state_dict(), tmp_path / "model.pt")
        resumed.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert torch.equal(*(flat(rt.full_state_dict(model).values()) for model in (trained, resumed)))
