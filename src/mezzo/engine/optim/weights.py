"""A lean weight's full value, which is a bf16 number plus, where it has one, a 16-bit remainder.

Under `bf16-split` every weight that trains has a remainder. In the other presets a weight gets one when the user's own
code changes it by less than bf16 holds, and gives it up at its next step. It rides on the weight's memory, so all the
weight's views and aliases share it.
"""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from mezzo import hardware
from mezzo._torch import tagging
from mezzo._torch.tensors import dtensor_like, is_dtensor, local_part, version
from mezzo.engine.records import NO_MEMORY, Memory, memories_of, memory_of, peek_all, peek_memory
from mezzo.kernels import steps
from mezzo.kernels.operands import HALF, widen

# An overwrite is rounded if that spoils less than this share of its change.
_MOST_LOST = 2**-6
# Of rounding noise, past those of the moments.
_REMAINDER_STREAM = 2**16 + 1


def _over(flat: Tensor, weight: Tensor) -> Tensor:
    """Of a tensor with an element for each in the weight's memory, those of the weight."""
    return flat.as_strided(weight.shape, weight.stride(), weight.storage_offset())


def _flat(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def _fills_memory(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes() and not tensor.is_inference()


def remainder_of(weight: Tensor) -> Tensor | None:
    """The weight's other 16 bits, if it has any. Of a `DTensor`, those of this rank's part."""
    part = local_part(weight)
    bits = peek_memory(part).remainder if part.dtype is torch.bfloat16 else None
    return None if bits is None else _over(bits, part)


def remainder_or_zeros(weight: Tensor) -> Tensor:
    part = local_part(weight)
    memory = memory_of(part)
    if memory.remainder is None:
        size = part.untyped_storage().nbytes() // 2
        with torch.inference_mode(False):  # Or no later step could write to it.
            memory.remainder = torch.zeros(size, dtype=torch.int16, device=part.device)
    return _over(memory.remainder, part)


def remainders_or_zeros(weights: Sequence[Tensor]) -> list[Tensor]:
    """A weight that was unfrozen or added after `prepare` starts its remainder at its first step."""
    return [
        remainder_or_zeros(weight)
        if memory.remainder is None
        else memory.remainder.as_strided(weight.shape, weight.stride(), weight.storage_offset())
        for weight, memory in zip(weights, memories_of(weights), strict=True)
    ]


def set_remainder(weight: Tensor, bits: Tensor | None) -> None:
    """Record that `bits` complete the weight as it now stands."""
    if bits is not None and weight.dtype is torch.bfloat16:
        if bits.dtype is torch.int16 and bits.device == weight.device and all(map(_fills_memory, (weight, bits))):
            memory_of(weight).remainder = bits.view(-1)  # A copy would leave a hole in the heap for each weight.
        else:
            remainder_or_zeros(weight).copy_(bits)
    elif remainder_of(weight) is not None:
        memory = memory_of(weight)
        if memory.is_shared:
            remainder_or_zeros(weight).zero_()
        else:
            memory.remainder = None


@tagging.as_stored
def best(weight: Tensor) -> Tensor:
    """The weight in the best precision held. Without a remainder that is the weight's own memory."""
    remainder = remainder_of(weight)
    if remainder is None:
        alias = weight.detach()
        tagging.untag(alias)
        return alias
    part = local_part(weight)
    joined = steps.join(part, remainder)
    if not part.is_contiguous():
        joined = torch.empty_like(part, dtype=torch.float32).copy_(joined)
    return dtensor_like(weight, joined) if is_dtensor(weight) else joined


def read(weight: Tensor) -> Tensor:
    """The weight in fp32 or wider."""
    return widen(best(weight))


@tagging.as_stored
@torch.no_grad()
def write(weight: Tensor, value: Tensor) -> None:
    """Set the weight in place, to the nearest value that it holds. Of a `DTensor`, give this rank's part."""
    part = local_part(weight)
    remainder = remainder_of(part)
    if remainder is None:
        part.copy_(value)
    else:
        rounded, bits = steps.split(value.to(part.device, torch.float32).expand(part.shape))
        part.copy_(rounded)
        remainder.copy_(bits)
    mark_written(part)


@tagging.as_stored
@torch.no_grad()
def make_room_for(weight: Tensor, value: Tensor, is_overwrite: bool) -> None:
    """Give the weight a remainder, if rounding the user's `value` would lose a small change.

    A step of arithmetic is kept whole, since a large one may be half of a small change, as in an average. A value that
    was made without reading the weight is a new one, such as a checkpoint's, and no change to it.
    """
    part = local_part(weight)
    memory = memory_of(part)
    if memory.remainder is not None or not memory.was_read or value.dtype is torch.bfloat16:
        return
    # Ranks must agree on a shard's format, and each sees only its own values.
    is_sharded = is_dtensor(weight) or any(owner.shard for owner in memory.owners)
    # A loop that decays its weights by hand would otherwise wait for the device at each of them, in every step.
    if is_sharded or (memory.lost_change and not is_overwrite):
        remainder_or_zeros(part)
        return
    value = value.to(part.device, torch.float32).expand(part.shape)
    lost, change = torch.stack([(value - other).norm() for other in (value.bfloat16(), part)]).tolist()
    if lost > (_MOST_LOST * change if is_overwrite else 0):
        memory.lost_change |= not is_overwrite
        remainder_or_zeros(part)
    elif lost and part.nbytes == part.untyped_storage().nbytes():
        memory.was_read = False


def keep_rounded_bits(narrow: Tensor, value: Tensor) -> None:
    """Let a cast of `value` to bf16 carry what it has rounded away, in case it is written to a weight."""
    rounded = narrow.detach().view(torch.int16).to(torch.int32) << 16
    # At a tie that went down, the last of the 32 bits is lost.
    set_remainder(narrow, (value.detach().to(narrow.device).view(torch.int32) - rounded).clamp_(-(2**15), 2**15 - 1))


def mark_written(weight: Tensor) -> None:
    """The weight and its remainder agree as they now stand."""
    memory = peek_memory(weight)
    if memory is not NO_MEMORY:
        memory.writes += 1
        for owner in memory.owners:
            if owner.version is not None and owner.narrow is not None:
                owner.version = version(owner.narrow)
        _refresh_export(memory, weight)


def mark_stepped(weights: Sequence[Tensor]) -> None:
    """As `mark_written`, with no Python call for each."""
    for weight, record, memory in zip(weights, peek_all(weights), memories_of(weights), strict=True):
        if record.version is not None:
            record.version = version(weight)
        if memory.export is not None or memory.is_shared:
            mark_written(weight)


def round_remainders(weights: Sequence[Tensor], keys: Sequence[steps.Key]) -> None:
    """Before a step that rounds stochastically: round in the same way what the user's own code has left."""
    parts = zip(weights, memories_of(weights), keys, strict=True)
    left = [(weight, key) for weight, memory, key in parts if memory.remainder is not None]
    counters = [key.step for _, key in left if isinstance(key.step, Tensor)]
    last_draws = iter(torch.stack(counters).flatten().tolist() if counters else ())  # One wait for all.
    for weight, key in left:
        key = key._replace(step=next(last_draws) + 1) if isinstance(key.step, Tensor) else key
        rounded = steps.round_stochastically(read(weight), key, _REMAINDER_STREAM)
        set_remainder(weight, None)
        write(weight, rounded)


# A state dict's tensors are aliases of the weights. For a weight with a remainder, an fp32 copy is kept in step.


@tagging.as_stored
def export(weight: Tensor) -> Tensor:
    """The weight in fp32. For as long as this lives, a write to either reaches the other."""
    part = local_part(weight)
    memory = memory_of(part)
    storage = None if memory.export is None else memory.export()
    if storage is None:
        with torch.inference_mode(False):
            flat = read(_flat(part.untyped_storage(), torch.bfloat16))
        memory_of(flat).source = part.untyped_storage()
        storage = flat.untyped_storage()
        memory.export = weakref.ref(storage)
    elif part.is_cuda:  # A CUDA graph may have stepped the weight since.
        _refresh_export(memory, part)
    exported = _over(_flat(storage, torch.float32), part).detach()
    tagging.tag(exported)
    if is_dtensor(weight):
        exported = dtensor_like(weight, exported)
        tagging.tag(exported)
    return exported


@tagging.as_stored
def source_of(exported: Tensor) -> Tensor | None:
    """The weight's elements that these stand for, if they are a view of an export."""
    part = local_part(exported)
    storage = peek_memory(part).source if part.dtype is torch.float32 else None
    return None if storage is None else _over(_flat(storage, torch.bfloat16), part)


@tagging.as_stored
def _refresh_export(memory: Memory, weight: Tensor) -> None:
    storage = None if memory.export is None else memory.export()
    if storage is None:
        memory.export = None
    elif weight.dtype in HALF and not hardware.is_capturing(weight.device):  # A graph may outlive the copy.
        _over(_flat(storage, torch.float32), weight).copy_(best(weight))
