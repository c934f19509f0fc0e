"""The kernel's side of `reference.kept`: the same hash, for 32 queries at once."""

from mezzo.kernels.cpu.attention import vectors
from mezzo.kernels.cpu.attention.job import Record
from mezzo.kernels.cpu.attention.vectors import FLOATS, I32, LANES, WORDS, Builder, Floats, Int, Value, Words
from mezzo.kernels.reference.attention import HASH_MULTIPLIERS, HASH_SHIFTS


@vectors.compiled
def hash_queries(job: Record, batch: int, head: int, first_query: int) -> Value:
    position = (batch * job.key_heads * job.group + head) * job.query.rows + first_query
    return _hash_from(job.query_seed + position)


@vectors.instruction(Words, Int)
def _hash_from(builder: Builder, start: Value) -> Value:
    first = vectors.broadcast(builder, builder.trunc(start, I32))
    return _hash(builder, builder.add(first, WORDS(list(range(LANES)))))


@vectors.instruction(Floats, Words, Int, Int)
def kept(builder: Builder, query_hashes: Value, seeded_key: Value, threshold: Value) -> Value:
    """1 for the queries that keep this key, and 0 for those that drop it."""
    key_hash = vectors.broadcast(builder, _hash(builder, builder.trunc(seeded_key, I32)))
    bits = _hash(builder, builder.xor(query_hashes, key_hash))
    keeps = builder.icmp_unsigned(">=", bits, vectors.broadcast(builder, builder.trunc(threshold, I32)))
    return builder.select(keeps, vectors.constant(FLOATS, 1.0), FLOATS(None))


def _hash(builder: Builder, words: Value) -> Value:
    def number(value: int) -> Value:
        return vectors.constant(WORDS, value) if words.type == WORDS else I32(value)

    for shift, multiplier in zip(HASH_SHIFTS, HASH_MULTIPLIERS, strict=False):
        words = builder.mul(builder.xor(words, builder.lshr(words, number(shift))), number(multiplier))
    return builder.xor(words, builder.lshr(words, number(HASH_SHIFTS[-1])))
