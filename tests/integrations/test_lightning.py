"""`MezzoPrecision` in Lightning's Trainer and in Fabric, against the same host in plain fp32."""

import copy
import functools
import pickle
import subprocess
import sys

import lightning
import lightning_fabric
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import torchmetrics
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.utilities import grad_norm
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from mezzo.errors import UsageError
from mezzo.integrations.lightning import MezzoPrecision
from tests.integrations.tiny_lightning import (
    Gan,
    Model,
    OwnSgd,
    Regression,
    batches,
    change,
    distance,
    network,
    share,
    trainer,
    weights,
)
from tests.support import OpLog

PRESETS = ["fp32", "tf32", "bf16", "fp16", "bf16-split", "bf16-true", "bf16-compact", "fp8"]
LEAN = ["bf16-split", "bf16-true", "bf16-compact", "bf16-minimal"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*")


class OldModel(Regression, pytorch_lightning.LightningModule):
    pass


def sgd_model(kind=Model):
    """Unlike Adam's, its steps show the size of the gradient."""
    return kind(1.0, torch.optim.SGD)


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.usefixtures("fp8_at_any_width")
def test_fit_accumulates_clips_and_schedules_as_in_fp32(precision):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.2}
    low, exact = change(sgd_model(), precision, **options), change(sgd_model(), **options)
    assert share(low, exact) == pytest.approx(1, abs=0.03)
    assert (precision == "fp32") == torch.equal(low, exact)


def test_fit_saves_int8_activations():
    model = Model()
    model.net = nn.Sequential(nn.Linear(16, 512), nn.GELU(), nn.Linear(512, 16))
    with OpLog() as log:
        change(model, "bf16-minimal", count=2)
    assert len(log.dtypes("to_int8")) == 2 * 2


def test_small_updates_survive_where_lightnings_own_bf16_loses_them():
    exact = change(Model(1e-5), count=64)
    assert 0.85 < share(change(Model(1e-5), "bf16-true", count=64), exact) < 1.15
    own = lightning.pytorch.plugins.HalfPrecision("bf16-true")
    assert share(change(Model(1e-5), count=64, plugins=[own]), exact) < 0.2


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_pytorch_lightning_takes_it_and_clips(algorithm):
    options = {"host": pytorch_lightning, "gradient_clip_val": 0.005, "gradient_clip_algorithm": algorithm}
    low, exact = change(sgd_model(OldModel), "bf16-split", **options), change(sgd_model(OldModel), **options)
    assert distance(low, exact) < 2**-5


@pytest.mark.parametrize("precision", ["bf16", "fp16", *LEAN])
def test_a_gan_trains_in_manual_optimisation(precision):
    assert share(change(Gan(), precision), change(Gan())) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("precision", ["fp16", "bf16-split"])
def test_lbfgs_calls_the_step_as_often_as_it_needs(precision):
    def loss_after(precision, iterations):
        model = Model(1.0, functools.partial(torch.optim.LBFGS, max_iter=iterations))
        change(model, precision, count=1)
        x, y = next(iter(batches(1)))
        return F.mse_loss(model(x), y).item()

    assert loss_after(precision, 10) < loss_after(None, 5) < loss_after(None, 1) / 5


def test_another_librarys_optimiser_leaves_the_weights_lean_during_forward():
    model = Model(1.0, OwnSgd)
    dtypes = []
    model.net.register_forward_hook(lambda net, *_: dtypes.append(net[0].weight.dtype))
    low = change(model, "bf16-split", gradient_clip_val=0.1)
    assert dtypes == [torch.bfloat16] * 8
    assert distance(low, change(Model(1.0, OwnSgd), gradient_clip_val=0.1)) < 2**-5


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_the_logged_gradient_norm_is_in_true_units(precision):
    class Logging(Model):
        def on_before_optimizer_step(self, optimizer):
            self.log_dict(grad_norm(self.net, 2))

    def norm(precision):
        host = trainer(precision, accumulate_grad_batches=2)
        host.fit(Logging(), batches(2))
        return float(host.callback_metrics["grad_2.0_norm_total"])

    assert norm(precision) == pytest.approx(norm(None), rel=2**-6)


@pytest.mark.parametrize("precision", ["bf16", "bf16-true", "fp16-true"])
def test_models_run_in_16_bits_and_the_code_around_them_in_fp32(precision):
    inside, around = [], []

    class Tower(nn.Linear):
        def encode(self, x):
            inside.append(x @ self.weight)
            return inside[-1]

    class Contrastive(Model):
        def __init__(self):
            super().__init__()
            self.tower = Tower(16, 16)

        def validation_step(self, batch, index):
            features = self.net(batch[0])
            around.extend([features, features @ features.T, features @ self.net[2].weight, self.tower.encode(features)])

        def on_after_batch_transfer(self, batch, index):
            around.append(batch[0] @ torch.eye(16))
            return batch

    model = Contrastive()
    model.net[0].register_forward_hook(lambda layer, _, output: inside.append(output))
    trainer(precision).validate(model, batches(1), verbose=False)
    assert [tensor.dtype for tensor in inside] == [mezzo.Policy.parse(precision).compute] * 2
    assert [tensor.dtype for tensor in around] == [torch.float32] * 5


def test_metrics_and_logged_means_stay_in_fp32():
    pictures = 0.9 + 0.01 * torch.rand(2, 1, 1, 16, 16)  # Their variance cancels in bf16.

    class Measured(Model):
        def __init__(self):
            super().__init__()
            similarity = torchmetrics.image.StructuralSimilarityIndexMeasure()
            self.metrics = torchmetrics.MetricCollection({"similarity": similarity})

        def validation_step(self, batch, index):
            super().validation_step(batch, index)
            self.log_dict(self.metrics(*pictures))

    low, exact = (trainer(p).validate(Measured(), batches(), verbose=False)[0] for p in ("bf16-true", None))
    assert low["similarity"] == exact["similarity"]
    assert low["loss"] == pytest.approx(exact["loss"], rel=2**-9)


@pytest.mark.parametrize("precision", ["fp16", "bf16-split"])
def test_activation_checkpointing_changes_nothing(precision):
    class Recomputing(Model):
        def training_step(self, batch, index):
            return F.mse_loss(checkpoint(self.net, batch[0], use_reentrant=False), batch[1])

    assert torch.equal(change(Recomputing(), precision), change(Model(), precision))


def test_a_compiled_module_trains():
    graphs = []
    model = sgd_model()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    low = change(compiled, "bf16-split")
    assert 0 < len(graphs) < 4
    assert distance(low, change(sgd_model(), "bf16-split")) < 2**-6


def test_fp16_true_evaluates_and_is_refused_for_fit_before_it_rounds_anything():
    model = Model()
    exact = torch.cat(trainer().predict(model, batches()))
    with pytest.raises(UsageError, match="fp16-true is for inference"):
        trainer("fp16-true").fit(model, batches())
    assert model.net[0].weight.dtype is torch.float32
    low = torch.cat(trainer("fp16-true").predict(model, batches()))
    assert (low.dtype, model.net[0].weight.dtype) == (torch.float32, torch.float16)
    assert 0 < distance(low, exact) < 2**-9


def test_it_takes_whatever_a_runtime_takes(tmp_path):
    policy = mezzo.Policy.parse("bf16-true").replace(keep_fp32="net.2")
    policy.save(tmp_path / "policy.json")
    for precision in (policy, tmp_path / "policy.json"):
        model = Model()
        change(model, precision, count=1)
        assert [model.net[index].weight.dtype for index in (0, 2)] == [torch.bfloat16, torch.float32]
    for precision in ("auto", torch.bfloat16):
        assert trainer(precision).precision_plugin.runtime.policy == mezzo.Runtime(precision, "cpu").policy
    with pytest.raises(UsageError, match="Did you mean 'bf16'"):
        MezzoPrecision("bf61")


def test_hosts_may_share_a_plug_in():
    plugin = MezzoPrecision("bf16-split")
    first = trainer(plugins=[plugin])
    lightning_fabric.Fabric(accelerator="cpu", plugins=plugin)
    first.fit(model := Model(), batches())
    assert torch.equal(weights(model) - weights(Model()), change(Model(), "bf16-split"))


def test_a_model_may_be_built_in_configure_model():
    class Late(Model):
        def __init__(self):
            super().__init__()
            self.net = None

        def configure_model(self):
            self.net = self.net or network()

    late, early = Late(), Model()
    for model in (late, early):
        trainer("bf16-split").fit(model, batches())
    assert torch.equal(weights(late), weights(early))


# Checkpoints


class WithTeacher(Model):
    """The teacher's changes are too small for bf16, so it has remainders in every lean preset."""

    def __init__(self):
        super().__init__()
        self.teacher = network().requires_grad_(False)

    def on_train_batch_end(self, *_):
        for average, live in zip(self.teacher.parameters(), self.net.parameters(), strict=True):
            average.lerp_(live.detach(), 0.01)


@pytest.mark.parametrize("precision", ["bf16", "fp16", *LEAN])
def test_a_resumed_run_equals_an_unbroken_one(precision, tmp_path):
    unbroken, resumed = WithTeacher(), WithTeacher()
    saving = callbacks.ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1)
    first = trainer(precision, max_epochs=2, callbacks=[saving], enable_checkpointing=True)
    first.fit(unbroken, batches())
    second = trainer(precision, max_epochs=2)
    second.fit(resumed, batches(), ckpt_path=tmp_path / "epoch=0.ckpt")
    assert torch.equal(weights(resumed), weights(unbroken))
    saved, loaded = (each.optimizers[0].state_dict().get("mezzo_loss_scale") for each in (first, second))
    assert loaded == saved
    assert (saved is not None) == (precision == "fp16")


def test_a_weight_that_was_unfrozen_during_the_run_resumes_with_its_remainder(tmp_path):
    class Unfreezing(Model):
        def __init__(self):
            super().__init__(rate=1e-5)
            self.net[0].requires_grad_(False)

        def on_train_epoch_start(self):
            self.net[0].weight.requires_grad_(self.current_epoch > 0)

    unbroken, resumed = Unfreezing(), Unfreezing()
    trainer("bf16-split", max_epochs=3).fit(unbroken, batches(2))
    first = trainer("bf16-split", max_epochs=2)
    first.fit(Unfreezing(), batches(2))
    first.save_checkpoint(tmp_path / "last.ckpt")
    trainer("bf16-split", max_epochs=3).fit(resumed, batches(2), ckpt_path=tmp_path / "last.ckpt")
    assert torch.equal(weights(resumed), weights(unbroken))
    assert resumed.state_dict()["net.0.bias"].dtype is torch.bfloat16  # It never trained, and still takes two bytes.


def test_a_resumed_run_starts_with_its_moments_in_8_bits(tmp_path):
    sizes = []

    class Weighing(Model):
        def on_train_batch_start(self, batch, index):
            state = self.trainer.optimizers[0].state[self.net[0].weight]
            sizes.append(sum(value.nbytes for value in state.values()))

    host = trainer("bf16-compact")
    host.fit(Weighing(), batches(2))
    host.save_checkpoint(tmp_path / "last.ckpt")
    trainer("bf16-compact", max_epochs=2).fit(Weighing(), batches(2), ckpt_path=tmp_path / "last.ckpt")
    assert sizes[2] == sizes[1] < 3 * 16 * 64


@pytest.mark.parametrize("precision", ["fp16", *LEAN])
def test_a_checkpoint_loads_without_mezzo_and_tests_as_the_model_did(precision, tmp_path):
    model, host = Model(), trainer(precision)
    host.fit(model, batches())
    host.save_checkpoint(path := tmp_path / "last.ckpt")
    torch.load(path, weights_only=True)  # So it holds none of mezzo's classes.
    trained, score = weights(model), host.test(model, batches(), verbose=False)
    plain = Model.load_from_checkpoint(path)
    assert plain.net[0].weight.dtype is torch.float32
    assert torch.equal(weights(plain), trained)
    trainer(max_epochs=2).fit(plain, batches(), ckpt_path=path)
    trainer(precision, max_epochs=2).fit(resumed := Model(), batches(), ckpt_path=path)
    assert share(weights(resumed) - trained, weights(plain) - trained) == pytest.approx(1, abs=0.05)
    host.fit_loop.max_epochs = 2
    host.fit(model, batches())
    assert host.test(model, batches(), verbose=False)[0]["loss"] < score[0]["loss"]
    assert host.test(model, batches(), ckpt_path=path, verbose=False) == score


@pytest.mark.parametrize("kind", ["StochasticWeightAveraging", "EMAWeightAveraging"])
@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
def test_averaging_callbacks_follow_fp32(kind, precision):
    if not hasattr(callbacks, kind):
        pytest.skip(f"this Lightning has no {kind}")
    settings = {"decay": 0.99} if kind.startswith("EMA") else {"swa_lrs": 1e-3, "swa_epoch_start": 1}

    def averaged(precision):
        model = Model()
        host = trainer(precision, max_epochs=4, callbacks=[getattr(callbacks, kind)(**settings)])
        host.fit(model, batches(), batches(1))
        return weights(model) - weights(Model())

    assert share(averaged(precision), averaged(None)) == pytest.approx(1, abs=0.03)


class Given(Model):
    def __init__(self, net):
        super().__init__()
        self.save_hyperparameters()
        self.net = net


@pytest.mark.parametrize("precision", ["bf16", "bf16-split", "bf16-true"])
def test_a_network_among_the_hyperparameters_is_saved_without_mezzo(precision, tmp_path):
    model, host, path = Given(network()), trainer(precision), tmp_path / "last.ckpt"
    host.fit(model, batches(2))
    host.save_checkpoint(path)
    assert b"mezzo." not in path.read_bytes()
    assert model.hparams.net is model.net
    saved = torch.load(path, weights_only=False)["hyper_parameters"]["net"]
    assert saved[0].weight.dtype is torch.float32
    assert torch.equal(weights(saved), weights(model))


def test_a_module_from_an_earlier_run_takes_the_precision_of_the_one_that_holds_it():
    model = Model()
    model.pretrained = Model()
    change(model.pretrained, "bf16", count=1)
    model.by_hand = mezzo.Runtime("fp32", "cpu").prepare(network())
    change(model, "bf16-true", count=1)
    assert [net[0].weight.dtype for net in (model.pretrained.net, model.by_hand)] == [torch.bfloat16, torch.float32]


def test_a_trained_module_can_be_copied_and_pickled():
    model = Model()
    change(model, "bf16-split")
    x = torch.randn(4, 16)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(x), model(x))


# Devices


@pytest.mark.parametrize("precision", ["fp16", "bf16-split", "bf16-compact", "bf16-minimal"])
def test_a_model_trains_on_the_hosts_device_and_runs_wherever_it_goes_next(precision, cuda):
    model = Model(1e-5)
    low = change(model, precision, accelerator="cuda", count=32)
    assert not any(parameter.is_cuda for parameter in model.parameters())
    assert 0.85 < share(low, change(Model(1e-5), count=32)) < 1.15
    trained, x = weights(model), torch.randn(4, 16)
    on_cpu = model(x)
    assert distance(model.net.to(cuda)(x.to(cuda)).cpu().detach(), on_cpu.detach()) < 2**-7
    trainer(precision, accelerator="cuda").validate(model, batches(), verbose=False)
    assert torch.equal(weights(model), trained)


def test_a_prepared_model_follows_a_host_on_another_device(cuda):
    low = fabric_run(fabric_for(None), prepare=mezzo.Runtime("bf16-split", cuda).prepare)
    assert distance(low, fabric_run(fabric_for(None))) < 2**-5


def test_fabric_moves_a_model_only_if_it_is_asked_to(cuda):
    fabric = lightning.Fabric(accelerator="cuda", devices=1, plugins=MezzoPrecision("bf16-split"))
    source = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16))
    staying = fabric.setup_module(copy.deepcopy(source), move_to_device=False)
    fabric.setup_optimizers(torch.optim.AdamW(staying.parameters()))
    assert all(parameter.is_cpu for parameter in staying.parameters())
    moved = copy.deepcopy(source)
    moved, optimizer = fabric.setup(moved, torch.optim.AdamW(moved.parameters()))
    assert torch.equal(weights(moved), weights(source))
    x = torch.randn(4, 16)
    output = moved(x.to(cuda))
    assert distance(output.detach().cpu(), staying(x).detach()) < 2**-6
    fabric.backward(output[0].sum())
    optimizer.step()
    assert not torch.equal(weights(moved), weights(source))


# Fabric


def fabric_run(fabric, *, separately=False, load=None, save=None, count=8, repeats=1, prepare=lambda model: model):
    fabric.launch()
    with fabric.init_module():
        model = prepare(network())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    if separately:
        model, optimizer = fabric.setup_module(model), fabric.setup_optimizers(optimizer)
    else:
        model, optimizer = fabric.setup(model, optimizer)
    state = {"model": model, "optimizer": optimizer}
    if load:
        fabric.load(load, state)
    for index, (x, y) in enumerate(list(batches(count)) * repeats):
        with fabric.no_backward_sync(model, enabled=index % 2 == 0):
            output = model(x)
            with fabric.autocast():
                fabric.backward(F.mse_loss(output, y))
        if index % 2:
            fabric.clip_gradients(model, optimizer, max_norm=0.3)
            optimizer.step()
            optimizer.zero_grad()
    if save:
        fabric.save(save, state)
    return weights(model) - weights(network())


def fabric_for(precision, host=lightning, **options):
    return host.Fabric(accelerator="cpu", devices=1, plugins=precision and MezzoPrecision(precision), **options)


@pytest.mark.parametrize("precision", PRESETS)
@pytest.mark.usefixtures("fp8_at_any_width")
def test_fabric_trains_as_in_fp32_and_resumes(precision, tmp_path):
    fabric = fabric_for(precision)
    low = fabric_run(fabric, save=tmp_path / "state.ckpt")
    assert share(low, fabric_run(fabric_for(None))) == pytest.approx(1, abs=0.03)
    resumed = fabric_for(precision, lightning_fabric)
    assert torch.equal(fabric_run(resumed, separately=True, load=tmp_path / "state.ckpt", count=0), low)
    assert resumed.strategy.precision.state_dict() == fabric.strategy.precision.state_dict()
    unbroken = fabric_run(fabric_for(precision), repeats=2)
    assert torch.equal(fabric_run(resumed, load=tmp_path / "state.ckpt"), unbroken)
    assert share(fabric_run(fabric_for(None), load=tmp_path / "state.ckpt"), unbroken) == pytest.approx(1, abs=0.03)


def test_fabric_refuses_to_train_fp16_true_at_setup_before_it_rounds_anything():
    fabric = fabric_for("fp16-true")
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(UsageError, match="fp16-true is for inference"):
        fabric.setup(model, optimizer)
    assert model[0].weight.dtype is torch.float32
    assert fabric.setup(model).module[0].weight.dtype is torch.float16
    with pytest.raises(UsageError, match="fp16-true is for inference"):
        fabric.setup_optimizers(optimizer)


def test_fabric_refuses_the_optimiser_of_a_copy():
    fabric = fabric_for("bf16")
    model = network()
    optimizer = torch.optim.AdamW(copy.deepcopy(model).parameters())
    with pytest.raises(UsageError, match="live parameters"):
        fabric.setup(model, optimizer)
    model, optimizer = fabric.setup_module(model), fabric.setup_optimizers(optimizer)
    fabric.backward(model(torch.ones(2, 16)).sum())
    with pytest.raises(UsageError, match="live parameters"):
        optimizer.step()


@pytest.mark.parametrize("precision", ["bf16", "bf16-split"])
def test_fabric_may_set_up_the_optimiser_before_its_model(precision):
    def run(fabric):
        model = network()
        optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=1e-5))
        model = fabric.setup_module(model)
        for x, y in batches(4):
            fabric.backward(F.mse_loss(model(x), y))
            optimizer.step()
            optimizer.zero_grad()
        return weights(model) - weights(network())

    assert distance(run(fabric_for(precision)), run(fabric_for(None))) < 2**-4


def test_fabric_rounds_no_input_and_needs_no_backward_of_its_own():
    class Timestep(nn.Linear):
        def forward(self, steps):
            return steps, super().forward(steps[:, None])

    fabric = fabric_for("bf16-true")
    model = fabric.setup(Timestep(1, 1))
    steps, output = model(torch.arange(1000.0))
    assert torch.equal(steps, torch.arange(1000.0))
    output.mean().backward()
    assert model.bias.grad.item() == pytest.approx(1, abs=2**-7)
    with fabric.autocast():
        assert (torch.ones(2, 16) @ nn.Parameter(torch.ones(16, 16))).dtype is torch.bfloat16


def test_fabrics_clipping_lets_an_fp16_overflow_be_skipped():
    fabric = fabric_for("fp16")
    model = network()
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), lr=1.0))
    fabric.backward(1e30 * model(torch.ones(2, 16)).sum())
    assert not fabric.clip_gradients(model, optimizer, max_norm=1.0).isfinite()
    optimizer.step()
    assert torch.equal(weights(model), weights(network()))


# A model that was prepared by hand


@pytest.mark.parametrize("flag", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split"])
def test_a_prepared_model_trains_under_a_flag_that_leaves_its_weights_alone(precision, flag):
    rt = mezzo.Runtime(precision, "cpu")
    model = rt.prepare(sgd_model())
    host = lightning.Trainer(precision=flag, accelerator="cpu", max_epochs=1, barebones=True)
    host.fit(model, batches())
    assert distance(weights(model) - weights(Model()), change(sgd_model())) < 2**-5
    low = fabric_run(lightning.Fabric(accelerator="cpu", precision=flag), prepare=rt.prepare)
    assert distance(low, fabric_run(fabric_for(None))) < 2**-5


@pytest.mark.parametrize("flag", ["bf16-true", "16-true", "64-true"])
def test_a_flag_that_would_cast_a_prepared_model_is_refused(flag):
    rt = mezzo.Runtime("bf16", "cpu")
    model = rt.prepare(Model())
    with pytest.raises(UsageError, match=f"precision='{flag}'.*MezzoPrecision"):
        lightning.Trainer(precision=flag, accelerator="cpu", max_epochs=1, barebones=True).fit(model, batches())
    with pytest.raises(UsageError, match=f"precision='{flag}'.*MezzoPrecision"):
        lightning_fabric.Fabric(accelerator="cpu", precision=flag).setup(rt.prepare(network()))


def test_the_plug_in_replaces_a_prepared_models_precision():
    prepared = mezzo.Runtime("fp16", "cpu").prepare(Model())
    assert torch.equal(change(prepared, "bf16-split"), change(Model(), "bf16-split"))


# Refusals


@pytest.mark.parametrize("kind", ["FSDPStrategy", "ModelParallelStrategy", "DeepSpeedStrategy", "XLAStrategy"])
def test_a_strategy_that_cannot_work_is_refused_as_it_gets_the_plug_in(kind):
    strategy = object.__new__(getattr(strategies, kind))  # The constructors of two need packages that are not here.
    with pytest.raises(UsageError, match=f"cannot run under {kind}"):
        strategy.precision_plugin = MezzoPrecision("bf16")


def test_the_refusal_comes_from_the_hosts_constructor():
    with pytest.raises(UsageError, match="ModelParallelStrategy"):
        trainer("bf16", strategy=strategies.ModelParallelStrategy())
    with pytest.raises(UsageError, match="DataParallelStrategy"):
        fabric_for("bf16", lightning_fabric, strategy=lightning_fabric.strategies.DataParallelStrategy())


ONLY_FABRIC = """
import sys, mezzo, pytest, torch
sys.modules.update(dict.fromkeys(["lightning", "pytorch_lightning", "lightning_fabric"]))
with pytest.raises(mezzo.MezzoError, match="MezzoPrecision needs lightning, from the 'lightning' extra"):
    import mezzo.integrations.lightning
del sys.modules["lightning_fabric"]
from mezzo.integrations.lightning import MezzoPrecision
from lightning_fabric import Fabric
fabric = Fabric(accelerator="cpu", plugins=MezzoPrecision("bf16-true"))
assert fabric.setup(torch.nn.Linear(2, 2)).weight.dtype is torch.bfloat16
"""


def test_fabric_alone_is_enough_and_no_lightning_names_the_extra():
    subprocess.run([sys.executable, "-c", ONLY_FABRIC], check=True)
