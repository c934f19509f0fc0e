"""From tensors to a running kernel: describe the operands, lay out scratch memory and count the tasks."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.kernels.cpu import plain_builtins
from mezzo.kernels.cpu.attention import eligibility
from mezzo.kernels.cpu.attention.layout import BUFFERS, JOB, KEY_BLOCK, TENSOR, TENSORS, round_up
from mezzo.kernels.cpu.simd import CACHE_LINE, LANES
from mezzo.kernels.reference import attention as reference

with plain_builtins():
    from mezzo.kernels.cpu.attention.backward import backward
    from mezzo.kernels.cpu.attention.forward import forward
    from mezzo.kernels.cpu.attention.matmul import QUEUE_BYTES

_ABSENT = np.zeros((), TENSOR).item()
_BF16 = torch.bfloat16.itemsize
_FP32 = torch.float32.itemsize


class Call(NamedTuple):
    """The arguments of the operators. Query, key and value have four axes."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    seed: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float
    replaces_fused: bool


def run_forward(output: Tensor, call: Call) -> None:
    batch, key_heads, keys, key_size = call.key.shape
    strips = call.query.size(1) // key_heads * round_up(call.query.size(2), LANES) // LANES
    # Every part packs the keys again, so heads are split only when there are too few to go round.
    threads = torch.get_num_threads()
    parts = 1 if batch * key_heads >= 4 * threads else min(threads, strips)
    offsets, scratch_bytes = _lay_out(keys, key_size, call.value.size(3), for_backward=False)
    tensors = _inputs(call) | {"output": output}
    forward.run(_job(call, tensors, offsets, parts), batch * key_heads * parts, scratch_bytes)


def run_backward(gradients: tuple[Tensor, ...], grad_output: Tensor, call: Call) -> None:
    batch, key_heads, keys, key_size = call.key.shape
    offsets, scratch_bytes = _lay_out(keys, key_size, call.value.size(3), for_backward=True)
    tensors = _inputs(call) | {"grad_output": _with_adjacent_columns(grad_output)}
    tensors.update(zip(("grad_query", "grad_key", "grad_value"), gradients, strict=True))
    backward.run(_job(call, tensors, offsets, parts=1), batch * key_heads, scratch_bytes)


def _inputs(call: Call) -> dict[str, Tensor]:
    """The tensors that both kernels read. Some are copies, which the caller must hold during the run."""
    tensors = {name: _with_adjacent_columns(getattr(call, name)) for name in ("query", "key", "value")}
    # The kernels work on bare addresses, so a wrong operand would not fail but read stray memory.
    is_bf16 = all(tensor.dtype == torch.bfloat16 for tensor in tensors.values())
    if not (is_bf16 and eligibility.shapes_agree(call.query, call.key, call.value, enable_gqa=True)):
        raise UsageError("The attention kernel needs bf16 operands whose shapes agree. Ask `applies` first.")
    if call.mask is not None:
        tensors["mask"] = call.mask.expand(*call.query.shape[:3], call.key.size(2))
    return tensors


def _with_adjacent_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()


def _describe(tensor: Tensor) -> tuple[int, ...]:
    item_bytes = tensor.element_size()
    return (tensor.data_ptr(), *[stride * item_bytes for stride in tensor.stride()], *tensor.shape[2:])


def _job(call: Call, tensors: dict[str, Tensor], offsets: tuple[int, ...], parts: int) -> np.ndarray[Any, Any]:
    query_seed, key_seed = (0, 0) if call.seed is None else call.seed.tolist()
    fields = {
        **{name: _describe(tensors[name]) if name in tensors else _ABSENT for name in TENSORS},
        "offsets": offsets,
        "key_heads": call.key.size(1),
        "group": call.query.size(1) // call.key.size(1),
        "parts": parts,
        "mask_item_bytes": 0 if call.mask is None else call.mask.element_size(),
        "is_causal": call.is_causal,
        "keeps_remainder": not call.replaces_fused,
        "drop_threshold": reference.drop_threshold(call.dropout_p),
        "query_seed": query_seed,
        "key_seed": key_seed,
        "keep_factor": 1 / (1 - call.dropout_p),
        "scale": call.scale,
    }
    return np.array(tuple(fields[name] for name in JOB.names or ()), JOB)


@functools.lru_cache(maxsize=64)
def _lay_out(keys: int, key_size: int, value_size: int, *, for_backward: bool) -> tuple[tuple[int, ...], int]:
    """The offset of each buffer in one thread's scratch memory, and the bytes in all."""
    keys, key_size, value_size = (round_up(size, LANES) for size in (keys, key_size, value_size))
    sizes = {
        "prefetch_queue": round_up(QUEUE_BYTES, CACHE_LINE),
        # One spare row takes what a strided mask spills.
        "staging": (LANES + 1) * max(key_size * _BF16, value_size * _BF16, LANES * _FP32),
        "scores": keys * LANES * _FP32,
        "query_columns": LANES * key_size * _BF16,
        "key_rows": keys * key_size * _BF16,
    }
    if for_backward:
        sizes |= {
            "grad_weights": keys * LANES * _FP32,
            "grad_output_columns": LANES * value_size * _BF16,
            "grad_output_pairs": LANES * value_size * _BF16,
            "query_pairs": LANES * key_size * _BF16,
            "key_pairs": keys * key_size * _BF16,
            "value_rows": keys * value_size * _BF16,
            "weight_rows": KEY_BLOCK * LANES * _BF16,
            "grad_score_rows": KEY_BLOCK * LANES * _BF16,
            "grad_score_pairs": KEY_BLOCK * LANES * _BF16,
            "remainder_rows": KEY_BLOCK * LANES * _BF16,
            "remainder_pairs": KEY_BLOCK * LANES * _BF16,
            "grad_query_sums": LANES * key_size * _FP32,
            "grad_key_sums": keys * key_size * _FP32,
            "grad_value_sums": keys * value_size * _FP32,
        }
    else:
        sizes |= {
            "value_pairs": keys * value_size * _BF16,
            "weight_pairs": KEY_BLOCK * LANES * _BF16,
            "output_sums": LANES * value_size * _FP32,
        }
    *offsets, total = itertools.accumulate((sizes.get(name, 0) for name in BUFFERS), initial=0)
    return tuple(offsets), total
