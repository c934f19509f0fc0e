"""The backward kernel. A task takes one head of keys and values, and all the queries that share it.

One thread thus sums each gradient, in a fixed order, and the result is the same for any number of threads.
"""

from typing import Any

from numba import carray

from mezzo.kernels.cpu.attention import dropout, packing, prefetch, scores, vectors
from mezzo.kernels.cpu.attention.exponential import exp
from mezzo.kernels.cpu.attention.job import JOB, KEY_BLOCK, Record
from mezzo.kernels.cpu.attention.products import multiply
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, HALVES_BYTES, LANES, Value, compiled


@vectors.kernel
def backward(job_pointer: Any, task: int, scratch: int) -> None:
    job = carray(job_pointer, 1, JOB)[0]
    at = job.offsets
    batch, key_head, every_key = task // job.key_heads, task % job.key_heads, job.key.rows
    keys = scores.visible_keys(job, job.query.rows)
    key_matrix = packing.matrix(job.key, batch, key_head, 0, keys)
    packing.pack_rows(scratch + at.key_rows, key_matrix, keys)
    packing.pack_pairs(scratch + at.key_pairs, key_matrix, keys)
    packing.pack_rows(scratch + at.value_rows, packing.matrix(job.value, batch, key_head, 0, keys), keys)
    key_sums, value_sums = scratch + at.grad_key_sums, scratch + at.grad_value_sums
    packing.clear(key_sums, max(keys, every_key) * 4 * packing.round_up(job.key.columns, LANES))
    packing.clear(value_sums, max(keys, every_key) * 4 * packing.round_up(job.value.columns, LANES))
    _list_operands(job, scratch + at.wanted_lines, task + 1)
    for head in range(key_head * job.group, (key_head + 1) * job.group):
        for first_query in range(0, job.query.rows, LANES):
            _differentiate_strip(job, scratch, batch, head, first_query)
    packing.unpack(packing.matrix(job.grad_key, batch, key_head, 0, every_key), key_sums, job.scale)
    packing.unpack(packing.matrix(job.grad_value, batch, key_head, 0, every_key), value_sums, job.keep_factor)


@compiled
def _list_operands(job: Record, lines: int, batch_and_head: int) -> None:
    batch, key_head = divmod(batch_and_head, job.key_heads)
    prefetch.start_list(lines)
    for tensor in (job.key, job.value):
        prefetch.add_head(lines, tensor, batch, key_head)
    for tensor in (job.query, job.grad_output):
        prefetch.add_head(lines, tensor, batch, key_head * job.group)


@compiled
def _differentiate_strip(job: Record, scratch: int, batch: int, head: int, first_query: int) -> None:
    at = job.offsets
    queries = packing.matrix(job.query, batch, head, first_query, LANES)
    grad_output = packing.matrix(job.grad_output, batch, head, first_query, LANES)
    keys = scores.visible_keys(job, first_query + queries[2])
    packing.pack_pairs(scratch + at.query_pairs, queries, LANES)
    packing.pack_pairs(scratch + at.grad_output_pairs, grad_output, LANES)
    packing.pack_columns(scratch + at.grad_output_columns, grad_output, scratch + at.staging)

    largest = scores.fill_strip(job, scratch, batch, head, first_query, keys)
    multiply(
        (scratch + at.grad_weights, FLOATS_BYTES),
        (scratch + at.value_rows, 2 * packing.round_up(job.value.columns, LANES), 4),
        (scratch + at.grad_output_columns, FLOATS_BYTES),
        (keys, LANES, (job.value.columns + 1) // 2),
        1.0,
        False,
        scratch + at.wanted_lines,
    )
    query_hashes = dropout.hash_queries(job, batch, head, first_query)
    normaliser, mean_grad = _exponentiate(job, scratch, keys, largest, query_hashes)
    for first_key in range(0, keys, KEY_BLOCK):
        count = min(KEY_BLOCK, keys - first_key)
        _differentiate_softmax(job, scratch, first_key, count, normaliser, mean_grad, query_hashes)
        _add_gradients(job, scratch, queries[2], first_key, count)
    grad_query = packing.matrix(job.grad_query, batch, head, first_query, LANES)
    packing.unpack(grad_query, scratch + at.grad_query_sums, job.scale)


@compiled
def _exponentiate(job: Record, scratch: int, keys: int, largest: Value, query_hashes: Value) -> tuple[Value, Value]:
    """Turn scores into weights. Return 1 / their total, and the weighted mean of their gradients.

    The usual shortcut to that mean, output . grad_output, inherits the output's rounding to bf16. On peaked
    scores the mean nearly cancels the largest weight's gradient, and that rounding would swamp what is left.
    """
    strip, grad_strip = scratch + job.offsets.scores, scratch + job.offsets.grad_weights
    threshold, key_seed, keep_factor = job.drop_threshold, job.key_seed, vectors.splat(job.keep_factor)
    total = weighted_total = vectors.splat(0)
    for key in range(keys):
        offset = key * FLOATS_BYTES
        weight = exp(vectors.load(strip + offset) - largest)
        vectors.store(strip + offset, weight)
        grad_weight = vectors.load(grad_strip + offset)
        if threshold:
            grad_weight = grad_weight * keep_factor * dropout.kept(query_hashes, key_seed + key, threshold)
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
    normaliser: Value,
    mean_grad: Value,
    query_hashes: Value,
) -> None:
    """Round a block's weights, and the gradients of its scores, to bf16 operands."""
    at = job.offsets
    start = scratch + first_key * FLOATS_BYTES
    strip, grad_strip = start + at.scores, start + at.grad_weights
    weight_rows, grad_rows = scratch + at.weight_rows, scratch + at.grad_score_rows
    grad_pairs = scratch + at.grad_score_pairs
    remainder_rows, remainder_pairs = scratch + at.remainder_rows, scratch + at.remainder_pairs
    threshold, key_seed, keeps_remainder = job.drop_threshold, job.key_seed + first_key, job.keeps_remainder
    for key in range(0, keys, 2):
        source, target = key * FLOATS_BYTES, key * HALVES_BYTES
        even = vectors.load(strip + source) * normaliser
        odd = vectors.load(strip + source + FLOATS_BYTES) * normaliser
        grad_even = even * (vectors.load(grad_strip + source) - mean_grad)
        grad_odd = odd * (vectors.load(grad_strip + source + FLOATS_BYTES) - mean_grad)
        if threshold:
            even = even * dropout.kept(query_hashes, key_seed + key, threshold)
            odd = odd * dropout.kept(query_hashes, key_seed + key + 1, threshold)
        vectors.store_halves(weight_rows + target, vectors.narrow(even))
        vectors.store_halves(weight_rows + target + HALVES_BYTES, vectors.narrow(odd))
        rounded_even, rounded_odd = vectors.narrow(grad_even), vectors.narrow(grad_odd)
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
    key_bytes = 4 * packing.round_up(job.key.columns, LANES)
    value_bytes = 4 * packing.round_up(job.value.columns, LANES)
    multiply(
        (scratch + at.grad_value_sums + first_key * value_bytes, value_bytes),
        (scratch + at.weight_rows, HALVES_BYTES, 4),
        (scratch + at.grad_output_pairs, value_bytes),
        (keys, job.value.columns, (queries + 1) // 2),
        1.0,
        True,
        scratch + at.wanted_lines,
    )
    for is_remainder in range(1 + job.keeps_remainder):
        multiply(
            (scratch + at.grad_key_sums + first_key * key_bytes, key_bytes),
            (scratch + (at.remainder_rows if is_remainder else at.grad_score_rows), HALVES_BYTES, 4),
            (scratch + at.query_pairs, key_bytes),
            (keys, job.key.columns, (queries + 1) // 2),
            1.0,
            True,
            scratch + at.wanted_lines,
        )
        multiply(
            (scratch + at.grad_query_sums, key_bytes),
            (scratch + (at.remainder_pairs if is_remainder else at.grad_score_pairs), 4, FLOATS_BYTES),
            (scratch + at.key_pairs + first_key // 2 * key_bytes, key_bytes),
            (queries, job.key.columns, keys // 2),
            1.0,
            first_key > 0 or is_remainder > 0,
            scratch + at.wanted_lines,
        )
