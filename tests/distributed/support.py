"""A small model with the awkward parts of real ones, and a script that trains it on any number of ranks."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime
from mezzo.distributed import ddp
from tests.support import TRAINING_PRESETS, flat, relative_error, tiny_policy

STRATEGIES = ("ddp", "fsdp")
ALL_PRESETS = (*TRAINING_PRESETS, "fp8")
VOCABULARY, WIDTH = 23, 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class Network(nn.Module):
    """Tied, frozen, unused and scalar parameters, and one with fewer rows than there are ranks."""

    reentrant = None

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.offset, self.temperature = nn.Parameter(torch.empty(1, WIDTH)), nn.Parameter(torch.empty(()))
        self.frozen, self.unused = nn.Linear(WIDTH, WIDTH).requires_grad_(False), nn.Linear(3, 3)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.tokens.weight
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.offset)
        nn.init.constant_(self.temperature, 0.25)

    def features(self, tokens):
        x = self.frozen(self.tokens(tokens))
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, tokens):
        x = self.frozen(self.tokens(tokens)) + self.offset
        for block in self.blocks:
            x = block(x) if self.reentrant is None else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x) * self.temperature


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, weight_decay=0.1)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


class Job:
    def __init__(
        self, strategy, precision="fp32", keep=(), build=Network, stepper=adamw, seed=0, ema=False, **updating
    ):
        ddp._BUCKET_BYTES = 2000  # So that this small model, too, sends during backward.
        self.rt = rt = Runtime(tiny_policy(precision, keep), "cpu", strategy)
        torch.manual_seed(seed + rt.rank)  # Rank 0's weights must win.
        model = build()
        optimizer = stepper(model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.model, self.optimizer = rt.prepare(model, optimizer)
        self.ema = rt.ema(model, 0.5) if ema else None
        self.update = rt.updater(optimizer, scheduler=self.scheduler, ema=self.ema, **updating)

    def loss(self, number, sizes):
        """Rank r gets `sizes[r]` items of a batch. One process gets them all."""
        tokens = torch.randint(VOCABULARY, (sum(sizes),), generator=torch.Generator().manual_seed(number))
        tokens = tokens.split(sizes)[self.rt.rank] if self.rt.world_size > 1 else tokens
        with self.rt.autocast():
            return F.cross_entropy(self.model(tokens), (3 * tokens + 1) % VOCABULARY), len(tokens)

    def feed(self, batches, first=0):
        return [self.update(*self.loss(number, sizes)) for number, sizes in enumerate(batches, first)]

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "update": self.update}

    def weights(self):
        return self.rt.full_state_dict(self.model)


def train(strategy, batches, **options):
    job = Job(strategy, **options)
    before = job.weights()
    steps = [*job.feed(batches), job.update.flush()]
    return before, job.weights(), steps


def change_error(run, reference):
    moves = (flat(after.values()).double() - flat(before.values()).double() for before, after, _ in (run, reference))
    return relative_error(*moves)


def assert_identical(*states):
    for other in states[1:]:
        torch.testing.assert_close(other, states[0], rtol=0, atol=0)
