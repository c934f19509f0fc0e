"""A weight's full value, which under `bf16-split` is a bf16 parameter plus a 16-bit remainder.

The remainder rides on the parameter, so that no bit is lost before an optimiser exists or when only the model is saved.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch.modules import has_load_pre_hook
from mezzo._torch.tensors import version
from mezzo.engine.records import peek, peek_all, record_of
from mezzo.engine.shards import local
from mezzo.kernels import steps
from mezzo.kernels.operands import widen


@dataclasses.dataclass
class Remainder:
    bits: Tensor
    # The weight's version when the bits were written, to tell whether the user has written to it since.
    version: int
    # Whether they hold nothing but the low bits of an initial value.
    initial: bool

    def __deepcopy__(self, memo: dict[int, Any]) -> None:
        """A copy of a model is most often an average or a target, which would only carry the bits along."""


def set_remainder(weight: Tensor, bits: Tensor | None, initial: bool = False) -> None:
    """Record that `bits` complete the weight as it now stands."""
    record_of(weight).remainder = None if bits is None else Remainder(bits, version(weight), initial)


def saved(weight: Tensor) -> Remainder | None:
    """What a pickled model keeps of this weight beside its 16 bits."""
    return None if remainder_of(weight) is None else peek(weight).remainder


def restore(weight: Tensor, remainder: Remainder | None) -> None:
    if remainder is not None:
        set_remainder(weight, remainder.bits, remainder.initial)


def remainder_of(weight: Tensor) -> Tensor | None:
    """The weight's other 16 bits, if it has any."""
    remainder = peek(weight).remainder
    if remainder is None or weight.dtype is not torch.bfloat16 or remainder.bits.shape != weight.shape:
        return None
    if local(weight) is not weight:  # A `DTensor` or a gathered weight, which shares the record of its shard.
        return None
    if remainder.bits.device != weight.device:
        remainder.bits = remainder.bits.to(weight.device)
    if remainder.version != version(weight):
        # Before training, a write is a new initial value. Later it is a clamp or a mask, which may come after every
        # step, so dropping the bits would lose every small update.
        remainder.bits.masked_fill_((weight == 0) | remainder.initial, 0)
        remainder.version = version(weight)
    return remainder.bits


def remainder_or_zeros(weight: Tensor) -> Tensor:
    """A weight that was unfrozen or added after `prepare` starts its remainder at its first step."""
    bits = remainder_of(weight)
    if bits is None:
        bits = torch.zeros(weight.shape, dtype=torch.int16, device=weight.device)
        set_remainder(weight, bits)
    return bits


def remainders_or_zeros(weights: Sequence[Tensor]) -> list[Tensor]:
    """As `remainder_or_zeros` on each bf16 weight, with no call for one that is as the last step left it."""
    found = []
    for weight, record in zip(weights, peek_all(weights), strict=True):
        remainder = record.remainder
        if (
            remainder is not None
            and remainder.version == version(weight)
            and remainder.bits.shape == weight.shape
            and remainder.bits.device == weight.device
            and (record.shard is None or record.shard.local is weight)
        ):
            found.append(remainder.bits)
        else:
            found.append(remainder_or_zeros(weight))
    return found


def mark_stepped(weights: Sequence[Tensor], with_remainders: bool) -> None:
    """The remainders that a step has written complete the weights as they now stand. Any others are stale."""
    for weight, record in zip(weights, peek_all(weights), strict=True):
        if record.remainder is not None:
            record.remainder = Remainder(record.remainder.bits, version(weight), False) if with_remainders else None


def best(weight: Tensor) -> Tensor:
    """The weight in the best precision held. Without a remainder that is the weight's own memory."""
    remainder = remainder_of(weight)
    return weight.detach() if remainder is None else steps.join(weight.detach(), remainder)


def read(weight: Tensor) -> Tensor:
    """The weight in fp32 or wider."""
    return widen(best(weight))


@torch.no_grad()
def write(weight: Tensor, value: Tensor) -> None:
    """Set the weight in place, to the nearest value that its format holds."""
    remainder = remainder_of(weight)
    if remainder is None:
        weight.copy_(value)
    else:
        rounded, bits = steps.split(value.to(weight.device, torch.float32))
        weight.copy_(rounded)
        set_remainder(weight, remainder.copy_(bits))


def load_remainders_with(module: nn.Module) -> None:
    """Make `module.load_state_dict` keep all 32 bits of the values that it is given."""
    if not has_load_pre_hook(module, _load):
        module.register_load_state_dict_pre_hook(_load)
        module.register_load_state_dict_post_hook(_after_load)


def _load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if metadata.get("assign_to_params_buffers"):
        return
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if remainder_of(weight) is not None and isinstance(value, Tensor) and value.shape == weight.shape:
            if value.device != weight.device or not value.is_set_to(weight):
                write(weight, value)
            state[prefix + name] = weight.detach()  # PyTorch would break ties the other way.


def _after_load(module: nn.Module, mismatches: Any) -> None:
    """PyTorch has copied each weight onto itself, which is no write of the user's."""
    for weight in module.parameters(recurse=False):
        remainder = peek(weight).remainder
        if remainder is not None:
            set_remainder(weight, remainder.bits)
