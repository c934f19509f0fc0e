"""Tiny LightningModules, and a quiet Trainer for them."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mezzo.integrations.lightning import MezzoPrecision

QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}


def batches(count=8):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(8 * count, 16, generator=generator)
    return DataLoader(TensorDataset(x, x.roll(1, 1).tanh() + 0.5), batch_size=8)


def network(seed=0):
    """Its weights are bf16 numbers, so that a run's whole change is that of its steps."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)).bfloat16().float()


class Regression:
    """Mix it with either package's LightningModule."""

    def __init__(self, rate=1e-3, optimizer=torch.optim.AdamW):
        super().__init__()
        self.net = network()
        self.rate = rate
        self.optimizer_class = optimizer

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        return F.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", F.mse_loss(self(batch[0]), batch[1]))

    test_step = validation_step

    def predict_step(self, batch, index):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.net.parameters(), lr=self.rate)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Model(Regression, lightning.LightningModule):
    pass


class Gan(lightning.LightningModule):
    """Two optimisers in manual optimisation, each of which adds up two passes."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = network(0)
        self.critic = network(1)

    def training_step(self, batch, index):
        for optimizer, sign in zip(self.optimizers(), (1, -1), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            for noise, real in zip(batch[0].chunk(2), batch[1].chunk(2), strict=True):
                self.manual_backward(F.softplus(sign * (self.critic(real) - self.critic(self.generator(noise)))).mean())
            self.clip_gradients(optimizer, 0.01, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=2.0, momentum=0.5) for part in (self.generator, self.critic)]


class OwnSgd(torch.optim.Optimizer):
    """An optimiser from outside PyTorch."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self, closure=None):
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.sub_(parameter.grad, alpha=group["lr"])
        return loss


def trainer(precision=None, host=lightning, plugins=(), release=False, **options):
    plugins = [*plugins, *([MezzoPrecision(precision, release_gradients=release)] if precision else [])]
    defaults = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_checkpointing": False}
    return host.Trainer(plugins=plugins, **QUIET | defaults | options)


def weights(model):
    return torch.cat([parameter.detach().double().cpu().flatten() for parameter in model.parameters()])


def change(model, precision=None, count=8, **options):
    start = weights(model)
    trainer(precision, **options).fit(model, batches(count))
    return weights(model) - start


def share(low, exact):
    """The part of fp32's change that a run has made."""
    return float(low @ exact / (exact @ exact))


def distance(low, exact):
    return float((low - exact).norm() / exact.norm())
