"""The record through which Python describes a call to the compiled kernels."""

from typing import Any

import numpy as np

# A record inside compiled code, with its fields as attributes.
Record = Any

# Keys whose bf16 weights are made and multiplied at once, while they are still in the first-level cache.
KEY_BLOCK = 64


def _integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


# Strides are in bytes, and 0 along a broadcast axis. Only in a mask may the columns be apart.
TENSOR = np.dtype(_integers("address", "batch_stride", "head_stride", "row_stride", "column_stride", "rows", "columns"))
TENSORS = ("query", "key", "value", "mask", "output", "grad_output", "grad_query", "grad_key", "grad_value")

# Where each buffer starts in a thread's scratch memory. `launch` gives their shapes.
BUFFERS = (
    "wanted_lines",
    "staging",
    "scores",
    "query_columns",
    "key_rows",
    "value_pairs",
    "weight_pairs",
    "output_sums",
    "grad_weights",
    "grad_output_columns",
    "grad_output_pairs",
    "query_pairs",
    "key_pairs",
    "value_rows",
    "weight_rows",
    "grad_score_rows",
    "grad_score_pairs",
    "remainder_rows",
    "remainder_pairs",
    "grad_query_sums",
    "grad_key_sums",
    "grad_value_sums",
)

JOB = np.dtype(
    [
        *((name, TENSOR) for name in TENSORS),
        ("offsets", _integers(*BUFFERS)),
        *_integers("key_heads", "group", "parts", "mask_item_bytes", "is_causal", "keeps_remainder"),
        *_integers("drop_threshold", "query_seed", "key_seed"),
        ("keep_factor", np.float32),
        ("scale", np.float32),
    ]
)
