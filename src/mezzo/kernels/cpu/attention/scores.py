"""The strip of fp32 scores between 32 queries and every key that they see.

A strip has one vector per key and one lane per query, so softmax never has to sum across lanes.
"""

import math

import numpy as np

from mezzo.kernels.cpu.attention import packing, vectors
from mezzo.kernels.cpu.attention.job import Record
from mezzo.kernels.cpu.attention.products import TILE_ROWS, multiply
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, LANES, Value, compiled

_LOWEST = np.finfo(np.float32).min


@compiled
def visible_keys(job: Record, last_query: int) -> int:
    """How many keys matter to the queries before `last_query`, padded to whole tiles."""
    return packing.round_up(min(job.key.rows, last_query) if job.is_causal else job.key.rows, TILE_ROWS)


@compiled
def fill_strip(job: Record, scratch: int, batch: int, head: int, first_query: int, keys: int) -> Value:
    """Score the queries against the packed keys, and return each query's largest score."""
    at = job.offsets
    strip, query_columns = scratch + at.scores, scratch + at.query_columns
    queries = packing.matrix(job.query, batch, head, first_query, LANES)
    packing.pack_columns(query_columns, queries, scratch + at.staging)
    is_masked = job.mask_item_bytes != 0
    if is_masked:
        mask = packing.matrix(job.mask, batch, head, first_query, LANES)
        _copy_mask(strip, mask, job.mask.column_stride, job.mask_item_bytes, scratch + at.staging)
    multiply(
        (strip, FLOATS_BYTES),
        (scratch + at.key_rows, 2 * packing.round_up(job.key.columns, LANES), 4),
        (query_columns, FLOATS_BYTES),
        (keys, LANES, (job.key.columns + 1) // 2),
        job.scale,
        is_masked,
        scratch + at.wanted_lines,
    )
    for key in range(job.key.rows, keys):
        vectors.store(strip + key * FLOATS_BYTES, vectors.splat(-math.inf))
    if job.is_causal:
        for key in range(first_query, keys):
            address = strip + key * FLOATS_BYTES
            vectors.store(address, vectors.hide_first(vectors.load(address), key - first_query))
    # From a finite start, a query that sees no key gets weights of exp(-inf) = 0 instead of NaN.
    even = odd = vectors.splat(_LOWEST)
    for address in range(strip, strip + keys * FLOATS_BYTES, 2 * FLOATS_BYTES):
        even = vectors.maximum(vectors.load(address), even)
        odd = vectors.maximum(vectors.load(address + FLOATS_BYTES), odd)
    return vectors.maximum(even, odd)


@compiled
def _copy_mask(strip: int, mask: packing.Matrix, key_stride: int, item_bytes: int, staging: int) -> None:
    """Write the mask into the strip, as numbers to add to the scores."""
    address, query_stride, queries, keys = mask
    for first_key in range(0, keys, LANES):
        count = min(LANES, keys - first_key)
        start, target = address + first_key * key_stride, strip + first_key * FLOATS_BYTES
        for query in range(LANES if query_stride else 1):
            # Lanes past the last query repeat it.
            source = start + min(query, queries - 1) * query_stride
            row = staging + query * FLOATS_BYTES
            if key_stride == item_bytes:
                vectors.store(row, _load_mask(source, count, item_bytes))
            else:
                # Each store sets one key, and spills into the later ones, which are set after it.
                for key in range(count):
                    vectors.store(row + 4 * key, _load_mask(source + key * key_stride, min(count, 1), item_bytes))
        if query_stride:
            packing.transpose(target, staging, LANES)
        else:
            for key in range(count):
                vectors.store(target + key * FLOATS_BYTES, vectors.splat(vectors.load_scalar(staging + 4 * key)))


@compiled
def _load_mask(address: int, count: int, item_bytes: int) -> Value:
    if item_bytes == 1:
        return vectors.load_first_flags(address, count)
    if item_bytes == 2:
        return vectors.widen(vectors.load_first_halves(address, count))
    return vectors.load_first_floats(address, count)
