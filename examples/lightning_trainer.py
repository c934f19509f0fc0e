"""Fine-tune one small model with Lightning's Trainer: in fp32, in Lightning's own bf16-true, and in mezzo's.

python examples/lightning_trainer.py

At a fine-tuning rate, most updates are too small for a bf16 weight. Lightning rounds them away, and mezzo keeps them.
"""

import argparse
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from mezzo.integrations.lightning import MezzoPrecision


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        features, labels = batch
        return F.cross_entropy(self.net(features), labels)

    def validation_step(self, batch: list[Tensor]) -> None:
        features, labels = batch
        self.log("loss", F.cross_entropy(self.net(features).float(), labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-5)


def gain(steps: int, **precision: Any) -> float:
    """How far the held-out loss falls."""
    torch.manual_seed(0)
    features = torch.randn(4096 + 1024, 32)
    labels = features[:, :10].argmax(1)
    train = DataLoader(TensorDataset(features[:4096], labels[:4096]), batch_size=64, shuffle=True)
    held_out = DataLoader(TensorDataset(features[4096:], labels[4096:]), batch_size=1024)

    model = Classifier()
    trainer = lightning.Trainer(
        max_steps=steps,
        devices=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **precision,
    )
    before = trainer.validate(model, held_out, verbose=False)[0]["loss"]
    trainer.fit(model, train)
    return before - trainer.validate(model, held_out, verbose=False)[0]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    steps = parser.parse_args().steps
    gains = {
        "fp32": gain(steps),
        "Lightning's bf16-true": gain(steps, precision="bf16-true"),
        "mezzo's bf16-true": gain(steps, plugins=[MezzoPrecision("bf16-true")]),
    }
    for name, value in gains.items():
        print(f"{name:<24}the loss fell by {value:.4f}")


if __name__ == "__main__":
    main()
