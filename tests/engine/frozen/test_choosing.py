"""Which weights are packed, and whole models against plain PyTorch on the unpacked values."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import mezzo
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from mezzo.kernels import frozen
from tests.engine.frozen.test_tensor import runtime, saved_shapes, with_twin
from tests.support import Call, relative_error


def bits(model):
    return {name: weight.bits for name, weight in model.named_parameters() if isinstance(weight, PackedWeight)}


class Codes(nn.Parameter):
    """As another library's quantised weight."""


def test_what_is_written_to_shared_small_or_not_a_layers_is_left_alone():
    model = nn.ModuleDict(
        {
            "packed": nn.Linear(64, 64),
            "kept": nn.Linear(64, 64),
            "score": nn.Linear(64, 2),
            "narrow": nn.Linear(8, 64),
            "types": nn.Embedding(2, 64),
            "bounded": nn.Embedding(100, 64, max_norm=1.0),
            "tied_to_bounded": nn.Linear(64, 100),
            "bag": nn.EmbeddingBag(90, 64),
            "norm": nn.LayerNorm((64, 64)),
            "rnn": nn.LSTM(64, 64),
            "normed": nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 64, 32)),
            "spectral": nn.utils.spectral_norm(nn.Conv1d(64, 64, 32)),
            "one": nn.Linear(64, 64),
            "other": nn.Linear(64, 64),
            "float64": nn.Linear(64, 64).double(),
            "foreign": nn.Linear(64, 64),
            "lazy": nn.LazyLinear(64),
            "frames": Call(None, positions=nn.Parameter(torch.randn(4, 64, 64))),
        }
    )
    model.tied_to_bounded.weight = model.bounded.weight
    model.other.weight.data = model.one.weight.data
    model.foreign.weight = Codes(model.foreign.weight.data)
    policy = mezzo.Policy.parse("int4").replace(keep_fp32="kept")
    assert bits(mezzo.Runtime(policy, "cpu").prepare(model)) == {"packed.weight": 4}
    assert model.bounded(torch.arange(3)).norm(dim=1).max() < 1.001


def test_only_the_last_layer_as_wide_as_a_table_is_its_head():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100), nn.Linear(100, 64), nn.Linear(64, 100))
    assert list(bits(runtime().prepare(model)).values()) == [8, 4, 4, 8]


@pytest.mark.parametrize("router_trains", [False, True])
def test_a_router_of_separate_experts_stays_exact(router_trains):
    experts = nn.ModuleList(nn.Linear(64, 16) for _ in range(16))
    block = Call(None, gate=nn.Linear(64, 16), experts=experts, shared=nn.Sequential(nn.Linear(64, 16)))
    model = nn.Sequential(nn.Linear(64, 16), block).requires_grad_(False)
    block.gate.requires_grad_(router_trains)
    runtime().prepare(model)
    assert {name for name, weight in model.named_parameters() if weight.ndim == 2} - set(bits(model)) == {
        "1.gate.weight"
    }


def test_preparing_again_takes_the_new_policys_bits_and_dtype():
    model = runtime("bf16", "int8").prepare(nn.Linear(64, 64))
    assert runtime("fp16-true", "int8").prepare(model).weight.dtype is torch.float16
    assert runtime("bf16", "int4").prepare(model).weight.bits == 4


def test_the_fused_encoder_layer_reads_packed_weights():
    model, twin = with_twin(nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), runtime("fp32"))
    assert len(bits(model)) == 4
    inputs = torch.randn(2, 5, 64)
    with torch.inference_mode():
        torch.testing.assert_close(model(inputs), twin(inputs))


SIZES = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERTS = {"intermediate_size": 96, "num_key_value_heads": 2, "num_local_experts": 16, "num_experts_per_tok": 2}
CONFIGS = {"gpt2": {"n_positions": 64}, "mixtral": EXPERTS, "gpt_oss": {**EXPERTS, "head_dim": 32}}


def language_model(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
    return transformers.AutoModelForCausalLM.from_config(config, **options).eval()


def logits_and_gradient(model, embedded):
    embedded = embedded.clone().requires_grad_()
    logits = model(inputs_embeds=embedded).logits
    return logits, *torch.autograd.grad(F.cross_entropy(logits[0], torch.arange(logits.size(1))), embedded)


def test_transposed_layers_are_packed_along_their_inputs():
    exact = language_model("gpt2")
    model, twin = with_twin(copy.deepcopy(exact), mezzo.Runtime("int8", "cpu"))
    layers = [weight for weight in model.transformer.h.parameters() if weight.ndim == 2]
    assert [weight.is_transposed for weight in layers] == [True] * 4
    assert model.lm_head.weight is model.transformer.wte.weight
    embedded = torch.randn(1, 6, 64)
    for reference, bound in [(twin, 2**-6), (exact, 2**-5)]:
        pairs = zip(logits_and_gradient(model, embedded), logits_and_gradient(reference, embedded), strict=True)
        assert max(relative_error(*pair) for pair in pairs) < bound


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("preset", ["fp32", "bf16"])
def test_a_mixture_unpacks_only_the_experts_that_it_uses(preset, kind, experts, monkeypatch):
    pytest.importorskip("transformers", minversion="5.3")
    model, twin = with_twin(language_model(kind, experts_implementation=experts), runtime(preset))
    block = model.model.layers[0].mlp
    assert bits(block) == {"experts.gate_up_proj": 4, "experts.down_proj": 4}
    assert block.experts.down_proj.is_transposed is (kind == "gpt_oss")
    assert bits(model)["lm_head.weight"] == bits(model)["model.embed_tokens.weight"] == 8
    embedded = torch.randn(1, 2, 64)
    unpacked = []
    unpack = frozen.unpack
    monkeypatch.setattr(frozen, "unpack", lambda codes, *rest: unpacked.append(codes.shape) or unpack(codes, *rest))
    for pair in zip(logits_and_gradient(model, embedded), logits_and_gradient(twin, embedded), strict=True):
        assert relative_error(*pair) < (1e-5 if preset == "fp32" else 2**-5)
    assert all(shape[0] <= 4 for shape in unpacked)
    assert saved_shapes(lambda x: model(inputs_embeds=x), embedded.requires_grad_()) == []


def test_a_model_with_a_fixed_table_is_for_inference():
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 64, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 96}
    config = transformers.WhisperConfig(**sizes, max_source_positions=40)
    model, twin = with_twin(transformers.models.whisper.modeling_whisper.WhisperEncoder(config).eval(), runtime())
    assert list(bits(model).values()) == [4, 4, 8, 4, 4, 4, 4, 4, 4]
    audio = torch.randn(1, 80, 80)
    assert relative_error(model(audio).last_hidden_state, twin(audio).last_hidden_state) < 2**-6


def test_sharding_is_refused_by_name():
    with pytest.raises(UsageError, match="strategy='fsdp' cannot shard weights that are packed in int4"):
        mezzo.Runtime("int4", "cpu", "fsdp")
