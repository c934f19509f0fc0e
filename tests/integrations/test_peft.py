"""peft's adapters on a prepared model, against the same program in plain fp32."""

import functools

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from mezzo import MezzoError
from mezzo.engine.optim.weights import remainder_of
from tests.support import LEAN_PRESETS, TRAINING_PRESETS, cpu_runtime, flat, relative_error

BF16, FP32 = torch.bfloat16, torch.float32
TOKENS = torch.randint(64, (4, 16), generator=torch.Generator().manual_seed(1))
ADAPTERS = {
    "lora": lambda: LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    "dora": lambda: LoraConfig(r=4, use_dora=True, task_type="CAUSAL_LM"),
    "tables": lambda: LoraConfig(target_modules=["embed_tokens"], modules_to_save=["lm_head"], task_type="CAUSAL_LM"),
    "prompt": lambda: PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM"),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def base(dtype=BF16):
    """Its weights are bf16 numbers in either dtype."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes))
    for parameter in model.parameters():
        parameter.data = parameter.data.to(BF16).to(dtype)
    return model


def adapted(preset, adapter="lora", dtype=BF16, prepare_first=False):
    prepare = cpu_runtime(preset).prepare if preset else lambda model: model
    if prepare_first:
        return get_peft_model(prepare(base(dtype)), ADAPTERS[adapter]())
    return prepare(get_peft_model(base(dtype), ADAPTERS[adapter]()))


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def values(parameters):
    return flat(parameter.detach().double() for parameter in parameters)


def logits(model):
    return model(input_ids=TOKENS).logits


def train(model, optimizer=None, steps=4, rate=1e-5):
    """Returns the change of the weights."""
    optimizer = optimizer or torch.optim.AdamW(trainable(model), lr=rate, weight_decay=0)
    start = values(trainable(model))
    for _ in range(steps):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return values(trainable(model)) - start


@functools.cache
def change_in_fp32(adapter):
    return train(adapted(None, adapter, FP32))


@pytest.mark.parametrize("prepare_first", [False, True])
@pytest.mark.parametrize(
    ("preset", "adapter"),
    [
        *((preset, "lora") for preset in (*TRAINING_PRESETS, "fp8")),
        *((preset, adapter) for preset in ("fp16", "bf16-split") for adapter in ("dora", "tables", "prompt")),
    ],
)
@pytest.mark.usefixtures("fp8_at_any_width")
def test_an_adapter_moves_as_in_fp32(preset, adapter, prepare_first):
    model = adapted(preset, adapter, prepare_first=prepare_first)
    if adapter == "lora":
        model.gradient_checkpointing_enable()
    exact = change_in_fp32(adapter)
    assert 0.85 < train(model.train()) @ exact / (exact @ exact) < 1.15


@pytest.mark.parametrize("adapter", ADAPTERS)
@pytest.mark.parametrize("preset", ["bf16", "bf16-split", "bf16-true"])
def test_an_adapter_loads_with_peft_alone_and_resumes_bit_for_bit(preset, adapter, tmp_path):
    model = adapted(preset, adapter)
    optimizer = torch.optim.AdamW(trainable(model), lr=1e-3)
    train(model, optimizer, steps=2)
    model.save_pretrained(tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
    plain = PeftModel.from_pretrained(base(FP32), tmp_path)
    loaded = dict(plain.named_parameters())
    names = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    assert torch.equal(values(loaded[name] for name in names), values(trainable(model)))

    resumed = adapted(preset, adapter)
    its_optimizer = torch.optim.AdamW(trainable(resumed), lr=1e-3)
    resumed.load_adapter(tmp_path, "default", is_trainable=adapter != "prompt")
    its_optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt"))
    assert torch.equal(train(resumed, its_optimizer, steps=2), train(model, optimizer, steps=2))


@pytest.mark.parametrize("preset", ["fp16", "bf16-true"])
def test_adapters_load_onto_a_prepared_base_and_switch(preset, tmp_path):
    plain = adapted(None, dtype=FP32)
    train(plain, rate=1e-2)
    plain.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained(cpu_runtime(preset).prepare(base()), tmp_path)
    model.add_adapter("blank", ADAPTERS["lora"]())
    assert relative_error(logits(model), logits(plain)) < 0.02
    assert model.generate(input_ids=TOKENS[:1], max_new_tokens=2).shape == (1, 18)
    with model.disable_adapter():
        reference = logits(model)
    model.set_adapter("blank")
    assert reference.dtype is FP32
    assert torch.equal(logits(model), reference)
    assert relative_error(reference, logits(base(FP32))) < 0.02 < relative_error(reference, logits(plain))


@pytest.mark.parametrize("preset", ["bf16", "bf16-true"])
def test_transformers_own_adapter_keeps_small_updates(preset):
    changes = []
    for model in (base(FP32), cpu_runtime(preset).prepare(base())):
        torch.manual_seed(0)
        model.add_adapter(ADAPTERS["lora"]())
        changes.append(train(model))
    exact, change = changes
    assert 0.85 < change @ exact / (exact @ exact) < 1.15


@pytest.mark.parametrize("prepare_first", [False, True])
@pytest.mark.parametrize(
    ("preset", "adapter"), [("bf16", "lora"), ("fp16", "tables"), ("bf16-split", "dora"), ("bf16-true", "lora")]
)
def test_a_small_adapter_survives_merging_and_saving(preset, adapter, prepare_first, tmp_path):
    model = adapted(preset, adapter, prepare_first=prepare_first)
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    exact = PeftModel.from_pretrained(base(FP32), tmp_path / "adapter").merge_and_unload()
    merged = model.merge_and_unload()
    with cpu_runtime("bf16").autocast():
        assert logits(merged).dtype is FP32
    assert 0 < relative_error(logits(merged), logits(exact)) < 0.02

    merged.save_pretrained(tmp_path / "merged")
    loaded = LlamaForCausalLM.from_pretrained(tmp_path / "merged")
    start = values(base().parameters())
    assert relative_error(values(loaded.parameters()) - start, values(exact.parameters()) - start) < 0.02


@pytest.mark.parametrize("preset", ["bf16", *LEAN_PRESETS[:2]])
def test_unmerging_gives_back_the_weights_in_two_bytes(preset):
    model = adapted(preset)
    train(model, rate=1e-3)
    frozen = [parameter for parameter in model.parameters() if not parameter.requires_grad]
    before = values(frozen)
    model.merge_adapter()
    assert not torch.equal(values(frozen), before)
    model.unmerge_adapter()
    assert relative_error(values(frozen), before) < 1e-8  # A weight far below its change loses bits in fp32 too.
    assert all(weight.dtype is BF16 and remainder_of(weight) is None for weight in frozen)


def test_a_model_that_was_never_prepared_merges_as_before():
    adapted("bf16")
    model = adapted(None).merge_and_unload()
    assert {parameter.dtype for parameter in model.parameters()} == {logits(model).dtype} == {BF16}


def test_the_adapters_optimiser_is_refused_after_unloading():
    model = adapted("bf16-true")
    optimizer = torch.optim.AdamW(trainable(model))
    model = model.merge_and_unload().requires_grad_()
    with pytest.raises(MezzoError, match="live parameters"):
        train(model, optimizer)


def test_the_bases_optimiser_is_refused_after_an_adapter_is_added():
    model = base()
    model, optimizer = cpu_runtime("bf16").prepare(model, torch.optim.AdamW(model.parameters()))
    with pytest.raises(MezzoError, match="live parameters"):
        train(get_peft_model(model, ADAPTERS["lora"]()), optimizer)


def test_the_bases_optimiser_is_refused_if_prepare_comes_after_the_adapter():
    model = base()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = cpu_runtime("bf16").prepare(get_peft_model(model, ADAPTERS["lora"]()), optimizer)
    with pytest.raises(MezzoError, match="live parameters"):
        train(model, optimizer)
