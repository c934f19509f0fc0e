import copy
import dataclasses
import functools
import logging
import math
import types

import peft
import pytest
import torch
import transformers
from accelerate.utils import DistributedType

import mezzo
from mezzo.engine.layers import is_prepared
from mezzo.policy import PRESETS
from tests.distributed.cluster import Cluster
from tests.integrations import tiny_trainers as tiny
from tests.integrations.accelerate_loop import isolated
from tests.support import OpLog

TRAINING = [name for name, policy in PRESETS.items() if policy.trains and not (policy.candidates or policy.frozen)]
RESUMABLE = {"learning_rate": 1e-5, "gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(autouse=True)
def forget_accelerates_state():
    with isolated():
        yield


def build(folder, out, kind, precision, *, hands_model=False, more=None, **changes):
    """With no precision, plain fp32. Otherwise the model is loaded in bf16, and the trainer asks for bf16 itself."""
    builder = tiny.BUILDERS.get(kind, kind)
    if precision is None:
        return builder(folder, lambda model: model, torch.float32, tiny.settings(out, **changes, bf16=False))
    rt = mezzo.Runtime(precision, "cpu")
    arguments = tiny.settings(out, **{"bf16": True} | changes)
    if hands_model:
        return builder(folder, rt.prepare, "auto", arguments, **more or {})
    trainer = builder(folder, lambda model: model, "auto", arguments, **more or {})
    assert rt.prepare(trainer) is trainer
    return trainer


def weights(model):
    return torch.cat([p.detach().double().flatten() for p in model.parameters() if p.requires_grad])


def train(trainer, resume=None):
    start = weights(trainer.model)
    trainer.train(resume and str(resume))
    return weights(trainer.model) - start


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def projection(change, exact):
    return (change @ exact / (exact @ exact)).item()


@pytest.fixture(scope="module")
def in_fp32(folder, tmp_path_factory):
    @functools.cache
    def in_fp32(kind):
        trainer = build(folder, tmp_path_factory.mktemp(kind), kind, None, **RESUMABLE)
        return train(trainer), trainer

    return in_fp32


CASES = [
    *(("plain", precision, False) for precision in TRAINING),
    *((kind, "bf16-true", False) for kind in tiny.BUILDERS if kind != "plain"),
    *((kind, "bf16-true", True) for kind in ("plain", "sft", "sft_lora", "dpo")),
    ("sft", "fp16", False),
    ("sft_lora", "bf16-split", False),
    ("sft_lora", "bf16-compact", True),
    ("sentences", "bf16-split", True),
]


@pytest.mark.parametrize(("kind", "precision", "hands_model"), CASES)
@pytest.mark.usefixtures("fp8_at_any_width")
def test_a_run_learns_what_fp32_learns_and_resumes_exactly(folder, tmp_path, in_fp32, kind, precision, hands_model):
    exact, plain = in_fp32(kind)
    make = functools.partial(build, folder, tmp_path, kind, precision, hands_model=hands_model, **RESUMABLE)
    trainer = make()
    change = train(trainer)
    assert 0.85 < projection(change, exact) < 1.15
    assert logged(trainer, "grad_norm")[0] == pytest.approx(logged(plain, "grad_norm")[0], rel=0.03)
    assert logged(trainer, "learning_rate") == logged(plain, "learning_rate")
    assert trainer.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], abs=0.02)
    if precision.startswith("bf16-"):
        matrices = [p for p in trainer.model.parameters() if p.requires_grad and p.ndim > 1]
        assert sum(p.nbytes for p in matrices) < 2.5 * sum(p.numel() for p in matrices)
    assert torch.equal(train(make(), tmp_path / "checkpoint-3"), change)


def test_the_trainer_alone_loses_the_updates(folder, tmp_path, in_fp32):
    trainer = tiny.plain(folder, lambda model: model, "auto", tiny.settings(tmp_path, **RESUMABLE, bf16=True))
    assert projection(train(trainer), in_fp32("plain")[0]) < 0.3


@pytest.mark.parametrize("hands_model", [False, True])
@pytest.mark.parametrize("kind", ["plain", "dpo"])
def test_no_matmul_follows_the_trainers_flags(folder, tmp_path, caplog, kind, hands_model):
    with caplog.at_level(logging.WARNING, "mezzo"), OpLog() as log:
        trainer = build(folder, tmp_path, kind, "fp32", hands_model=hands_model, max_steps=1, bf16_full_eval=True)
        trainer.train()
        trainer.evaluate()
    assert set(log.dtypes("mm", "addmm")) == {torch.float32}
    said = [record.message for record in caplog.records if record.name == "mezzo"]
    assert said == ["mezzo's fp32 replaces the trainer's bf16=True and bf16_full_eval=True."]


def test_a_handed_model_runs_the_trainers_own_head_in_its_precision(folder, tmp_path):
    handed = build(folder, tmp_path, "sft", "bf16-true", hands_model=True, bf16=False)
    assert torch.equal(train(handed), train(build(folder, tmp_path, "sft", "bf16-true")))


def test_the_reference_starts_equal_to_the_model_and_follows_it_in_small_steps(folder, tmp_path):
    def moves(precision):
        syncing = {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.05}
        trainer = build(folder, tmp_path, "dpo", precision, learning_rate=1e-4, **syncing)
        start = weights(trainer.ref_model)
        trainer.train()
        assert logged(trainer, "rewards/margins")[0] == 0
        return weights(trainer.ref_model) - start, trainer

    change, trainer = moves("bf16-true")
    assert is_prepared(trainer.ref_model)
    assert 0.85 < projection(change, moves(None)[0]) < 1.15


def test_a_reward_model_is_prepared_unless_it_has_a_precision_of_its_own(folder, tmp_path):
    load = functools.partial(transformers.AutoModelForSequenceClassification.from_pretrained, folder / "reward")
    free = load(dtype=torch.float32)
    own = mezzo.Runtime("fp32", "cpu").prepare(load())
    build(folder, tmp_path, "grpo", "bf16-true", more={"rewards": [free, own]}, max_steps=1).train()
    assert (free.score.weight.dtype, own.score.weight.dtype) == (torch.bfloat16, torch.float32)


def test_preparing_again_changes_the_references_precision_too(folder, tmp_path):
    trainer = build(folder, tmp_path, "dpo", "bf16-true", max_steps=1)
    trainer.train()
    mezzo.Runtime("fp32", "cpu").prepare(trainer)
    with OpLog() as log:
        assert train(trainer).any()
    assert set(log.dtypes("mm", "addmm")) == {torch.float32}


def test_preparing_again_reaches_a_reward_model_that_the_accelerator_has_forgotten(folder, tmp_path):
    reward = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "reward")
    trainer = build(folder, tmp_path, "grpo", "bf16-true", more={"rewards": [reward]}, max_steps=1)
    trainer.train()
    mezzo.Runtime("fp32", "cpu").prepare(trainer)
    assert reward.dtype is torch.float32


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("kind", "precision"), [("dpo", "fp16"), ("dpo_lora", "bf16-true")])
def test_precomputed_log_probabilities_are_in_a_handed_models_precision(folder, tmp_path, kind, precision, bf16):
    options = {"precompute_ref_log_probs": True, "max_steps": 1, "bf16": bf16}
    trainer = build(folder, tmp_path, kind, precision, hands_model=True, **options)
    trainer.train()
    assert logged(trainer, "rewards/chosen")[0] == pytest.approx(0, abs=1e-6)


def test_the_new_accelerator_of_a_hyperparameter_trial_does_not_bring_back_the_flags(folder, tmp_path):
    trainer = build(folder, tmp_path, "plain", "fp32")
    trainer.create_accelerator_and_postprocess()
    with trainer.accelerator.autocast():
        assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("loss", ["classifier", "cached"])
def test_a_loss_with_its_own_weights_or_its_own_backward_learns(folder, tmp_path, loss):
    def builder(folder, ready, dtype, arguments):
        torch.manual_seed(0)
        losses = tiny.sentence_losses()
        if loss == "cached":
            make = functools.partial(losses.CachedMultipleNegativesRankingLoss, mini_batch_size=2)
            return tiny.sentences(folder, ready, dtype, arguments, make)
        return tiny.sentences(
            folder, ready, dtype, arguments, lambda model: losses.SoftmaxLoss(model, 32, 2), label=[0, 1] * 16
        )

    def moves(precision):
        trainer = build(folder, tmp_path, builder, precision, learning_rate=1e-5)
        start = weights(trainer.loss)
        trainer.train()
        return weights(trainer.loss) - start

    exact = moves(None)
    for precision in ("bf16-true", "fp16"):
        assert 0.85 < projection(moves(precision), exact) < 1.15


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_gradient_checkpointing_changes_nothing(folder, tmp_path, precision, reentrant):
    options = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": reentrant}}
    exact = train(build(folder, tmp_path, "plain", precision, max_steps=2))
    assert torch.equal(train(build(folder, tmp_path, "plain", precision, max_steps=2, **options)), exact)


@pytest.mark.parametrize(("kind", "hands_model"), [("plain", False), ("sft", True)])
def test_a_compiled_model_trains(folder, tmp_path, in_fp32, kind, hands_model, monkeypatch):
    for name in ("BACKEND", "MODE"):  # The arguments set these for good.
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "")
        monkeypatch.delenv(f"ACCELERATE_DYNAMO_{name}")
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    options = RESUMABLE | {"torch_compile_backend": "aot_eager"}
    change = train(build(folder, tmp_path, kind, "bf16-true", hands_model=hands_model, **options))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    assert 0.85 < projection(change, in_fp32(kind)[0]) < 1.15


def test_a_kept_layer_stays_in_fp32_when_transformers_chooses_its_kernels_anew(folder, tmp_path):
    pytest.importorskip("kernels")
    trainer = build(folder, tmp_path, "plain", None, max_steps=1)
    policy = dataclasses.replace(PRESETS["bf16-true"], keep_fp32=("model.norm",))
    mezzo.Runtime(policy, "cpu").prepare(trainer).train()
    hidden = torch.randn(4, 32).bfloat16()
    norm = trainer.model.model.norm
    assert torch.equal(norm(hidden), type(norm).forward(norm, hidden.float()))


def test_a_trainer_saves_int8_activations(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("mezzo.engine.activations.packed.MIN_ELEMENTS", 1)
    exact = train(build(folder, tmp_path, "plain", "bf16-split", max_steps=2))
    policy = mezzo.Policy.parse("bf16-split").replace(activations="int8")
    change = train(build(folder, tmp_path, "plain", policy, max_steps=2))
    assert not torch.equal(change, exact)
    assert projection(change, exact) == pytest.approx(1, abs=0.03)


def test_clipping_bounds_the_step(folder, tmp_path):
    options = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.01, "max_steps": 1}
    for precision in ("fp16", "bf16-split"):
        assert train(build(folder, tmp_path, "plain", precision, **options)).norm() == pytest.approx(0.01, rel=0.01)


def test_a_bad_batch_moves_neither_the_weights_nor_the_schedule(folder, tmp_path):
    trainer = build(folder, tmp_path, "plain", "bf16-true", max_steps=4)
    factors = iter([1, math.nan, 1, 1])
    trainer.compute_loss_func = lambda outputs, *_, **__: outputs.logits.square().mean() * next(factors)
    assert train(trainer).isfinite().all()
    assert trainer.lr_scheduler.last_epoch == 3


def test_generation_in_evaluation_gives_fp32s_tokens(folder, tmp_path):
    exact, low = (build(folder, tmp_path, "seq2seq", name).predict(tiny.rows(8)) for name in (None, "fp16-true"))
    assert (low.predictions == exact.predictions).all()
    assert low.metrics["test_loss"] == pytest.approx(exact.metrics["test_loss"], rel=0.01)


@pytest.mark.parametrize("precision", ["bf16", "bf16-split", "bf16-true"])
def test_the_best_model_is_restored_and_saved_for_transformers_alone(folder, tmp_path, precision):
    each = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 2, "eval_steps": 2}
    options = {**each, "load_best_model_at_end": True, "greater_is_better": True}  # So the first is the best.
    trainer = build(folder, tmp_path, "plain", precision, **options)
    assert train(trainer).any()
    trainer.save_model(tmp_path / "final")
    for name in ("final", "checkpoint-2"):
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert torch.equal(weights(loaded), weights(trainer.model))


def test_an_adapter_is_saved_for_peft_alone_and_merges(folder, tmp_path):
    trainer = build(folder, tmp_path, "sft_lora", "bf16-true", learning_rate=1e-2)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    tokens = tiny.rows(1)[0]["input_ids"][None]
    exact = peft.PeftModel.from_pretrained(tiny.llama(folder, torch.float32), tmp_path / "adapter")(tokens).logits
    effect = (exact - tiny.llama(folder, torch.float32)(tokens).logits).norm()
    assert (trainer.model.eval()(tokens).logits - exact).norm() < effect / 10
    assert (trainer.model.merge_and_unload()(tokens).logits - exact).norm() < effect / 10


def test_each_model_from_model_init_is_prepared(folder, tmp_path, in_fp32):
    args = transformers.TrainingArguments(**tiny.settings(tmp_path, **RESUMABLE))
    trainer = transformers.Trainer(args=args, model_init=lambda: tiny.llama(folder), train_dataset=tiny.rows())
    assert 0.85 < projection(train(mezzo.Runtime("bf16-true", "cpu").prepare(trainer)), in_fp32("plain")[0]) < 1.15


def test_a_model_that_replaces_the_trainers_is_prepared(folder, tmp_path, in_fp32):
    trainer = build(folder, tmp_path, "plain", "bf16-true", **RESUMABLE)
    trainer.model = trainer.model_wrapped = tiny.llama(folder)
    assert 0.85 < projection(train(trainer), in_fp32("plain")[0]) < 1.15


def test_an_optimiser_of_the_users_own_takes_lean_steps(folder, tmp_path, in_fp32):
    model = tiny.llama(folder)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0)
    args = transformers.TrainingArguments(**tiny.settings(tmp_path, **RESUMABLE))
    trainer = transformers.Trainer(model, args, train_dataset=tiny.rows(), optimizers=(optimizer, None))
    assert 0.85 < projection(train(mezzo.Runtime("bf16-true", "cpu").prepare(trainer)), in_fp32("plain")[0]) < 1.15


def test_an_optimiser_of_another_models_weights_is_an_error(folder, tmp_path):
    model = tiny.llama(folder)
    optimizers = torch.optim.AdamW(copy.deepcopy(model).parameters()), None
    args = transformers.TrainingArguments(**tiny.settings(tmp_path))
    trainer = transformers.Trainer(model, args, train_dataset=tiny.rows(), optimizers=optimizers)
    with pytest.raises(mezzo.MezzoError, match="none of"):
        mezzo.Runtime("bf16-true", "cpu").prepare(trainer).train()


def test_an_optimiser_from_before_the_trainer_added_adapters_is_an_error(folder, tmp_path):
    def builder(folder, ready, dtype, arguments):
        model = ready(tiny.llama(folder))
        optimizers = torch.optim.AdamW(model.parameters()), None
        return tiny.sft(folder, lambda _: model, dtype, arguments, peft_config=tiny.lora(), optimizers=optimizers)

    for hands_model in (False, True):
        with pytest.raises(mezzo.MezzoError, match="none of"):
            build(folder, tmp_path, builder, "bf16", hands_model=hands_model).train()


def use_deepspeed(trainer):
    state = trainer.accelerator.state
    state.distributed_type = DistributedType.DEEPSPEED
    state.deepspeed_plugins = types.SimpleNamespace(deepspeed_config={}, enable_msamp=False)


def use_fsdp(trainer):
    trainer.accelerator.state.distributed_type = DistributedType.FSDP


def use_two_gpus(trainer):
    trainer.args._n_gpu = 2


def use_tensor_parallelism(trainer):
    trainer.accelerator.state.parallelism_config = types.SimpleNamespace(tp_enabled=True)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (use_deepspeed, "DeepSpeed"),
        (use_fsdp, "FSDP"),
        (use_two_gpus, "DataParallel"),
        (use_tensor_parallelism, "tensor parallelism"),
    ],
)
def test_what_cannot_work_is_refused_by_name_before_anything_changes(folder, tmp_path, change, name):
    trainer = build(folder, tmp_path, "plain", None)
    change(trainer)
    rt = mezzo.Runtime("bf16-true", "cpu")
    with pytest.raises(mezzo.MezzoError, match=name):
        rt.prepare(trainer)
    assert trainer.model.dtype is torch.float32
    rt.prepare(trainer.model)
    with pytest.raises(mezzo.MezzoError, match=name):
        trainer.train()


def test_adafactor_learns_what_fp32_learns_and_resumes_exactly(folder, tmp_path):
    exact = train(build(folder, tmp_path / "fp32", "plain", None, optim="adafactor", **RESUMABLE))
    make = functools.partial(build, folder, tmp_path, "plain", "bf16-compact", optim="adafactor", **RESUMABLE)
    change = train(make())
    assert 0.85 < projection(change, exact) < 1.15
    assert torch.equal(train(make(), tmp_path / "checkpoint-3"), change)


class Unknown(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(("precision", "cause"), [("fp16-true", "inference"), ("bf16-compact", "Unknown")])
def test_an_optimiser_that_the_preset_cannot_step_is_refused_before_any_batch(folder, tmp_path, precision, cause):
    trainer = build(folder, tmp_path, "plain", precision)
    trainer.optimizer_cls_and_kwargs = (Unknown, {})
    trainer.model.register_forward_pre_hook(lambda *_: pytest.fail("A batch ran."))
    with pytest.raises(mezzo.MezzoError, match=cause):
        trainer.train()


def test_a_trainer_of_an_unprepared_model_is_left_alone(folder, tmp_path):
    mezzo.Runtime("fp32", "cpu").prepare(torch.nn.Linear(2, 2))
    trainer = tiny.plain(folder, lambda model: model, torch.float32, tiny.settings(tmp_path, bf16=True, max_steps=1))
    with OpLog() as log:
        trainer.train()
    assert set(log.dtypes("mm", "addmm")) == {torch.bfloat16}


@functools.cache
def allow_a_numbered_cpu():
    """transformers 5.0 loads a CPU rank's optimiser to "cpu:0", which PyTorch does not know."""
    torch.serialization.register_package(99, lambda _: None, lambda data, place: data if place == "cpu:0" else None)


def train_on_a_rank(folder, out, kind, precision, hands_model=False, resume=None):
    allow_a_numbered_cpu()
    trainer = build(folder, out, kind, precision, hands_model=hands_model, **RESUMABLE, ddp_backend="gloo")
    change = train(trainer, resume)
    assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    trainer.accelerator.wait_for_everyone()
    return change, logged(trainer, "grad_norm")[0]


def test_two_ranks_stay_alike_learn_what_fp32_learns_and_resume_exactly(folder, tmp_path):
    cluster = Cluster(2)
    # On several ranks, peft loads an adapter through a class that transformers 5.0 lacks.
    sft = "sft" if transformers.__version__.startswith("5.0.") else "sft_lora"
    cases = {
        "plain": [("bf16-true", False), ("fp16", True), ("bf16-split", True)],
        sft: [("bf16-compact", False)],
    }
    try:
        for kind, settings in cases.items():
            (exact, exact_norm), _ = cluster.call(train_on_a_rank, folder, tmp_path, kind, None)
            for setting in settings:
                arguments = folder, tmp_path / setting[0], kind, *setting
                (change, norm), (other, _) = cluster.call(train_on_a_rank, *arguments)
                assert torch.equal(change, other)
                assert 0.85 < projection(change, exact) < 1.15
                assert norm == pytest.approx(exact_norm, rel=0.03)
                (resumed, _), _ = cluster.call(train_on_a_rank, *arguments, tmp_path / setting[0] / "checkpoint-3")
                assert torch.equal(resumed, change)
    finally:
        cluster.stop()
