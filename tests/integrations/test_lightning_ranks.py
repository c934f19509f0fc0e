"""`MezzoPrecision` under Lightning's DDP, on two ranks that are started once."""

import functools
import pickle

import lightning
import pytest
import torch
import torch.nn.functional as F

import mezzo
from mezzo.integrations.lightning import MezzoPrecision
from tests.distributed.cluster import Cluster
from tests.integrations.tiny_lightning import Gan, Model, OwnSgd, batches, change, network, share, trainer, weights


class WithClosure(Model):
    def __init__(self):
        super().__init__(1.0, OwnSgd)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(Model.training_step(self, batch, index))

        self.optimizers().step(closure=closure)


MODELS = {
    "automatic": functools.partial(Model, 1.0, torch.optim.SGD),
    "own optimiser": functools.partial(Model, 1.0, OwnSgd),
    "manual": Gan,
    "closure": WithClosure,
}


@pytest.fixture(scope="module")
def on_ranks():
    cluster = Cluster(2)
    yield cluster.call
    cluster.stop()


def fit(kind, precision):
    options = {"strategy": "ddp", "accumulate_grad_batches": 3, "gradient_clip_val": 0.2}
    if kind in ("manual", "closure"):
        options = {"strategy": "ddp_find_unused_parameters_true"}
    return change(MODELS[kind](), precision, count=16, devices=2, **options)


def fit_prepared(precision):
    model = mezzo.Runtime(precision, "cpu", "single").prepare(Gan())
    return change(model, count=16, devices=2, strategy="ddp_find_unused_parameters_true")


def fabric_loop(precision):
    plugin = precision and MezzoPrecision(precision)
    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp", plugins=plugin)
    fabric.launch()
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1.0))
    for count, (x, y) in enumerate(fabric.setup_dataloaders(batches(18)), 1):
        with fabric.no_backward_sync(model, enabled=count % 3 != 0):
            fabric.backward(F.mse_loss(model(x), y))
        if count % 3 == 0:
            fabric.clip_gradients(model, optimizer, max_norm=0.5)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model) - weights(network())


def assert_follows(lows, exacts):
    assert torch.equal(*lows)
    assert not torch.equal(lows[0], exacts[0])
    assert share(lows[0], exacts[0]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", MODELS)
def test_ranks_agree_and_follow_fp32(kind, on_ranks):
    exact = on_ranks(fit, kind, None)
    for precision in ("fp16", "bf16-true"):
        assert_follows(on_ranks(fit, kind, precision), exact)


def lbfgs(precision):
    model = Model(1.0, functools.partial(torch.optim.LBFGS, max_iter=6, tolerance_change=0))
    trainer(precision, devices=2, strategy="ddp").fit(model, batches(2))
    x, y = batches(2).dataset.tensors
    return weights(model), F.mse_loss(model(x), y).item()


def test_each_gradient_of_an_lbfgs_step_is_reduced(on_ranks):
    (first, loss), (second, _) = on_ranks(lbfgs, "bf16-split")
    assert torch.equal(first, second)
    assert loss < 1.5 * on_ranks(lbfgs, None)[0][1]


def test_a_prepared_gan_needs_no_plug_in(on_ranks):
    assert_follows(on_ranks(fit_prepared, "bf16-split"), on_ranks(fit, "manual", None))


def test_fabric_accumulates_without_reducing(on_ranks):
    exact = on_ranks(fabric_loop, None)
    for precision in ("fp16", "bf16-split"):
        assert_follows(on_ranks(fabric_loop, precision), exact)


def unbroken_and_resumed(folder):
    options = {"devices": 2, "strategy": "ddp", "max_epochs": 2}
    unbroken, resumed = Model(), Model()
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer("bf16-true", callbacks=[saving], enable_checkpointing=True, **options).fit(unbroken, batches(2))
    trainer("bf16-true", **options).fit(resumed, batches(2), ckpt_path=folder / "epoch=0.ckpt")
    return weights(unbroken), weights(resumed)


def test_a_resumed_run_equals_an_unbroken_one(on_ranks, tmp_path):
    first, second = on_ranks(unbroken_and_resumed, tmp_path)
    assert all(torch.equal(first[0], other) for other in (first[1], *second))


def test_a_trainer_that_is_sent_to_a_spawned_rank_keeps_its_plug_in():
    host = pickle.loads(pickle.dumps(trainer("bf16-split")))
    model = Model()
    host.fit(model, batches())
    assert torch.equal(weights(model) - weights(Model()), change(Model(), "bf16-split"))
