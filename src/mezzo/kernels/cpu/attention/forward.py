"""The forward kernel, and the scores that backward recomputes in the same way.

A *strip* holds the fp32 scores between 32 queries and every key that they see. It has one vector per key and one lane
per query, so softmax never has to sum across lanes.
"""

import math
from typing import Any

import numpy as np
from numba import carray

from mezzo.kernels.cpu.attention import layout, vectors
from mezzo.kernels.cpu.attention.layout import JOB, KEY_BLOCK, Record
from mezzo.kernels.cpu.attention.matmul import TILE_ROWS, clear_queue, enqueue, matmul
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, Vector, compiled, exp
from mezzo.kernels.cpu.simd import LANES

_LOWEST = np.finfo(np.float32).min


@vectors.kernel
def forward(job_pointer: Any, task: int, scratch: int) -> None:
    """A task takes one head of keys and values, and a part of the queries that share it."""
    job = carray(job_pointer, 1, JOB)[0]
    at = job.offsets
    part = task % job.parts
    key_head = task // job.parts % job.key_heads
    batch = task // job.parts // job.key_heads
    keys = visible_keys(job, job.query.rows)
    layout.pack_rows(scratch + at.key_rows, layout.matrix(job.key, batch, key_head, 0, keys), keys)
    layout.pack_pairs(scratch + at.value_pairs, layout.matrix(job.value, batch, key_head, 0, keys), keys)
    _queue_operands(job, scratch + at.prefetch_queue, (task + 1) // job.parts)
    strips = (job.query.rows + LANES - 1) // LANES
    # Parts take turns, since under a causal mask the later queries are more work.
    for strip in range(part, job.group * strips, job.parts):
        _attend_strip(job, scratch, batch, key_head * job.group + strip // strips, strip % strips * LANES)


@compiled
def _queue_operands(job: Record, queue: int, batch_and_head: int) -> None:
    batch, key_head = divmod(batch_and_head, job.key_heads)
    clear_queue(queue)
    for tensor in (job.key, job.value):
        enqueue(queue, tensor, batch, key_head)
    for tensor in (job.query, job.output):
        enqueue(queue, tensor, batch, key_head * job.group)


@compiled
def hash_queries(job: Record, batch: int, head: int, first_query: int) -> Vector:
    position = (batch * job.key_heads * job.group + head) * job.query.rows + first_query
    return vectors.hash_from(job.query_seed + position)


@compiled
def _attend_strip(job: Record, scratch: int, batch: int, head: int, first_query: int) -> None:
    at = job.offsets
    address, stride, queries, columns = layout.matrix(job.output, batch, head, first_query, LANES)
    keys = visible_keys(job, first_query + queries)
    largest = fill_strip(job, scratch, batch, head, first_query, keys)

    strip = scratch + at.scores
    weight_pairs = scratch + at.weight_pairs
    sums = scratch + at.output_sums
    row_bytes = 4 * layout.round_up(columns, LANES)
    threshold = job.drop_threshold
    key_seed = job.key_seed
    query_hashes = hash_queries(job, batch, head, first_query)
    total = vectors.splat(0)
    for first_key in range(0, keys, KEY_BLOCK):
        pairs = min(KEY_BLOCK, keys - first_key) // 2
        for pair in range(pairs):
            key = first_key + 2 * pair
            even = exp(vectors.load(strip + key * FLOATS_BYTES) - largest)
            odd = exp(vectors.load(strip + (key + 1) * FLOATS_BYTES) - largest)
            total = total + (even + odd)
            if threshold:
                even = even * vectors.kept(query_hashes, key_seed + key, threshold)
                odd = odd * vectors.kept(query_hashes, key_seed + key + 1, threshold)
            # Dividing by the total comes last, so the largest weight is 1 here, and is not rounded.
            vectors.store_pairs(weight_pairs + pair * FLOATS_BYTES, vectors.narrow(even), vectors.narrow(odd))
        matmul(
            (sums, row_bytes),
            (weight_pairs, 4, FLOATS_BYTES),
            (scratch + at.value_pairs + first_key // 2 * row_bytes, row_bytes),
            (queries, columns, pairs),
            1.0,
            first_key > 0,
            scratch + at.prefetch_queue,
        )

    factors = scratch + at.staging
    vectors.store(factors, vectors.reciprocal_or_zero(total) * vectors.splat(job.keep_factor))
    for query in range(queries):
        row = (address + query * stride, stride, 1, columns)
        layout.unpack(row, sums + query * row_bytes, vectors.load_scalar(factors + 4 * query))


@compiled
def visible_keys(job: Record, last_query: int) -> int:
    """How many keys matter to the queries before `last_query`, padded to whole tiles."""
    return layout.round_up(min(job.key.rows, last_query) if job.is_causal else job.key.rows, TILE_ROWS)


@compiled
def fill_strip(job: Record, scratch: int, batch: int, head: int, first_query: int, keys: int) -> Vector:
    """Score the queries against the packed keys, and return each query's largest score."""
    at = job.offsets
    strip = scratch + at.scores
    query_columns = scratch + at.query_columns
    queries = layout.matrix(job.query, batch, head, first_query, LANES)
    layout.pack_columns(query_columns, queries, scratch + at.staging)
    is_masked = job.mask_item_bytes != 0
    if is_masked:
        mask = layout.matrix(job.mask, batch, head, first_query, LANES)
        _copy_mask(strip, mask, job.mask.column_stride, job.mask_item_bytes, scratch + at.staging)
    matmul(
        (strip, FLOATS_BYTES),
        (scratch + at.key_rows, 2 * layout.round_up(job.key.columns, LANES), 4),
        (query_columns, FLOATS_BYTES),
        (keys, LANES, (job.key.columns + 1) // 2),
        job.scale,
        is_masked,
        scratch + at.prefetch_queue,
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
def _copy_mask(strip: int, mask: layout.Matrix, key_stride: int, item_bytes: int, staging: int) -> None:
    """Write the mask into the strip, as numbers to add to the scores."""
    address, query_stride, queries, keys = mask
    for first_key in range(0, keys, LANES):
        count = min(LANES, keys - first_key)
        start = address + first_key * key_stride
        target = strip + first_key * FLOATS_BYTES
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
            layout.transpose(target, staging, LANES)
        else:
            for key in range(count):
                vectors.store(target + key * FLOATS_BYTES, vectors.splat(vectors.load_scalar(staging + 4 * key)))


@compiled
def _load_mask(address: int, count: int, item_bytes: int) -> Vector:
    if item_bytes == 1:
        return vectors.load_first_flags(address, count)
    if item_bytes == 2:
        return vectors.widen(vectors.load_first_halves(address, count))
    return vectors.load_first_floats(address, count)
