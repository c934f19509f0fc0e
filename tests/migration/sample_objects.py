"""The objects in `release-1.pt`, which the release that had `mezzo.casting` pickled. It cannot be made again.

There it was written by `python -c "from tests.migration import sample_objects as s; s.save('release-1.pt')"`.
"""

import torch
from torch import nn

import mezzo

PRESETS = ("fp32", "tf32", "bf16", "fp16", "bf16-split", "bf16-true", "bf16-compact", "fp16-true", "fp8")
LEAN = ("bf16-split", "bf16-true", "bf16-compact")
TOKENS = torch.arange(4)


class Network(nn.Module):
    """It has a kept layer, and a kept matrix that another module multiplies by."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(4, 16)
        self.body = nn.Sequential(nn.Linear(16, 16), nn.ReLU())
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        hidden = self.encode(tokens)
        return torch.cat([self.head(hidden), hidden @ self.embedding.weight.T], dim=1)

    def encode(self, tokens):
        return self.body(self.embedding(tokens))


class Pipeline:
    def __init__(self, model):
        self.components = {"model": model}

    def __call__(self, latents):
        return latents.dtype, self.components["model"](latents)


def step(model, optimizer):
    optimizer.zero_grad()
    model(TOKENS).square().mean().backward()
    optimizer.step()


def save(path):
    torch.manual_seed(0)
    cases = {}
    for preset in PRESETS:
        rt = mezzo.Runtime(mezzo.Policy.parse(preset).replace(keep_fp32=("head", "embedding.weight")), "cpu")
        model = rt.prepare(Network())
        # Pickle meets the two in either order.
        case = {"optimizer": None} if preset == "bf16-compact" else {}
        case["model"] = model
        if preset in LEAN:
            case["optimizer"] = rt.prepare(torch.optim.AdamW(model.parameters(), lr=0.01))
            step(model, case["optimizer"])
        with torch.no_grad():
            case["outputs"] = model(TOKENS), model.encode(TOKENS)
        if preset == "bf16-split":
            case |= {"weights": rt.full_state_dict(model), "runtime": rt, "ema": rt.ema(model, 0.5)}
        cases[preset] = case
    pipeline = mezzo.Runtime("bf16-true", "cpu").prepare(Pipeline(nn.Linear(2, 2)))
    with torch.no_grad():
        cases["pipeline"] = pipeline, pipeline(torch.ones(2, dtype=torch.bfloat16))
    torch.save(cases, path)
