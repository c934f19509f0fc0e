"""The backward kernel. A task takes one head of keys and values, and all the queries that share it.

One thread thus sums each gradient, in a fixed order, and the result is the same for any number of threads.
"""

from typing import Any

from numba import carray

from mezzo.kernels.cpu.attention import layout, vectors
from mezzo.kernels.cpu.attention.forward import fill_strip, hash_queries, visible_keys
from mezzo.kernels.cpu.attention.layout import JOB, KEY_BLOCK, Record
from mezzo.kernels.cpu.attention.matmul import clear_queue, enqueue, matmul
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, HALVES_BYTES, Vector, compiled, exp
from mezzo.kernels.cpu.simd import LANES


@vectors.kernel
def backward(job_pointer: Any, task: int, scratch: int) -> None:
    job = carray(job_pointer, 1, JOB)[0]
    at = job.offsets
    batch = task // job.key_heads
    key_head = task % job.key_heads
    every_key = job.key.rows
    keys = visible_keys(job, job.query.rows)
    key_matrix = layout.matrix(job.key, batch, key_head, 0, keys)
    layout.pack_rows(scratch + at.key_rows, key_matrix, keys)
    layout.pack_pairs(scratch + at.key_pairs, key_matrix, keys)
    layout.pack_rows(scratch + at.value_rows, layout.matrix(job.value, batch, key_head, 0, keys), keys)
    key_sums = scratch + at.grad_key_sums
    value_sums = scratch + at.grad_value_sums
    layout.clear(key_sums, max(keys, every_key) * 4 * layout.round_up(job.key.columns, LANES))
    layout.clear(value_sums, max(keys, every_key) * 4 * layout.round_up(job.value.columns, LANES))
    _queue_operands(job, scratch + at.prefetch_queue, task + 1)
    for head in range(key_head * job.group, (key_head + 1) * job.group):
        for first_query in range(0, job.query.rows, LANES):
            _differentiate_strip(job, scratch, batch, head, first_query)
    layout.unpack(layout.matrix(job.grad_key, batch, key_head, 0, every_key), key_sums, job.scale)
    layout.unpack(layout.matrix(job.grad_value, batch, key_head, 0, every_key), value_sums, job.keep_factor)


@compiled
def _queue_operands(job: Record, queue: int, batch_and_head: int) -> None:
    batch, key_head = divmod(batch_and_head, job.key_heads)
    clear_queue(queue)
    for tensor in (job.key, job.value):
        enqueue(queue, tensor, batch, key_head)
    for tensor in (job.query, job.grad_output):
        enqueue(queue, tensor, batch, key_head * job.group)


@compiled
def _differentiate_strip(job: Record, scratch: int, batch: int, head: int, first_query: int) -> None:
    at = job.offsets
    queries = layout.matrix(job.query, batch, head, first_query, LANES)
    grad_output = layout.matrix(job.grad_output, batch, head, first_query, LANES)
    keys = visible_keys(job, first_query + queries[2])
    layout.pack_pairs(scratch + at.query_pairs, queries, LANES)
    layout.pack_pairs(scratch + at.grad_output_pairs, grad_output, LANES)
    layout.pack_columns(scratch + at.grad_output_columns, grad_output, scratch + at.staging)

    largest = fill_strip(job, scratch, batch, head, first_query, keys)
    matmul(
        (scratch + at.grad_weights, FLOATS_BYTES),
        (scratch + at.value_rows, 2 * layout.round_up(job.value.columns, LANES), 4),
        (scratch + at.grad_output_columns, FLOATS_BYTES),
        (keys, LANES, (job.value.columns + 1) // 2),
        1.0,
        False,
        scratch + at.prefetch_queue,
    )
    query_hashes = hash_queries(job, batch, head, first_query)
    normaliser, mean_grad = _exponentiate(job, scratch, keys, largest, query_hashes)
    for first_key in range(0, keys, KEY_BLOCK):
        count = min(KEY_BLOCK, keys - first_key)
        _differentiate_softmax(job, scratch, first_key, count, normaliser, mean_grad, query_hashes)
        _add_gradients(job, scratch, queries[2], first_key, count)
    grad_query = layout.matrix(job.grad_query, batch, head, first_query, LANES)
    layout.unpack(grad_query, scratch + at.grad_query_sums, job.scale)


@compiled
def _exponentiate(job: Record, scratch: int, keys: int, largest: Vector, query_hashes: Vector) -> tuple[Vector, Vector]:
    """Turn scores into weights. Return 1 / their total, and the weighted mean of their gradients.

    The usual shortcut to that mean, output . grad_output, inherits the output's rounding to bf16. On peaked
    scores the mean nearly cancels the largest weight's gradient, and that rounding would swamp what is left.
    """
    strip = scratch + job.offsets.scores
    grad_strip = scratch + job.offsets.grad_weights
    threshold = job.drop_threshold
    key_seed = job.key_seed
    keep_factor = vectors.splat(job.keep_factor)
    total = weighted_total = vectors.splat(0)
    for key in range(keys):
        offset = key * FLOATS_BYTES
        weight = exp(vectors.load(strip + offset) - largest)
        vectors.store(strip + offset, weight)
        grad_weight = vectors.load(grad_strip + offset)
        if threshold:
            grad_weight = grad_weight * keep_factor * vectors.kept(query_hashes, key_seed + key, threshold)
            vectors.store(grad_strip + offset, grad_weight)
        total = total + weight
        weighted_total = weighted_total + weight * grad_weight
    normaliser = vectors.reciprocal_or_zero(total)
    return normaliser, weighted_total * normaliser


@compiled
def _differentiate_softmax(
    job: Record,
    scratch: int,
    first_key: int,
    keys: int,
    normaliser: Vector,
    mean_grad: Vector,
    query_hashes: Vector,
) -> None:
    """Round a block's weights, and the gradients of its scores, to bf16 operands."""
    at = job.offsets
    start = scratch + first_key * FLOATS_BYTES
    strip = start + at.scores
    grad_strip = start + at.grad_weights
    weight_rows = scratch + at.weight_rows
    grad_rows = scratch + at.grad_score_rows
    grad_pairs = scratch + at.grad_score_pairs
    remainder_rows = scratch + at.remainder_rows
    remainder_pairs = scratch + at.remainder_pairs
    threshold = job.drop_threshold
    key_seed = job.key_seed + first_key
    keeps_remainder = job.keeps_remainder
    for key in range(0, keys, 2):
        source = key * FLOATS_BYTES
        target = key * HALVES_BYTES
        even = vectors.load(strip + source) * normaliser
        odd = vectors.load(strip + source + FLOATS_BYTES) * normaliser
        grad_even = even * (vectors.load(grad_strip + source) - mean_grad)
        grad_odd = odd * (vectors.load(grad_strip + source + FLOATS_BYTES) - mean_grad)
        if threshold:
            even = even * vectors.kept(query_hashes, key_seed + key, threshold)
            odd = odd * vectors.kept(query_hashes, key_seed + key + 1, threshold)
        vectors.store_halves(weight_rows + target, vectors.narrow(even))
        vectors.store_halves(weight_rows + target + HALVES_BYTES, vectors.narrow(odd))
        rounded_even = vectors.narrow(grad_even)
        rounded_odd = vectors.narrow(grad_odd)
        vectors.store_halves(grad_rows + target, rounded_even)
        vectors.store_halves(grad_rows + target + HALVES_BYTES, rounded_odd)
        vectors.store_pairs(grad_pairs + target, rounded_even, rounded_odd)
        if keeps_remainder:
            # A query's score gradients sum to zero, which cancels whatever the keys have in common. Once
            # rounded they do not, so matching PyTorch's fp32 route takes the part that was rounded off.
            remainder_even = vectors.narrow(grad_even - vectors.widen(rounded_even))
            remainder_odd = vectors.narrow(grad_odd - vectors.widen(rounded_odd))
            vectors.store_halves(remainder_rows + target, remainder_even)
            vectors.store_halves(remainder_rows + target + HALVES_BYTES, remainder_odd)
            vectors.store_pairs(remainder_pairs + target, remainder_even, remainder_odd)


@compiled
def _add_gradients(job: Record, scratch: int, queries: int, first_key: int, keys: int) -> None:
    at = job.offsets
    key_bytes = 4 * layout.round_up(job.key.columns, LANES)
    value_bytes = 4 * layout.round_up(job.value.columns, LANES)
    matmul(
        (scratch + at.grad_value_sums + first_key * value_bytes, value_bytes),
        (scratch + at.weight_rows, HALVES_BYTES, 4),
        (scratch + at.grad_output_pairs, value_bytes),
        (keys, job.value.columns, (queries + 1) // 2),
        1.0,
        True,
        scratch + at.prefetch_queue,
    )
    for is_remainder in range(1 + job.keeps_remainder):
        matmul(
            (scratch + at.grad_key_sums + first_key * key_bytes, key_bytes),
            (scratch + (at.remainder_rows if is_remainder else at.grad_score_rows), HALVES_BYTES, 4),
            (scratch + at.query_pairs, key_bytes),
            (keys, job.key.columns, (queries + 1) // 2),
            1.0,
            True,
            scratch + at.prefetch_queue,
        )
        matmul(
            (scratch + at.grad_query_sums, key_bytes),
            (scratch + (at.remainder_pairs if is_remainder else at.grad_score_pairs), 4, FLOATS_BYTES),
            (scratch + at.key_pairs + first_key // 2 * key_bytes, key_bytes),
            (queries, job.key.columns, keys // 2),
            1.0,
            first_key > 0 or is_remainder > 0,
            scratch + at.prefetch_queue,
        )
