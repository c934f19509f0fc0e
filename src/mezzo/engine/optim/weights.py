"""A weight's full value, which under `bf16-split` is a bf16 parameter plus a 16-bit remainder.

The remainder rides on the parameter, so that no bit is lost before an optimiser exists or when only the model is saved.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from mezzo.kernels import steps
from mezzo.kernels.operands import widen

_REMAINDER = "_mezzo_remainder"


@dataclasses.dataclass
class _Remainder:
    bits: Tensor
    # The weight's version when the bits were written, to tell whether the user has written to it since.
    version: int
    # Whether they hold nothing but the low bits of an initial value.
    initial: bool


def set_remainder(weight: Tensor, bits: Tensor | None, initial: bool = False) -> None:
    """Record that `bits` complete the weight as it now stands."""
    if bits is None:
        vars(weight).pop(_REMAINDER, None)
    else:
        vars(weight)[_REMAINDER] = _Remainder(bits, weight._version, initial)


def remainder_of(weight: Tensor) -> Tensor | None:
    """The weight's other 16 bits, if it has any."""
    remainder: _Remainder | None = vars(weight).get(_REMAINDER)
    if remainder is None or weight.dtype is not torch.bfloat16 or remainder.bits.shape != weight.shape:
        return None
    if remainder.bits.device != weight.device:
        remainder.bits = remainder.bits.to(weight.device)
    if remainder.version != weight._version:
        # Before training, a write is a new initial value. Later it is a clamp or a mask, which may come after every
        # step, so dropping the bits would lose every small update.
        remainder.bits.masked_fill_((weight == 0) | remainder.initial, 0)
        remainder.version = weight._version
    return remainder.bits


def remainder_or_zeros(weight: Tensor) -> Tensor:
    """A weight that was unfrozen or added after `prepare` starts its remainder at its first step."""
    if (bits := remainder_of(weight)) is None:
        set_remainder(weight, bits := torch.zeros(weight.shape, dtype=torch.int16, device=weight.device))
    return bits


def best(weight: Tensor) -> Tensor:
    """The weight in the best precision held. Without a remainder that is the weight's own memory."""
    remainder = remainder_of(weight)
    return weight.detach() if remainder is None else steps.join(weight.detach(), remainder)


def set_grad(weight: Tensor, grad: Tensor | None) -> None:
    """Set `.grad` to a tensor of any dtype. PyTorch's own switch for that, `grad_dtype`, cannot be turned off again."""
    if grad is None or grad.dtype is weight.dtype:
        weight.grad = grad
    else:
        holder = grad.to(weight.dtype) if grad.is_sparse else weight.new_empty(()).expand(weight.shape)
        weight.grad = holder
        holder.data = grad


def read(weight: Tensor) -> Tensor:
    """The weight in fp32 or wider."""
    return widen(best(weight))


@torch.no_grad()
def write(weight: Tensor, value: Tensor) -> None:
    """Set the weight in place, to the nearest value that its format holds."""
    if (remainder := remainder_of(weight)) is None:
        weight.copy_(value)
    else:
        rounded, bits = steps.split(value.to(weight.device, torch.float32))
        weight.copy_(rounded)
        set_remainder(weight, remainder.copy_(bits))


def load_remainders_with(module: nn.Module) -> None:
    """Make `module.load_state_dict` keep all 32 bits of the values that it is given."""
    if not any(getattr(hook, "hook", None) is _load for hook in module._load_state_dict_pre_hooks.values()):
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
        if (remainder := vars(weight).get(_REMAINDER)) is not None:
            set_remainder(weight, remainder.bits)
