"""A small denoiser with two precision faults. It runs, stays finite and says nothing.

mezzo doctor examples/silent_faults.py
"""

import copy

import torch
from torch import Tensor, nn


class Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2 + 16, 16), nn.SiLU(), nn.Linear(16, 2))

    def forward(self, x: Tensor, t: Tensor) -> Tensor:
        angles = t.to(x.dtype)[:, None] * torch.logspace(0, -3, 8)
        return self.layers(torch.cat([x, angles.sin(), angles.cos()], dim=1))


torch.manual_seed(0)
model = Denoiser()
average = copy.deepcopy(model).bfloat16()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for _ in range(100):
    t, noise = torch.randint(1000, (1000,)), torch.randn(1000, 2)
    noisy = (1 + noise * t[:, None] / 1000).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.mse_loss(model(noisy, t), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.mul_(0.999).add_(weight, alpha=0.001)

print(f"loss {loss.item():.3f}")
