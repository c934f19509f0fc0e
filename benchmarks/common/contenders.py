"""Ways to train one model with AdamW on a CPU: plain PyTorch, the low-precision peers, and mezzo's presets."""

import argparse
import dataclasses
from collections.abc import Callable

import torch
from torch.optim.lr_scheduler import LambdaLR

import mezzo


def torch_adamw(groups):
    return torch.optim.AdamW(groups, fused=True)


def torchao_stochastic(groups):
    from torchao.optim import _AdamW

    return _AdamW(groups, bf16_stochastic_round=True)


def torchao_8bit(groups):
    from torchao.optim import AdamW8bit

    return AdamW8bit(groups, bf16_stochastic_round=True)


def torchao_4bit(groups):
    from torchao.optim import AdamW4bit

    return AdamW4bit(groups, bf16_stochastic_round=True)


def optimi_kahan(groups):
    from optimi import AdamW

    # It takes these from its arguments alone, and ignores a group's `betas`.
    return AdamW(groups, lr=groups[0]["lr"], betas=groups[0]["betas"], kahan_sum=True)


@dataclasses.dataclass(frozen=True)
class Peer:
    adamw: Callable
    weights: torch.dtype = torch.bfloat16
    autocast: bool = False


PEERS = {
    "fp32": Peer(torch_adamw, torch.float32),
    "autocast": Peer(torch_adamw, torch.float32, autocast=True),
    "plain-bf16": Peer(torch_adamw),
    "torchao-sr": Peer(torchao_stochastic),
    "torchao-8bit": Peer(torchao_8bit),
    "torchao-4bit": Peer(torchao_4bit),
    "optimi-kahan": Peer(optimi_kahan),
}
PRESETS = ("bf16", "bf16-split", "bf16-true", "bf16-compact", "bf16-minimal")


class PeerTraining:
    """The loop that one would write by hand, with the loss in fp32."""

    def __init__(self, peer, model, adamw, clip_norm, rate_factor):
        self.peer, self.model, self.clip_norm = peer, model.to(peer.weights), clip_norm
        settings = ("params", "lr", "betas", "eps", "weight_decay")
        self.optimizer = peer.adamw([{key: group[key] for key in settings} for group in adamw.param_groups])
        self.scheduler = LambdaLR(self.optimizer, rate_factor)

    def forward(self, inputs):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.peer.autocast):
            return self.model(inputs.to(self.peer.weights) if inputs.is_floating_point() else inputs).float()

    def step(self, loss_of, *batch):
        loss_of(self.forward, *batch).backward()
        if self.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.clip_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def weights(self):
        return {name: tensor.float() for name, tensor in self.model.state_dict().items()}


class PresetTraining:
    def __init__(self, precision, model, adamw, clip_norm, rate_factor):
        self.rt = mezzo.Runtime(precision, device="cpu")
        self.model, optimizer = self.rt.prepare(model, adamw)
        self.update = self.rt.updater(optimizer, clip_norm=clip_norm, scheduler=LambdaLR(optimizer, rate_factor))

    def step(self, loss_of, *batch):
        with self.rt.autocast():
            loss = loss_of(self.model, *batch)
        self.update(loss)

    def weights(self):
        return self.rt.full_state_dict(self.model, torch.float32)


def set_up(name, model, adamw, clip_norm=None, rate_factor=lambda step: 1.0):
    """Train `model`, which maps one tensor to another, with the groups and settings of the unused `adamw`.

    The result's `step(loss_of, *batch)` descends `loss_of(model, *batch)`, and `weights()` is an fp32 state dict.
    """
    if name in PEERS:
        return PeerTraining(PEERS[name], model, adamw, clip_norm, rate_factor)
    return PresetTraining(name, model, adamw, clip_norm, rate_factor)


def argument_parser(description, presets=PRESETS):
    def contender(name):
        try:
            if name not in PEERS:
                mezzo.Policy.parse(name)
        except mezzo.MezzoError as error:
            raise argparse.ArgumentTypeError(f"{error} The peers are {', '.join(PEERS)}.") from None
        return name

    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--contenders",
        nargs="+",
        type=contender,
        default=[*PEERS, *presets],
        metavar="NAME",
        help=f"any of mezzo's precisions, or of the peers: {', '.join(PEERS)}\n"
        "fp32 is plain PyTorch, and float32 is mezzo's preset",
    )
    return parser


def print_rows(header, names, row_of):
    """Print `row_of(name)` as each finishes. fp32 goes first, since the others are measured against it."""
    width = max(14, *map(len, names))
    print(f"{'':{width}}{header}", flush=True)
    for name in sorted(names, key=lambda name: name != "fp32"):
        try:
            row = row_of(name)
        except Exception as error:
            if name not in PEERS or name == "fp32":
                raise
            reason = str(error).strip().partition("\n")[0]
            row = f"  failed on this CPU: {type(error).__name__}: {reason}"
        print(f"{name:{width}}{row}", flush=True)
