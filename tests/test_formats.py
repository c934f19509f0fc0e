"""The formats as values. `kernels/test_steps_formats.py` tests their rounding, through each kernel."""

import numpy as np
import pytest
import torch

from mezzo import formats
from mezzo.formats import Format, Part
from mezzo.kernels import steps
from mezzo.kernels.steps import batched, plain
from mezzo.kernels.steps.work import Variant, Work

KEY = steps.Key(1, 2, 3)
STORED_BY_KERNEL = {
    formats.FP32: lambda values: [values],
    formats.BF16: lambda values: [steps.round_stochastically(values, KEY, 0)],
    formats.SPLIT: steps.split,
    formats.SIGNED: lambda values: steps.pack(values, True, KEY, 0).parts,
    formats.UNSIGNED: lambda values: steps.pack(values, False, KEY, 0).parts,
}


@pytest.mark.parametrize("stored", STORED_BY_KERNEL, ids=lambda stored: stored.name)
@pytest.mark.parametrize("size", [1, 128, 129])
def test_a_format_counts_decodes_and_encodes_what_the_kernel_stores(stored, size):
    values = torch.rand(size) + 1
    parts = STORED_BY_KERNEL[stored](values)
    assert stored.nbytes(size) == sum(part.nbytes for part in parts)
    decoded = stored.decode(*parts)
    torch.testing.assert_close(decoded, values, rtol=2**-6 if stored.is_stochastic else 0, atol=0)
    noise = [torch.randint(2**16, (size,), dtype=torch.int32)] if stored.is_stochastic else []
    assert torch.equal(stored.decode(*stored.encode(decoded, *noise)), decoded)


@pytest.mark.parametrize("run", [plain.run, batched.run], ids=["reference", "batched"])
def test_plain_pytorch_runs_a_new_format_with_two_values_to_a_byte(run):
    nibbles = Format(
        "nibbles",
        (Part(torch.uint8, span=2),),
        encode=lambda values: (values[::2].int() | values[1::2].int() << 4,),
        decode=lambda codes: torch.stack([codes & 15, codes >> 4], dim=1).flatten().float(),
    )
    codes = torch.zeros(nibbles.nbytes(4), dtype=torch.uint8)
    tensors = [torch.tensor([1.0, 2, 3, 15]), codes]
    seeds = np.zeros((1, 1, 2), np.int32)
    run(Work(Variant("copy", (formats.FP32, nibbles)), [tensors], seeds, np.empty((1, 0), np.float32)))
    assert codes.tolist() == [0x21, 0xF3]
