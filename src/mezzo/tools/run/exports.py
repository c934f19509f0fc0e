"""A tensor whose cast a policy has overridden leaves PyTorch in the format that the script named.

Its memory remembers that format, which holds where the bits show: in NumPy, in a view as another dtype, and in a file.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from mezzo._torch.modes import without_function_modes
from mezzo._torch.tensors import is_aliased
from mezzo.kernels.operands import HALF
from mezzo.tools.run.changes import caller, is_insider
from mezzo.tools.run.state import Cast, Run, is_plain, storage_record
from mezzo.tools.script.patches import Patch, around, with_arguments
from mezzo.tools.script.places import Owner, owner_of


def named_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that the script gave it."""
    cast = storage_record(tensor).cast
    return cast.dtype if cast is not None and cast.held is tensor.dtype else tensor.dtype


def remember(run: Run, result: Tensor, named: torch.dtype, source: Tensor | None, is_weight: bool = False) -> None:
    """`result` stands for `source.to(named)`, or with no source for a new tensor of that dtype."""
    if result.dtype is named or named not in HALF:
        storage_record(result).cast = None
        return
    cast = storage_record(result).cast = Cast(named, result.dtype, run.steps if is_weight else None, source is None)
    run.has_casts = True
    if source is not None and result.dtype in HALF and source.dtype is not result.dtype and is_plain(source):
        memory = source.untyped_storage()
        cast.source = weakref.ref(memory), source.dtype, (source.storage_offset(), source.shape, source.stride())
        run.last_source = None if run.in_model or is_weight else memory


def follow(results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    """What is computed from tensors of one named format has that format."""
    casts = [storage_record(operand).cast for operand in operands if operand.is_floating_point()]
    first = casts[0] if casts else None
    if first is None or any(cast is None or cast.dtype is not first.dtype for cast in casts):
        return
    for result in results:
        record = storage_record(result)
        if result.dtype is first.held and record.cast is None:
            record.cast = Cast(first.dtype, first.held, first.steps, source=first.source)


def as_named(tensor: Tensor) -> Tensor:
    named = named_dtype(tensor)
    cast = storage_record(tensor).cast
    if cast is None or named is tensor.dtype:
        return tensor
    converted = tensor.detach().to(named)
    source = _source(cast, tensor)
    if source is None:
        return converted
    # One 16-bit format has lost bits or range that the other has. The source has them, where neither has changed since.
    return torch.where(source.to(tensor.dtype) == tensor, source.to(named), converted)


def _source(cast: Cast, tensor: Tensor) -> Tensor | None:
    if cast.source is None:
        return None
    reference, dtype, place = cast.source
    memory = reference()
    if memory is None or place[1].numel() != tensor.numel():
        return None
    source = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, *place)
    return source.reshape(tensor.shape).to(tensor.device)


def shared_as_named(tensor: Tensor) -> Tensor:
    """For a view of its bits, through which a script may fill a new tensor."""
    cast = storage_record(tensor).cast
    if cast is not None and cast.is_new:
        settle(tensor)
    return as_named(tensor)


def settle(tensor: Tensor) -> None:
    """Give it the named format for good, unless autograd or another tensor relies on its memory."""
    if named_dtype(tensor) is not tensor.dtype and not tensor.requires_grad and not is_aliased(tensor):
        side = storage_record(tensor).is_on_device
        tensor.data = as_named(tensor)
        storage_record(tensor).is_on_device = side


def wants_named_bits() -> bool:
    """A library that asks for the dtype is told the truth, and writes it down beside the bits."""
    frame = caller()
    asks = owner_of(frame.f_code.co_filename) is Owner.LIBRARY and "dtype" in frame.f_code.co_names
    return not (asks or is_insider(frame))


def patches(run: Run) -> list[Patch]:
    def as_saved(tensor: Tensor) -> Tensor:
        with without_function_modes():
            cast = storage_record(tensor).cast if isinstance(tensor, Tensor) else None
            # Weights that have trained since their cast are a checkpoint, which needs every bit to resume.
            if cast is None or cast.steps not in (None, run.steps) or named_dtype(tensor) is tensor.dtype:
                return tensor
            return as_named(tensor).requires_grad_(tensor.requires_grad)

    def reduce(original: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
        return original(as_saved(tensor), protocol)

    def each_as_saved(tensors: Any) -> Any:
        return {name: as_saved(tensor) for name, tensor in tensors.items()} if isinstance(tensors, dict) else tensors

    if run.policy is None:
        return []
    return [
        around(Tensor, "__reduce_ex__", reduce),
        *(with_arguments(safetensors.torch, name, tensors=each_as_saved) for name in ("save", "save_file")),
    ]
