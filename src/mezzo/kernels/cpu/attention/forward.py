"""The forward kernel. A task takes one head of keys and values, and a part of the queries that share it."""

from typing import Any

from numba import carray

from mezzo.kernels.cpu.attention import dropout, packing, prefetch, scores, vectors
from mezzo.kernels.cpu.attention.exponential import exp
from mezzo.kernels.cpu.attention.job import JOB, KEY_BLOCK, Record
from mezzo.kernels.cpu.attention.products import multiply
from mezzo.kernels.cpu.attention.vectors import FLOATS_BYTES, LANES, compiled


@vectors.kernel
def forward(job_pointer: Any, task: int, scratch: int) -> None:
    job = carray(job_pointer, 1, JOB)[0]
    at = job.offsets
    part, key_head, batch = (
        task % job.parts,
        task // job.parts % job.key_heads,
        task // job.parts // job.key_heads,
    )
    keys = scores.visible_keys(job, job.query.rows)
    packing.pack_rows(scratch + at.key_rows, packing.matrix(job.key, batch, key_head, 0, keys), keys)
    packing.pack_pairs(scratch + at.value_pairs, packing.matrix(job.value, batch, key_head, 0, keys), keys)
    _list_operands(job, scratch + at.wanted_lines, (task + 1) // job.parts)
    strips = (job.query.rows + LANES - 1) // LANES
    # Parts take turns, since under a causal mask the later queries are more work.
    for strip in range(part, job.group * strips, job.parts):
        _attend_strip(job, scratch, batch, key_head * job.group + strip // strips, strip % strips * LANES)


@compiled
def _list_operands(job: Record, lines: int, batch_and_head: int) -> None:
    batch, key_head = divmod(batch_and_head, job.key_heads)
    prefetch.start_list(lines)
    for tensor in (job.key, job.value):
        prefetch.add_head(lines, tensor, batch, key_head)
    for tensor in (job.query, job.output):
        prefetch.add_head(lines, tensor, batch, key_head * job.group)


@compiled
def _attend_strip(job: Record, scratch: int, batch: int, head: int, first_query: int) -> None:
    at = job.offsets
    address, stride, queries, columns = packing.matrix(job.output, batch, head, first_query, LANES)
    keys = scores.visible_keys(job, first_query + queries)
    largest = scores.fill_strip(job, scratch, batch, head, first_query, keys)

    strip, weight_pairs, sums = scratch + at.scores, scratch + at.weight_pairs, scratch + at.output_sums
    row_bytes = 4 * packing.round_up(columns, LANES)
    threshold, key_seed = job.drop_threshold, job.key_seed
    query_hashes = dropout.hash_queries(job, batch, head, first_query)
    total = vectors.splat(0)
    for first_key in range(0, keys, KEY_BLOCK):
        pairs = min(KEY_BLOCK, keys - first_key) // 2
        for pair in range(pairs):
            key = first_key + 2 * pair
            even = exp(vectors.load(strip + key * FLOATS_BYTES) - largest)
            odd = exp(vectors.load(strip + (key + 1) * FLOATS_BYTES) - largest)
            total = total + (even + odd)
            if threshold:
                even = even * dropout.kept(query_hashes, key_seed + key, threshold)
                odd = odd * dropout.kept(query_hashes, key_seed + key + 1, threshold)
            # Dividing by the total comes last, so the largest weight is 1 here, and is not rounded.
            vectors.store_pairs(weight_pairs + pair * FLOATS_BYTES, vectors.narrow(even), vectors.narrow(odd))
        multiply(
            (sums, row_bytes),
            (weight_pairs, 4, FLOATS_BYTES),
            (scratch + at.value_pairs + first_key // 2 * row_bytes, row_bytes),
            (queries, columns, pairs),
            1.0,
            first_key > 0,
            scratch + at.wanted_lines,
        )

    factors = scratch + at.staging
    vectors.store(factors, vectors.reciprocal_or_zero(total) * vectors.splat(job.keep_factor))
    for query in range(queries):
        row = (address + query * stride, stride, 1, columns)
        packing.unpack(row, sums + query * row_bytes, vectors.load_scalar(factors + 4 * query))
