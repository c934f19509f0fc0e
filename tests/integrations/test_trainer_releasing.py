"""`rt.prepare(trainer, release_gradients=True)`, against the same trainer with its gradients kept."""

import functools
import math

import pytest
import torch
import transformers

import mezzo
from tests.integrations import tiny_trainers as tiny
from tests.integrations.accelerate_loop import isolated
from tests.integrations.test_trainer import logged, train, weights
from tests.support import watching_gradients

CHECKPOINTING = {"gradient_checkpointing": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def build(folder, tmp_path):
    def build(kind="plain", precision="bf16-split", release=True, logits=None, more=None, **changes):
        # Unlike Adam's, SGD's steps show the size of the gradient.
        defaults = {"bf16": False, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.1, "max_steps": 4}
        arguments = tiny.settings(tmp_path, **defaults | changes)
        trainer = tiny.BUILDERS[kind](folder, lambda model: model, "auto", arguments, **more or {})
        return mezzo.Runtime(precision, "cpu").prepare(trainer, release_gradients=release, logits=logits)

    with isolated():
        yield build


@pytest.mark.parametrize(
    ("kind", "precision", "changes"),
    [
        ("plain", "fp32", {}),
        ("plain", "fp32", {"max_grad_norm": 0.0}),
        ("plain", "fp16", CHECKPOINTING | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
        ("sft", "bf16-split", CHECKPOINTING | {"logits": False}),
        ("sft_lora", "fp32", {}),
        ("dpo", "fp32", {}),
    ],
)
def test_it_takes_the_trainers_own_steps_and_never_holds_all_gradients(build, kind, precision, changes):
    found = {}
    for release in (False, True):
        trainer = build(kind, precision, release, **changes)
        with watching_gradients(trainer.model) as shares:
            found[release] = train(trainer), max(shares), trainer
    (exact, all_held, kept), (change, most_held, released) = found.values()
    tolerance = 1e-4 if precision == "fp32" else 1e-2
    assert (change - exact).norm() < tolerance * exact.norm()
    assert logged(released, "grad_norm") == pytest.approx(logged(kept, "grad_norm"), rel=tolerance)
    limit = released.args.max_grad_norm
    assert not limit or min(logged(released, "grad_norm")) > limit
    assert logged(released, "learning_rate") == logged(kept, "learning_rate")
    assert (all_held, most_held < 0.3) == (1, True)


def test_a_loss_that_runs_backward_from_a_hook_is_clipped_as_a_whole(build):
    def loss(model):
        return tiny.sentence_losses().CachedMultipleNegativesRankingLoss(model, mini_batch_size=2)

    exact, change = (train(build("sentences", "fp32", release, more={"loss": loss})) for release in (False, True))
    assert (change - exact).norm() < 1e-4 * exact.norm()


@pytest.mark.parametrize(("kind", "precision"), [("plain", "fp16"), ("sft", "bf16-compact")])
def test_it_resumes_exactly(build, tmp_path, kind, precision):
    settings = {"optim": "adamw_torch_fused", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 2}
    make = functools.partial(build, kind, precision, **settings)
    change = train(make())
    assert change.any()
    assert torch.equal(train(make(), tmp_path / "checkpoint-2"), change)


def test_a_bad_batch_moves_neither_the_weights_nor_the_scheduler(build):
    trainer = build(max_steps=3)
    seen = []

    def spoil_the_second(module, inputs, output):
        seen.append(weights(trainer.model))
        return output * math.nan if len(seen) == 2 else output

    trainer.model.lm_head.register_forward_hook(spoil_the_second)
    trainer.train()
    assert [torch.equal(seen[step], seen[step + 1]) for step in (0, 1)] == [False, True]
    assert trainer.lr_scheduler.last_epoch == 2


class Foreign(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Masking(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, *args, model, **kwargs):
        model.lm_head.weight.grad.zero_()


def test_what_cannot_work_is_refused_before_a_step(build):
    with pytest.raises(mezzo.MezzoError, match="gradient_accumulation_steps=2 needs them all at once"):
        build(gradient_accumulation_steps=2)
    with pytest.raises(mezzo.MezzoError, match=r"use rt\.updater"):
        mezzo.Runtime("bf16", "cpu").prepare(torch.nn.Linear(1, 1), release_gradients=True)
    trainer = build()
    trainer.optimizer_cls_and_kwargs = Foreign, {"lr": 0.1}
    with pytest.raises(mezzo.MezzoError, match="Foreign may not allow"):
        trainer.train()
    trainer = build("sft")
    trainer.args.activation_offloading = True  # TRL would want a GPU to build it so.
    with pytest.raises(mezzo.MezzoError, match="activation_offloading"):
        trainer.train()
    trainer = build()
    trainer.add_callback(Masking())
    with pytest.raises(mezzo.MezzoError, match=r"Masking\.on_pre_optimizer_step needs"):
        trainer.train()
    mezzo.Runtime("bf16-split", "cpu").prepare(trainer, release_gradients=False).train()


def test_several_ranks_are_refused(build, monkeypatch):
    trainer = build()
    monkeypatch.setattr(type(trainer.accelerator), "use_distributed", True)
    with pytest.raises(mezzo.MezzoError, match="before the other ranks"):
        trainer.train()
