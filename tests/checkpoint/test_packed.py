"""Packed weights in checkpoints, state dicts, copies and other libraries' files."""

import copy
import io
import pickle
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn

from mezzo import Runtime
from mezzo.checkpoint import manifest, packed
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from tests.checkpoint.packed_run import TOKENS, assert_same_weights, network
from tests.checkpoint.support import Holder
from tests.integrations import tiny_lightning
from tests.integrations.accelerate_loop import isolated

both = pytest.mark.parametrize("precision", ["int8", "int4"])


def prepared(precision, seed=0, dtype=torch.float32):
    rt = Runtime(precision, "cpu")
    return rt, rt.prepare(network(seed).to(dtype))


def empty():
    with torch.device("meta"):
        return network()


def forbid(monkeypatch, *methods):
    for method in methods:
        monkeypatch.setattr(PackedWeight, method, lambda *_, **__: pytest.fail("Codes were unpacked or made anew."))


@both
def test_a_checkpoint_holds_the_codes_and_loads_them_as_they_are(tmp_path, monkeypatch, precision):
    rt, model = prepared(precision)
    other = prepared(precision, seed=1)[1]
    with monkeypatch.context() as patch:
        forbid(patch, "dequantize", "of")
        rt.save(tmp_path, model=model)
        rt.load(tmp_path, model=other)
        filled = rt.prepare(empty(), weights=tmp_path)
    [shard] = tmp_path.glob("*.safetensors")
    parts = [part for p in model.parameters() for part in ((p.codes, p.scales) if hasattr(p, "codes") else (p,))]
    assert sum(t.nbytes for t in load_file(shard).values()) == sum(t.nbytes for t in (*parts, model.offset))
    shard.write_bytes(b"")  # Nothing may still be mapped from it.
    for loaded in (other, filled):
        assert_same_weights(loaded, model)
        assert loaded.head.weight is loaded.table.weight
        assert torch.equal(loaded(TOKENS), model(TOKENS))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [("int4", "fp32"), ("int4", "bf16-split"), ("int8", "bf16-true"), ("fp32", "int4"), ("int8", "int4")],
)
def test_another_preset_gets_the_values_in_its_own_format(tmp_path, saved, loaded):
    rt, model = prepared(saved)
    rt.save(tmp_path, model=model)
    expected = network(seed=2)
    expected.load_state_dict(rt.full_state_dict(model))
    rt, other = prepared(loaded, seed=1)
    rt.load(tmp_path, model=other)
    assert_same_weights(rt.prepare(empty(), weights=tmp_path), other)
    rt.prepare(expected)
    if saved == "int8" and loaded == "int4":  # The table is in 8 bits under both, and keeps its codes.
        expected.table.weight.data = model.table.weight
    assert_same_weights(other, expected)


def test_trainable_only_leaves_the_packed_weights_alone(tmp_path):
    def adapted(seed):
        model = network(seed).requires_grad_(False)
        model.kept.requires_grad_(True)
        return rt.prepare(model)

    rt = Runtime("int4", "cpu")
    model = adapted(0)
    rt.save(tmp_path / "part", model=model, options={"trainable_only": True})
    rt.save(tmp_path / "whole", model=model)
    assert "packed" not in (tmp_path / "part" / manifest.NAME).read_text()
    for name, options in [("part", None), ("whole", {"trainable_only": True})]:
        other = adapted(1)
        codes = other.up.weight.codes
        rt.load(tmp_path / name, model=other, options=options)
        assert other.up.weight.codes is codes
        assert torch.equal(other.kept.weight, model.kept.weight)


def test_a_load_that_fails_takes_the_packed_weights_back(tmp_path):
    class Refusing(Holder):
        def load_state_dict(self, state):
            assert state is None

    rt, model = prepared("int4")
    rt.save(tmp_path, model=model, last=Holder(1))
    other = prepared("int4", seed=1)[1]
    with pytest.raises(UsageError, match="Cannot load 'last'"):
        rt.load(tmp_path, model=other, last=Refusing())
    assert_same_weights(other, prepared("int4", seed=1)[1])


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("codes", lambda codes: codes[..., 16:]),
        ("codes", lambda codes: codes.to(torch.int16)),
        ("codes", lambda codes: codes.view(torch.int8)),
        ("scales", lambda scales: scales[1:]),
        ("scales", lambda scales: scales.half()),
        ("scales", lambda scales: scales * torch.inf),
        ("columns", lambda columns: (columns[0] + 32,)),
        ("dtype", lambda _: torch.int8),
    ],
)
def test_codes_and_scales_that_do_not_fit_are_refused(tmp_path, monkeypatch, field, change):
    rt, model = prepared("int4")
    fields_of = packed.fields_of
    monkeypatch.setattr(packed, "fields_of", lambda w: fields_of(w) | {field: change(fields_of(w)[field])})
    rt.save(tmp_path, model=model)
    with pytest.raises(UsageError, match=r"is damaged.*a packed weight"):
        rt.load(tmp_path, model=model)
    with pytest.raises(UsageError, match=r"is damaged.*a packed weight"):
        rt.prepare(empty(), weights=tmp_path)


def test_a_changed_code_is_refused(tmp_path):
    rt, model = prepared("int4")
    rt.save(tmp_path, model=model)
    [shard] = tmp_path.glob("*.safetensors")
    data = bytearray(shard.read_bytes())
    data[-1] ^= 1
    shard.write_bytes(data)
    with pytest.raises(UsageError, match=r"checksum of .*codes"):
        rt.load(tmp_path, model=model)
    with pytest.raises(UsageError, match=r"checksum of .*codes"):
        rt.prepare(empty(), weights=tmp_path)


def test_the_way_into_a_meta_model_is_named(tmp_path):
    rt, model = prepared("int4")
    rt.save(tmp_path, teacher=model, student=model)
    with pytest.raises(UsageError, match=r"rt.prepare\(model, weights=path\)"):
        rt.load(tmp_path, teacher=empty())
    with pytest.raises(UsageError, match="holds 'teacher', 'student'"):
        rt.prepare(empty(), weights=tmp_path)


def assert_plain_values(state, model):
    for name, weight in model.named_parameters():
        assert type(state[name]) is torch.Tensor
        assert torch.equal(state[name], weight.dequantize() if isinstance(weight, PackedWeight) else weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_whatever_saves_a_state_dict_gets_plain_values(tmp_path, dtype):
    rt, model = prepared("int4", dtype=dtype)
    torch.save(model.state_dict(), tmp_path / "state.pt")
    assert b"mezzo" not in (tmp_path / "state.pt").read_bytes()
    for state in (torch.load(tmp_path / "state.pt", weights_only=True), rt.full_state_dict(model)):
        assert_plain_values(state, model)
        assert state["head.weight"].data_ptr() == state["table.weight"].data_ptr()
    save_model(model, tmp_path / "model.safetensors")
    plain = network(seed=1).to(dtype)
    load_model(plain, tmp_path / "model.safetensors")
    assert_plain_values(plain.state_dict(), model)
    save_file(model.down.state_dict(), tmp_path / "layer.safetensors")
    assert_plain_values(load_file(tmp_path / "layer.safetensors"), model.down)
    assert torch.equal(rt.full_state_dict(model, torch.float32)["up.weight"], model.up.weight.dequantize(torch.float32))


def test_a_state_dict_stays_packed_until_it_is_read(monkeypatch):
    model = prepared("int4")[1]
    other = prepared("int4", seed=1)[1]
    with monkeypatch.context() as patch:
        forbid(patch, "dequantize", "of")
        state = copy.deepcopy(model.state_dict())
        other.load_state_dict(state)
    assert_same_weights(other, model)
    assert state["up.weight"].numpy().tolist() == state["up.weight"].tolist() == model.up.weight.dequantize().tolist()
    plain = nn.Parameter(torch.empty(16, 40))
    plain.data = state["up.weight"]
    assert torch.equal(plain, model.up.weight)
    with pytest.raises(UsageError, match="give it to load_state_dict"):
        state["up.weight"].mul_(2)


@both
@pytest.mark.parametrize("assign", [False, True])
def test_plain_values_are_packed_on_the_way_in(precision, assign):
    model = prepared(precision, seed=1)[1]
    weight = model.head.weight
    earlier = model.state_dict()
    model.load_state_dict(network().state_dict(), assign=assign)
    assert_same_weights(model, prepared(precision)[1])
    assert model.head.weight is model.table.weight is weight
    assert not torch.equal(earlier["up.weight"], model.up.weight)
    with pytest.raises(UsageError, match=r"'up\.weight' is not finite"):
        model.load_state_dict({"up.weight": torch.full((16, 40), torch.inf)}, strict=False)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("precision", [None, "bf16-split"])
def test_a_model_that_is_not_packed_takes_the_values_and_trains(precision, assign):
    rt, model = prepared("int4")
    other = network(seed=1) if precision is None else prepared(precision, seed=1)[1]
    other.load_state_dict(model.state_dict(), assign=assign)
    assert_plain_values(rt.full_state_dict(other), model)
    assert type(other.up.weight) is nn.Parameter
    other(TOKENS).sum().backward()
    assert other.up.weight.grad.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_whole_model_is_packed_and_its_own(duplicate):
    model = prepared("int4")[1]
    other = duplicate(model)
    assert_same_weights(other, model)
    assert other.head.weight is other.table.weight
    assert torch.equal(other(TOKENS), model(TOKENS))
    other.load_state_dict(network(seed=1).state_dict())
    assert_same_weights(other, prepared("int4", seed=1)[1])
    assert_same_weights(model, prepared("int4")[1])


def test_a_detached_weight_is_saved_as_plain_values():
    model = prepared("int8")[1]
    file = io.BytesIO()
    torch.save({name: p.detach().cpu() for name, p in model.named_parameters()}, file)
    assert_plain_values(torch.load(io.BytesIO(file.getvalue()), weights_only=True), model)


def language_model(kind, **settings):
    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 32, "num_key_value_heads": 2}
    config = kind(**sizes, num_hidden_layers=1, num_attention_heads=2, **settings)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize(
    "build",
    [
        lambda: language_model(transformers.LlamaConfig, tie_word_embeddings=True).bfloat16(),
        lambda: language_model(transformers.MixtralConfig, num_local_experts=2),
        lambda: diffusers.AutoencoderKL(block_out_channels=(32,), norm_num_groups=4),
    ],
)
def test_save_pretrained_writes_what_loads_without_mezzo(tmp_path, build, device):
    model = Runtime("int4", device).prepare(build())
    model.save_pretrained(tmp_path)
    assert_plain_values(type(model).from_pretrained(tmp_path).state_dict(), model.cpu())
    assert "mezzo" not in (tmp_path / "config.json").read_text()


@both
def test_accelerate_resumes_on_the_same_codes(tmp_path, precision):
    model = prepared(precision, dtype=torch.bfloat16)[1]
    with isolated():
        accelerator = Accelerator(cpu=True)
        accelerator.prepare(model)
        accelerator.save_state(tmp_path)
        accelerator.load_state(tmp_path)
    assert_same_weights(model, prepared(precision, dtype=torch.bfloat16)[1])
    assert torch.equal(load_file(tmp_path / "model.safetensors")["up.weight"], model.up.weight.dequantize())


def test_lightning_saves_plain_values_and_resumes_on_the_same_codes(tmp_path):
    def fit(epochs, **options):
        model = tiny_lightning.Model()
        model.net[2].requires_grad_(False)
        trainer = tiny_lightning.trainer("int4", max_epochs=epochs)
        trainer.fit(model, tiny_lightning.batches(2), **options)
        return model, trainer

    model, trainer = fit(1)
    assert isinstance(model.net[2].weight, PackedWeight)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert b"mezzo." not in (tmp_path / "last.ckpt").read_bytes()
    assert_plain_values(torch.load(tmp_path / "last.ckpt", weights_only=True)["state_dict"], model)
    assert_same_weights(fit(2, ckpt_path=tmp_path / "last.ckpt")[0], fit(2)[0])


def test_a_checkpoint_moves_between_devices(tmp_path, cuda):
    rt = Runtime("int4", cuda)
    model = rt.prepare(network())
    rt.save(tmp_path, model=model)
    other = rt.prepare(network(seed=1))
    rt.load(tmp_path, model=other)
    for loaded in (other, rt.prepare(empty(), weights=tmp_path)):
        assert_same_weights(loaded, model)
        assert torch.equal(loaded(TOKENS.to(cuda)), model(TOKENS.to(cuda)))
    offloaded = rt.prepare(empty(), weights=tmp_path, offload=True)
    assert offloaded.up.weight.codes.is_cpu
    assert_same_weights(offloaded, model.cpu())


def test_the_stored_codes_still_mean_the_stored_values():
    """A change to the levels, the blocks or the order of the codes needs a new version of the format."""
    folder = Path(__file__).parent / "version-3-packed"
    rt = Runtime("int4", "cpu")
    values = rt.load(folder)["values"]
    model = rt.prepare(empty(), weights=folder)
    assert [getattr(model, name).weight.bits for name in ("table", "up", "filters", "down")] == [8, 4, 4, 4]
    assert len((model.kept.weight.codes & 0xF).unique()) == 16
    torch.testing.assert_close(rt.full_state_dict(model), values, atol=0, rtol=0)


def test_saving_an_adapter_unpacks_nothing(tmp_path, monkeypatch):
    model = peft.get_peft_model(language_model(transformers.LlamaConfig), peft.LoraConfig(target_modules=["q_proj"]))
    Runtime("int4", "cpu").prepare(model)
    forbid(monkeypatch, "dequantize", "of")
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "adapter_model.safetensors")) == 2
