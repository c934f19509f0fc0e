"""`logits=False` against the same model with its logits."""

import copy
import functools
import io
import threading

import peft
import pytest
import torch
import transformers
from torch import nn

import mezzo
from mezzo import MezzoError
from mezzo.kernels.linear_cross_entropy import chunks
from tests.integrations import tiny_trainers as tiny
from tests.integrations.accelerate_loop import isolated
from tests.support import cpu_runtime, flat, relative_error

WORDS = 67
SIZES = {"vocab_size": WORDS, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "pad_token_id": 0}
DECODER = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3}
BART = {"vocab_size": WORDS, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_position_embeddings": 32}
T5 = {"vocab_size": WORDS, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "decoder_start_token_id": 0}
MODELS = {
    "untied": ("LlamaForCausalLM", DECODER),
    "tied": ("GPT2LMHeadModel", {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2}),
    "bias": ("PhiForCausalLM", DECODER),
    "soft cap": ("Gemma2ForCausalLM", DECODER | {"final_logit_softcapping": 2.0}),
    "multiplied": ("CohereForCausalLM", DECODER | {"logit_scale": 0.3}),
    "divided": ("GraniteForCausalLM", DECODER | {"logits_scaling": 3.0}),
    "experts": ("MixtralForCausalLM", DECODER | {"output_router_logits": True, "router_aux_loss_coef": 0.5}),
    "masked": ("BertForMaskedLM", SIZES | {"num_attention_heads": 2}),
    "seq2seq": ("T5ForConditionalGeneration", T5),
    "added bias": ("BartForConditionalGeneration", BART | {"encoder_ffn_dim": 8, "decoder_ffn_dim": 8}),
}


@pytest.fixture(autouse=True)
def chunked(monkeypatch):
    monkeypatch.setattr(chunks, "SMALLEST_CHUNK", 0)
    monkeypatch.setattr(chunks, "_FEWEST_ROWS", 8)
    with isolated():
        yield


def build(kind="untied"):
    torch.manual_seed(0)
    name, config = MODELS[kind]
    cls = getattr(transformers, name)
    model = cls(cls.config_class(**config)).eval()
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model


def batch():
    tokens = torch.randint(3, WORDS, (3, 11), generator=torch.Generator().manual_seed(0))
    return {"input_ids": tokens, "labels": tokens.where(tokens % 4 > 0, -100)}


def results(model, **more):
    outputs = model(**batch(), **more)
    outputs[0].backward()
    return outputs, flat(parameter.grad for parameter in model.parameters() if parameter.grad is not None)


def assert_same(ours, theirs, tolerance=1e-5, **more):
    outputs, grads = results(ours, **more)
    expected, expected_grads = results(theirs, **more)
    assert "no logits" in repr(outputs)
    assert relative_error(outputs[0], expected[0]) < tolerance
    assert relative_error(grads, expected_grads) < tolerance


@pytest.mark.parametrize("kind", MODELS)
def test_the_loss_and_gradients_are_those_with_logits(kind):
    assert_same(cpu_runtime("fp32").prepare(build(kind), logits=False), build(kind))


@pytest.mark.parametrize(
    "more", [{"num_items_in_batch": torch.tensor(50)}, {"return_dict": False}, {"shift_labels": batch()["labels"]}]
)
def test_the_losss_own_arguments_hold(more):
    assert_same(cpu_runtime("fp32").prepare(build(), logits=False), build(), **more)


@pytest.mark.parametrize(
    ("precision", "keep_fp32"), [("bf16", ()), ("fp16", ()), ("bf16-true", ()), ("bf16-true", ("lm_head",))]
)
def test_each_preset_gives_what_it_gives_with_logits(precision, keep_fp32):
    rt = cpu_runtime(precision, keep_fp32)
    ours = rt.prepare(build(), logits=False)
    theirs = rt.prepare(build())
    assert relative_error(ours(**batch()).loss, theirs(**batch()).loss) < 1e-6
    assert_same(ours, theirs, 2 * torch.finfo(rt.policy.compute).eps)


@pytest.mark.parametrize("wraps_first", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        lambda: peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"]),
        lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
)
def test_peft_wraps_it_before_or_after(config, wraps_first):
    def wrap(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, config())

    prepare = functools.partial(cpu_runtime("fp32").prepare, logits=False)
    assert_same(prepare(wrap(build())) if wraps_first else wrap(prepare(build())), wrap(build()))


@pytest.mark.parametrize(
    "read",
    [lambda x: x.shape, lambda x: x[0], lambda x: x.argmax(-1), lambda x: torch.softmax(x, -1), lambda x: x / 2],
)
def test_reading_the_logits_names_the_fix(read):
    outputs = cpu_runtime("bf16").prepare(build(), logits=False)(**batch())
    with pytest.raises(MezzoError, match=r"without labels.*logits=True"):
        read(outputs.logits)


def test_calls_without_labels_are_as_ever():
    rt = cpu_runtime("bf16")
    ours = rt.prepare(build(), logits=False)
    theirs = rt.prepare(build())
    tokens = batch()["input_ids"]
    assert torch.equal(ours(tokens).logits, theirs(tokens).logits)
    assert torch.equal(*(model.generate(tokens, max_new_tokens=3) for model in (ours, theirs)))
    assert "no logits" in repr(rt.prepare(ours)(**batch()).logits)
    assert torch.equal(rt.prepare(ours, logits=True)(**batch()).logits, theirs(tokens).logits)


def test_another_thread_gets_its_logits_meanwhile():
    model = cpu_runtime("bf16").prepare(build(), logits=False)
    shapes = []

    def meanwhile(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: shapes.append(model(batch()["input_ids"]).logits.shape))
        thread.start()
        thread.join()

    handle = model.model.norm.register_forward_hook(meanwhile)
    model(**batch())
    assert shapes == [(3, 11, WORDS)]


def test_it_is_copied_pickled_resized_and_saved(tmp_path):
    model = cpu_runtime("fp32").prepare(build(), logits=False)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert_same(other, build())
    assert all(parameter.grad is None for parameter in model.parameters())
    model.resize_token_embeddings(WORDS + 5, mean_resizing=False)
    model.save_pretrained(tmp_path)
    assert_same(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_preparing_leaves_the_modes_and_the_random_state():
    model = build("tied").train()
    model.transformer.drop.eval()
    state = torch.get_rng_state()
    cpu_runtime("bf16").prepare(model, logits=False)
    assert torch.equal(torch.get_rng_state(), state)
    assert [module for module in model.modules() if not module.training] == [model.transformer.drop]


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable:FutureWarning")
def test_it_is_checkpointed():
    ours = cpu_runtime("fp32").prepare(build().train(), logits=False)
    ours.gradient_checkpointing_enable()
    assert_same(ours, build())


def test_it_compiles_into_one_graph():
    torch.compiler.reset()
    rt = cpu_runtime("bf16-true")
    compiled = torch.compile(rt.prepare(build("soft cap"), logits=False), backend="aot_eager", fullgraph=True)
    assert_same(compiled, rt.prepare(build("soft cap")), 2**-5, use_cache=False)


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        outputs = super().forward(**inputs)
        outputs.loss = outputs.loss + outputs.logits.logsumexp(-1).square().mean()
        return outputs


class Uncalled(transformers.LlamaForCausalLM):
    def forward(self, input_ids, **_):
        logits = self.model(input_ids).last_hidden_state @ self.lm_head.weight.T
        return transformers.modeling_outputs.CausalLMOutput(logits.mean(), logits)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2), r"Linear is none.*linear_cross_entropy"),
        (lambda: transformers.LlamaForSequenceClassification(build().config), "no language-model head"),
        (lambda: peft.get_peft_model(build(), peft.LoraConfig(target_modules=["lm_head"])), "lm_head is no plain"),
        (lambda: WithZLoss(build().config), r"WithZLoss: its forward needs the logits for `.logsumexp`"),
        (lambda: Uncalled(build().config), "without calling its head"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(make, message):
    model = make()
    with pytest.raises(MezzoError, match=message):
        cpu_runtime("bf16").prepare(model, logits=False)
    if isinstance(model, WithZLoss):
        assert model(**batch()).logits.shape == (3, 11, WORDS)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_saving_is_predicted(monkeypatch, device):
    def peak(logits):
        def loss(model, _):
            tokens = torch.zeros(8, 512, dtype=torch.int64)
            return model(tokens, labels=tokens).loss

        model = cpu_runtime("bf16").prepare(transformers.LlamaForCausalLM(config), logits=logits)
        return mezzo.predict_memory(model, loss, precision="bf16", device=device)["bf16"].peak / (4096 * 65536)

    monkeypatch.undo()
    config = transformers.LlamaConfig(**DECODER | {"vocab_size": 65536})
    assert peak(False) < 0.6
    assert peak(True) > 6


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_models(tmp_path_factory.mktemp("models"))


def trainer_for(folder, out, kind, ready=lambda model: model, **changes):
    arguments = tiny.settings(out, max_steps=2, gradient_accumulation_steps=2, bf16=False, **changes)
    return tiny.BUILDERS[kind](folder, ready, torch.float32, arguments)


def history(trainer):
    trainer.train()
    trainer.evaluate()
    keys = ("loss", "grad_norm", "entropy", "mean_token_accuracy")
    entries = trainer.state.log_history
    return [value for entry in entries for key, value in entry.items() if key.removeprefix("eval_") in keys]


@pytest.mark.parametrize(
    ("kind", "hands_model", "changes"),
    [
        ("plain", False, {}),
        ("seq2seq", False, {}),
        ("sft", False, {}),
        ("sft", True, {}),
        ("sft_lora", True, {}),
        ("sft", False, {"loss_type": "dft"}),
    ],
)
def test_a_trainer_logs_what_it_logs_with_logits(folder, tmp_path, monkeypatch, kind, hands_model, changes):
    def counted(*args):
        calls.append(None)
        return run(*args)

    expected = history(trainer_for(folder, tmp_path, kind, **changes))
    prepare = functools.partial(cpu_runtime("fp32").prepare, logits=False)
    trainer = trainer_for(folder, tmp_path, kind, *[prepare] * hands_model, **changes)
    if trainer.compute_loss_func is not None:
        pytest.skip("This release of TRL computes that loss from the logits.")
    trainer = trainer if hands_model else prepare(trainer)
    calls = []
    run = chunks.run
    monkeypatch.setattr(chunks, "run", counted)
    assert history(trainer) == pytest.approx(expected, rel=1e-4)
    assert len(calls) > 4


@pytest.mark.filterwarnings("ignore:.return_outputs=True:FutureWarning")
@pytest.mark.parametrize("kind", ["plain", "sft"])
def test_predict_and_compute_metrics_get_their_logits(folder, tmp_path, kind):
    trainer = cpu_runtime("bf16").prepare(trainer_for(folder, tmp_path, kind), logits=False)
    assert trainer.predict(trainer.eval_dataset).predictions.shape[-1] == 64
    trainer.compute_metrics = lambda found: {"words": found.predictions.shape[-1]}
    assert trainer.evaluate()["eval_words"] == 64
    assert "no logits" in repr(trainer.model(**{name: row[None] for name, row in tiny.rows()[0].items()}))


def test_each_model_of_a_model_init_has_none(folder, tmp_path):
    args = transformers.TrainingArguments(**tiny.settings(tmp_path, max_steps=1))
    trainer = transformers.Trainer(model_init=lambda: tiny.llama(folder), args=args, train_dataset=tiny.rows())
    cpu_runtime("bf16").prepare(trainer, logits=False).train()
    assert "no logits" in repr(trainer.model(**{name: row[None] for name, row in tiny.rows()[0].items()}))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("plain", {"label_smoothing_factor": 0.1}, "label_smoothing_factor"),
        ("dpo", {}, "DPOTrainer: it computes a loss of its own"),
        ("grpo", {}, "GRPOTrainer: it computes a loss of its own"),
    ],
)
def test_a_trainer_that_needs_the_logits_is_refused(folder, tmp_path, kind, changes, message):
    prepare = functools.partial(cpu_runtime("bf16").prepare, logits=False)
    with pytest.raises(MezzoError, match=message):
        prepare(trainer_for(folder, tmp_path, kind, **changes))
    with pytest.raises(MezzoError, match=message):
        trainer_for(folder, tmp_path, kind, prepare, **changes).train()
