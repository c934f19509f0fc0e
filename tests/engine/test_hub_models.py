"""Small random copies of models from transformers and diffusers, built from their configs."""

import copy

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, T5Config, T5EncoderModel

from mezzo.engine import rules
from mezzo.policy import PRESETS
from tests.integrations.tiny_diffusers import conditional_unet, mochi_transformer
from tests.support import HALF_DTYPES, LEAN_PRESETS, Call, cpu_runtime, flat, output_dtypes, relative_error

EVERY_PRESET = [name for name, policy in PRESETS.items() if not (policy.candidates or policy.frozen)]
pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")


@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
def test_a_transformers_model_generates_and_saves(tmp_path, precision, dtype):
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=None)
    model, tokens = GPT2LMHeadModel(config).eval(), torch.randint(50, (1, 6))
    exact = model(tokens).logits
    output = cpu_runtime(precision).prepare(model)(tokens, use_cache=True)
    assert (output.logits.dtype, output["logits"].dtype) == (torch.float32, torch.float32)
    assert output.past_key_values.layers[0].keys.dtype is dtype
    assert 1e-5 < relative_error(output.logits, exact) < 4 * torch.finfo(dtype).eps
    assert model.generate(tokens, max_new_tokens=4)[0, 6] == output.logits[0, -1].argmax()
    model.save_pretrained(tmp_path)
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits, exact)


def t5():
    return T5EncoderModel(
        T5Config(vocab_size=16, d_model=16, d_kv=4, d_ff=32, num_layers=1, num_heads=4, dropout_rate=0)
    )


@pytest.mark.parametrize("is_strict", [False, True])
@pytest.mark.parametrize("precision", ["bf16-true", "fp16-true"])
def test_the_lists_of_fp32_layers_mean_what_they_do_in_transformers(precision, is_strict):
    model, rt = t5(), cpu_runtime(precision)
    if is_strict:
        model._keep_in_fp32_modules_strict = ["wo"]
    seen = output_dtypes(rt.prepare(model))
    model(torch.arange(4)[None])
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    expected = torch.float32 if is_strict or precision == "fp16-true" else torch.bfloat16
    assert (model.get_submodule(name).weight.dtype, seen[name]) == (expected, expected)


def test_the_one_list_of_diffusers_holds_under_bf16():
    model = conditional_unet()
    model._keep_in_fp32_modules = ["time_embedding"]
    cpu_runtime("bf16-true").prepare(model)
    assert (model.time_embedding.linear_1.weight.dtype, model.conv_in.weight.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_a_checkpoint_with_the_listed_layers_in_fp32_loads_and_trains_on(tmp_path, precision):
    weights = []
    for keep, move in (("wo", "save"), ((), "load")):
        rt, model = cpu_runtime(precision, keep), t5()
        model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
        for step in range(3):
            if step == 2:
                getattr(rt, move)(tmp_path / "saved", model=model, optimizer=optimizer)
            rt.updater(optimizer)(model(torch.arange(4)[None]).last_hidden_state[..., 0].sum())
        weights.append(model.encoder.block[0].layer[1].DenseReluDense.wo.weight.detach().float())
    assert relative_error(*weights) < 2**-6


def unet_case():
    return conditional_unet(), (torch.randn(2, 4, 8, 8), torch.tensor([3, 999]), torch.randn(2, 5, 16))


def mochi_case():
    mask = torch.arange(5) < torch.tensor([[5], [3]])
    return mochi_transformer(), (torch.randn(2, 12, 2, 8, 8), torch.randn(2, 5, 16), torch.tensor([3.0, 998.7]), mask)


def output_and_gradient(model, inputs, rt):
    if not rt.policy.trains:
        with torch.no_grad():
            return rt.prepare(model)(*inputs).sample, None
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    gradients = []

    def record():
        gradients.append(flat(p.grad.float() for p in model.parameters() if p.grad is not None))

    output = model(*inputs).sample
    assert rt.updater(optimizer, before_step=record)(output.square().mean() / 8).stepped
    return output.detach(), gradients[0]


def rounding(policy):
    """The gap between 1 and the next value in the narrowest format that the preset's products use."""
    return 2**-3 if policy.fp8 else 2**-10 if policy.tf32 else torch.finfo(policy.compute).eps


@pytest.mark.parametrize("precision", EVERY_PRESET)
@pytest.mark.parametrize("case", [unet_case, mochi_case])
def test_a_checkpointed_diffusers_model_follows_plain_fp32(case, precision):
    (exact, inputs), rt = case(), cpu_runtime(precision, ("pos_frequencies",) if case is mochi_case else ())
    plain, checkpointed = copy.deepcopy(exact), copy.deepcopy(exact)
    checkpointed.enable_gradient_checkpointing()
    expected = exact(*inputs).sample
    (expected.square().mean() / 8).backward()

    output, gradient = output_and_gradient(checkpointed, inputs, rt)
    assert output.dtype is torch.float32
    assert relative_error(output, expected) < 2 * rounding(rt.policy)
    assert precision == "fp32" or relative_error(output, expected) > rounding(rt.policy) / 20
    if rt.policy.trains:
        exact_gradient = flat(p.grad for p in exact.parameters() if p.grad is not None)
        assert relative_error(gradient, exact_gradient) < 3 * rounding(rt.policy)
        if not rt.policy.activations:  # A checkpoint recomputes exactly what would have been saved in int8.
            assert torch.equal(gradient, output_and_gradient(plain, inputs, rt)[1])


@pytest.fixture
def notices(caplog):
    rules._notice_widening.cache_clear()
    return lambda: [message for message in caplog.messages if "has rounded it" in message]


@pytest.mark.parametrize("precision", ["bf16", "bf16-split", "bf16-true", "bf16-compact", "bf16-minimal", "fp16-true"])
def test_learned_rotary_frequencies_keep_their_bits(notices, precision):
    original, inputs = mochi_case()

    def cosines(model):
        seen = []
        model.rope.register_forward_hook(lambda module, args, output: seen.append(output[0]))
        model(*inputs)
        return seen[0]

    exact = cosines(copy.deepcopy(original))
    assert torch.equal(cosines(cpu_runtime(precision).prepare(copy.deepcopy(original))), exact)
    assert notices() == []


@pytest.mark.parametrize("arrives", [torch.float32, torch.bfloat16])
def test_a_layer_that_its_model_runs_in_fp32_is_named_once_if_prepare_rounded_it(notices, arrives):
    def route(self, x):
        with torch.autocast("cpu", enabled=False):
            return sum(block["router"](x) for block in self.blocks) + x.to(torch.float32)

    blocks = nn.ModuleList(nn.ModuleDict({"router": nn.Linear(4, 4, bias=False)}) for _ in range(3))
    cpu_runtime("bf16-true").prepare(Call(route, blocks=blocks).to(arrives))(torch.ones(4))
    assert ["'blocks.*.router.weight'" in notice for notice in notices()] == [True] * (arrives is torch.float32)
