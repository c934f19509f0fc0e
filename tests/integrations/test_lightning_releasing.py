"""`MezzoPrecision(release_gradients=True)`, against the same plug-in with the gradients kept."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks

from mezzo.errors import UsageError
from mezzo.integrations.lightning import MezzoPrecision
from tests.integrations.tiny_lightning import Gan, Model, Regression, batches, change, distance, trainer, weights
from tests.support import watching_gradients

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*")


class OldModel(Regression, pytorch_lightning.LightningModule):
    pass


@pytest.mark.parametrize(
    ("precision", "host", "limit"),
    [
        ("fp32", lightning, 0.05),
        ("fp32", lightning, None),
        ("fp16", pytorch_lightning, 0.05),
        ("bf16-split", lightning, 0.05),
    ],
)
def test_it_takes_lightnings_own_steps_and_never_holds_all_gradients(precision, host, limit):
    found = []
    for release in (False, True):
        model = (Model if host is lightning else OldModel)(1.0, torch.optim.SGD)
        with watching_gradients(model) as shares:
            found.append((change(model, precision, host=host, release=release, gradient_clip_val=limit), max(shares)))
        assert model.trainer.global_step == model.lr_schedulers().last_epoch == 8
    (exact, all_held), (released, most_held) = found
    assert distance(released, exact) < (1e-5 if precision == "fp32" else 1e-2)
    assert (all_held, most_held < 0.55) == (1, True)


@pytest.mark.parametrize("precision", ["fp16", "bf16-compact"])
def test_it_resumes_exactly(precision, tmp_path):
    def fit(epochs, **options):
        model = Model()
        host = trainer(precision, release=True, gradient_clip_val=0.05, max_epochs=epochs)
        host.fit(model, batches(3), **options)
        host.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return weights(model)

    assert not torch.equal(fit(1), whole := fit(2))
    assert torch.equal(fit(2, ckpt_path=tmp_path / "1.ckpt"), whole)


class Clipping(Model):
    def configure_gradient_clipping(self, optimizer, *args, **kwargs):
        self.clip_gradients(optimizer, 0.5)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (Model, {"accumulate_grad_batches": 2}, "accumulate_grad_batches=2 needs"),
        (Model, {"callbacks": callbacks.GradientAccumulationScheduler({4: 2})}, "AccumulationScheduler needs"),
        (Model, {"callbacks": callbacks.LambdaCallback(on_after_backward=print)}, "on_after_backward needs"),
        (Model, {"gradient_clip_val": 1.0, "gradient_clip_algorithm": "value"}, "clips by the norm"),
        (Model, {"devices": 2, "strategy": "ddp"}, "before the other ranks"),
        (lambda: Model(1.0, torch.optim.LBFGS), {}, "LBFGS may not allow"),
        (Clipping, {}, r"Clipping\.configure_gradient_clipping needs"),
        (Gan, {}, "manual optimisation"),
    ],
)
def test_what_cannot_work_is_refused_before_a_step(make, options, message):
    model = make()
    start = weights(model)
    with pytest.raises(UsageError, match=message):
        change(model, "bf16-true", release=True, **options)
    assert torch.equal(weights(model), start)


def test_fabric_is_refused():
    with pytest.raises(UsageError, match="Under Fabric"):
        lightning.Fabric(accelerator="cpu", plugins=[MezzoPrecision("bf16-true", release_gradients=True)])
