"""peft's adapters on packed weights: training in each kind of loop, and merging."""

import pytest
import torch
from torch import nn

import mezzo
from mezzo.errors import UsageError
from tests.engine.frozen.test_choosing import bits, language_model
from tests.engine.frozen.test_tensor import runtime, with_twin
from tests.support import flat, relative_error

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from tests.integrations import tiny_trainers  # noqa: E402

TOKENS = torch.randint(64, (2, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_trainers.save_models(tmp_path_factory.mktemp("models"))


def adapted(model, **options):
    torch.manual_seed(0)
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, **options}
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def logits(model):
    with torch.no_grad():
        return model(TOKENS).logits


@pytest.mark.parametrize(
    ("preset", "is_before", "options"),
    [
        ("bf16", True, {}),
        ("bf16", False, {}),
        ("bf16-true", True, {"r": 32}),
        ("fp16", True, {"use_dora": True}),
        ("bf16", False, {"use_dora": True}),
        ("bf16", False, {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}),
    ],
)
def test_an_adapter_gets_the_gradients_of_plain_pytorch(folder, preset, is_before, options):
    rt = runtime(preset)
    _, twin = with_twin(tiny_trainers.llama(folder, torch.float32), runtime())
    model = tiny_trainers.llama(folder, torch.float32)
    model = adapted(model if is_before else rt.prepare(model), **options)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()), logits=False)
    twin = adapted(twin, **options)
    for own, weight in zip(trainable(twin), trainable(model), strict=True):
        own.data = weight.detach().float().clone()
    model.gradient_checkpointing_enable({"use_reentrant": is_before})
    for each in (model, twin):
        each.train()(TOKENS, labels=TOKENS).loss.backward()
    assert {(type(weight), weight.dtype) for weight in trainable(model)} == {(nn.Parameter, rt.policy.weights)}
    assert relative_error(*(flat(weight.grad for weight in trainable(each)) for each in (model, twin))) < 2**-5
    optimizer.step()
    assert not torch.equal(flat(trainable(model)).float(), flat(trainable(twin)))
    assert len(bits(model)) == 15


def test_a_frozen_adapter_is_not_packed(folder):
    model = runtime().prepare(adapted(tiny_trainers.llama(folder), r=32).requires_grad_(False))
    assert len(bits(model)) == 15
    assert not [name for name in bits(model) if "lora" in name]


@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}])
@pytest.mark.filterwarnings("ignore:.*(tie|embedding)")
def test_unmerging_brings_back_the_same_codes(folder, options):
    model = runtime().prepare(adapted(tiny_trainers.llama(folder), **options))
    before = logits(model)
    packed = bits(model)
    graph = model(TOKENS).logits
    with torch.inference_mode("use_dora" not in options):  # DoRA keeps the norms that it merged with.
        model.merge_adapter()
    assert len(bits(model)) < len(packed)
    model.unmerge_adapter()
    assert bits(model) == packed
    assert torch.equal(logits(model), before)
    graph.sum().backward()


@pytest.mark.parametrize("is_safe", [False, True])
def test_a_merged_model_holds_the_whole_adapter_and_loads_without_mezzo(folder, tmp_path, is_safe):
    model, twin = with_twin(tiny_trainers.llama(folder, torch.float32), runtime())
    model, twin = (adapted(each, target_modules=["q_proj", "up_proj"], lora_alpha=1e-3) for each in (model, twin))
    merged = model.merge_and_unload(safe_merge=is_safe)
    exact = twin.merge_and_unload()
    trainer = transformers.Trainer(merged, transformers.TrainingArguments(**tiny_trainers.settings(tmp_path)))
    trainer.evaluate(tiny_trainers.rows(2))
    merged.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(flat(loaded.parameters()), flat(exact.parameters()))
    assert len(bits(merged)) == 11
    assert len(bits(runtime().prepare(merged))) == 15


def test_an_adapter_on_attention_leaves_it_packed():
    pytest.importorskip("peft", minversion="0.22")
    model = runtime().prepare(adapted(nn.TransformerEncoderLayer(64, 4, 96, 0.0), target_modules=["self_attn"]))
    packed = bits(model)
    inputs = torch.randn(3, 2, 64)
    first = model(inputs)
    first[0, 0, 0].backward()
    assert all(weight.grad.any() for weight in trainable(model))
    assert bits(model) == packed
    assert len(packed) == 4
    assert torch.equal(model(inputs), first)


def test_an_adapter_on_stacked_experts_trains_and_merges():
    pytest.importorskip("peft", minversion="0.18")
    pytest.importorskip("transformers", minversion="5.3")
    model, twin = with_twin(language_model("mixtral"), runtime("fp32"))
    options = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model, twin = (adapted(each, **options) for each in (model, twin))
    for each in (model, twin):
        (each(TOKENS, labels=TOKENS).loss + each(TOKENS, labels=TOKENS).loss).backward()
    assert relative_error(*(flat(weight.grad for weight in trainable(each)) for each in (model, twin))) < 1e-4
    packed = bits(model)
    model.merge_adapter()
    torch.testing.assert_close(logits(model), logits(twin))
    model.unmerge_adapter()
    assert bits(model) == packed


@pytest.mark.parametrize("is_model_prepared", [False, True])
def test_sft_trains_an_adapter_and_resumes(folder, tmp_path, is_model_prepared):
    pytest.importorskip("trl")

    def run(resume=None):
        rt = mezzo.Runtime("int4", "cpu")
        settings = tiny_trainers.settings(tmp_path, max_steps=4, save_strategy="steps", save_steps=2)
        trainer = tiny_trainers.sft_lora(folder, rt.prepare if is_model_prepared else lambda m: m, "auto", settings)
        (trainer if is_model_prepared else rt.prepare(trainer)).train(resume)
        return trainer.model

    model = run()
    assert len(bits(model)) == 15
    assert all(weight.any() for weight in trainable(model))
    assert torch.equal(flat(trainable(run(str(tmp_path / "checkpoint-2")))), flat(trainable(model)))


def test_a_trainer_refuses_to_pack_nothing_or_train_nothing(folder, tmp_path):
    rt = mezzo.Runtime("int8", "cpu")
    settings = tiny_trainers.settings(tmp_path)
    with pytest.raises(UsageError, match="every layer of this LlamaForCausalLM trains"):
        rt.prepare(tiny_trainers.plain(folder, lambda model: model, "auto", settings))
    with pytest.raises(UsageError, match="prepared with no optimiser"):
        tiny_trainers.plain(folder, rt.prepare, "auto", settings).train()


def test_fabric_tells_a_teacher_from_a_student():
    lightning = pytest.importorskip("lightning")
    from mezzo.integrations.lightning import MezzoPrecision

    fabric = lightning.Fabric(accelerator="cpu", devices=1, plugins=[MezzoPrecision("int8")])
    teacher, student = nn.Linear(64, 64), nn.Linear(64, 64)
    fabric.setup(teacher)
    fabric.setup(student, torch.optim.AdamW(student.parameters()))
    assert bits(teacher) == {"weight": 8}
    assert student.weight.requires_grad


def test_lightning_trains_an_adapter_and_resumes(folder, tmp_path):
    lightning = pytest.importorskip("lightning")
    from tests.integrations.tiny_lightning import trainer

    class Module(lightning.LightningModule):
        def __init__(self, wrap=adapted):
            super().__init__()
            self.model = wrap(tiny_trainers.llama(folder)).train()

        def training_step(self, batch):
            return self.model(batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit(module, epochs, **options):
        run = trainer("int4", max_epochs=epochs)
        run.fit(module, torch.utils.data.DataLoader(TOKENS), **options)
        return run

    whole, first, resumed = Module(), Module(), Module()
    fit(whole, 2)
    fit(first, 1).save_checkpoint(tmp_path / "last.ckpt")
    fit(resumed, 2, ckpt_path=tmp_path / "last.ckpt")
    assert len(bits(resumed)) == 15
    assert not torch.equal(flat(trainable(first)), flat(trainable(whole)))
    assert torch.equal(flat(resumed.parameters()), flat(whole.parameters()))
    with pytest.raises(UsageError, match="every layer of this Module trains"):
        fit(Module(lambda model: model), 1)
