"""A model with each kind of packed weight. `python -m tests.checkpoint.packed_run FOLDER` writes its checkpoint."""

import sys

import torch
from torch import nn

from mezzo import Runtime
from mezzo.engine.frozen.tensor import PackedWeight

TOKENS = torch.arange(6)[None]


class Transposed(nn.Module):
    """As GPT-2's layers are."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.nf = outputs
        self.weight = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(36, 40)
        self.up = nn.Linear(40, 16)
        self.filters = nn.Conv1d(16, 33, 3, padding=1)
        self.down = Transposed(33, 40)
        self.kept = nn.Linear(40, 40)
        self.head = nn.Linear(40, 36, bias=False)
        self.head.weight = self.table.weight
        self.register_buffer("offset", torch.randn(36))

    def forward(self, tokens):
        x = self.filters(self.up(self.table(tokens)).mT).mT
        return self.head(self.kept(self.down(x))) + self.offset


def network(seed=0):
    torch.manual_seed(seed)
    return Network()


def assert_same_weights(model, other):
    """To the bit, and in the same formats."""
    for (name, one), (_, two) in zip(model.named_parameters(), other.named_parameters(), strict=True):
        assert (type(one), one.dtype) == (type(two), two.dtype), name
        if isinstance(one, PackedWeight):
            assert torch.equal(one.codes, two.codes), name
            assert torch.equal(one.scales, two.scales), name
    rt = Runtime("fp32", "cpu")
    torch.testing.assert_close(rt.full_state_dict(model), rt.full_state_dict(other), atol=0, rtol=0)


if __name__ == "__main__":
    rt = Runtime("int4", "cpu")
    model = rt.prepare(network())
    rt.save(sys.argv[1], model=model, values=rt.full_state_dict(model))
