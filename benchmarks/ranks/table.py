"""Compute, without measuring anything, the table of memory and traffic per rank in docs/ranks.md."""

# Parameters, and the blocks that they are spread over evenly.
MODELS = {"1B": (10**9, 16), "10B": (10 * 10**9, 48), "70B": (70 * 10**9, 80)}
RANKS = (8, 64, 512)
# Bytes for each parameter. Under DDP: weights, two moments, fp32 buckets, and in bf16 the cast copy.
REPLICATED = {"bf16": 4 + 8 + 4 + 2, "bf16-true": 2 + 4 + 4}
SHARDED = {"bf16": 4 + 8 + 4, "bf16-true": 2 + 4 + 2}
# Under FSDP, for one block: its weights, the next block's and their message in bf16; its gradients and theirs in fp32.
IN_FLIGHT = 3 * 2 + 2 * 4


def table():
    yield "| Model | Ranks | DDP `bf16` | DDP `bf16-true` | FSDP `bf16` | FSDP `bf16-true` | DDP sends | FSDP sends |"
    yield "|---|---|---|---|---|---|---|---|"
    for name, (parameters, blocks) in MODELS.items():
        for ranks in RANKS:
            ring = parameters * (ranks - 1) / ranks
            sizes = [
                *(parameters * size for size in REPLICATED.values()),
                *(parameters * (size / ranks + IN_FLIGHT / blocks) for size in SHARDED.values()),
                ring * 2 * 4,  # An all-reduce is a reduce-scatter and an all-gather, both in fp32.
                ring * (2 * 2 + 4),  # Two all-gathers in bf16, and a reduce-scatter in fp32.
            ]
            yield f"| {name} | {ranks} | {' | '.join(f'{size / 1e9:,.1f}' for size in sizes)} |"


if __name__ == "__main__":
    print("\n".join(table()))
