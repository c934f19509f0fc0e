"""The L2 norm over many tensors, in one pass. It is not finite if any element is not, so it is the finite check too."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from mezzo.kernels.operands import upload
from mezzo.kernels.triton.table import (
    ALIGNMENT,
    HEAD,
    OPTIONS,
    TILE,
    WARPS,
    find_chunk,
    launching_on,
    load,
    number_chunks,
    widen_bf16,
)

DTYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
_ROW = np.dtype([*HEAD, ("address", np.int64)])
_WORDS = tl.constexpr(_ROW.itemsize // 8)
# The norm does little with what it loads, so each thread needs several loads in flight.
_LONG_TILE = tl.constexpr(4 * TILE.value)


def run(tensors: Sequence[Tensor]) -> Tensor:
    """Of tensors on one device with no gaps in their memory. The sum's order is fixed, so a run repeats."""
    device = tensors[0].device
    by_dtype: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        by_dtype[tensor.dtype].append(tensor)
    parts = []
    for dtype, alike in by_dtype.items():
        rows = np.empty(len(alike), _ROW)
        rows["size"] = list(map(Tensor.numel, alike))
        rows["address"] = list(map(Tensor.data_ptr, alike))
        chunks = number_chunks(rows)
        parts.append(torch.empty(chunks, dtype=torch.float32, device=device))
        with launching_on(device):
            table = upload(rows.view(np.int64), device)
            norm_of_each_chunk[(chunks,)](table, len(rows), parts[-1], DTYPES[dtype], num_warps=WARPS, **OPTIONS)
    norm: Tensor = torch.linalg.vector_norm(parts[0] if len(parts) == 1 else torch.cat(parts))
    return norm


@triton.jit(do_not_specialize=["count"])
def norm_of_each_chunk(table: tl.tensor, count: tl.tensor, norms: tl.tensor, DTYPE: tl.constexpr) -> None:
    row, start, size = find_chunk(table, count, _WORDS)
    address = tl.load(row + 2)
    whole = tl.where(address % ALIGNMENT == 0, size - size % _LONG_TILE, 0)
    squares = tl.zeros([_LONG_TILE], tl.float32)
    offset = 0
    while offset < whole:
        squares += _squares(address, start + offset, tl.arange(0, _LONG_TILE), None, DTYPE)
        offset += _LONG_TILE
    others = tl.zeros([TILE], tl.float32)
    places = tl.arange(0, TILE)
    while offset < size:
        others += _squares(address, start + offset, places, places < size - offset, DTYPE)
        offset += TILE
    tl.store(norms + tl.program_id(0), tl.sqrt_rn(tl.sum(squares) + tl.sum(others)))


@triton.jit
def _squares(
    address: tl.tensor, start: tl.tensor, places: tl.tensor, mask: tl.tensor | None, DTYPE: tl.constexpr
) -> tl.tensor:
    if DTYPE == "bf16":
        values = widen_bf16(load(address, start, places, mask, tl.int16))
    elif DTYPE == "fp16":
        values = load(address, start, places, mask, tl.float16).to(tl.float32)
    else:
        values = load(address, start, places, mask, tl.float32)
    return values * values
