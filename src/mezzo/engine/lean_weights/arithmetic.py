"""Ops on a lean weight, or on a view of one, outside the layers of a model.

An op that computes from the weight reads all its bits and runs in fp32, so its result can start an average. One that
writes to the weight runs on an fp32 copy, and keeps in a remainder what bf16 would round away. A view, a move and a
cast have the dtype that PyTorch gives them.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo._torch import compiler, dispatcher, ops, tagging
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import local_part
from mezzo.engine.op_table import RULES, Rule
from mezzo.engine.optim import sharing, weights
from mezzo.engine.records import memory_of
from mezzo.kernels.operands import HALF, Args, Kwargs, map_arguments, map_tensors, tensors_in

Handler = Callable[[OpOverload, Args, Kwargs], Any]

# These are views or casts, though their schemas do not say so.
_CONVERSIONS = ("type_as", "_to_copy", "_pin_memory", "_unsafe_view", "_cudnn_rnn_flatten_weight")
# These return no tensor, but read values.
_TESTS = ("item", "_local_scalar_dense", "equal", "allclose")
_DEVICES = ("cpu", "cuda", "mps")
_GATHERS = ("c10d::allgather_", "c10d::_allgather_base_", "c10d::gather_")


def install() -> None:
    tagging.register(lambda op, args, kwargs: _handler_of(op)(op, args, kwargs), _GATHERS)
    compiler.around_graphs(tagging.suspended, tagging.is_tagged)  # They were traced with the weights as stored.


@functools.cache
def _handler_of(op: OpOverload) -> Handler:
    name = ops.name_of(op)
    if op.namespace != "aten":
        return _gather
    if name.startswith("_foreach_") and not ops.has_results(op) and len(ops.written_arguments(op)) == 1:
        return _write_each
    if ops.is_view(op) or name in _CONVERSIONS:
        return _convert
    if ops.written_arguments(op):
        return _copy_into if name == "copy_" else _write
    if RULES.get(name) in (Rule.MATMUL, Rule.EMBEDDING_BAG) or name == "embedding":
        return _apply_layer
    return _compute if ops.returns_tensors(op) or name in _TESTS else _as_stored


def is_lean(tensor: Tensor) -> bool:
    return tensor.dtype is torch.bfloat16 and tagging.is_tagged(tensor)


def _widened(tensor: Tensor) -> Tensor:
    """With the remainder of a lean weight, and differentiable."""
    if not tagging.is_tagged(tensor):
        return tensor.float() if tensor.dtype in HALF else tensor
    if tensor.dtype is not torch.bfloat16:
        return tensor
    memory_of(local_part(tensor)).was_read = True
    if weights.remainder_of(tensor) is None:
        return tensor.float()
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return weights.read(tensor)
    wide = tensor.float()
    wide.detach().copy_(weights.read(tensor))
    return wide


def _as_stored(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)


def _compute(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    operands = tensors_in(args, kwargs)
    if any(map(is_lean, operands)):
        args, kwargs = map_arguments(_widened, args, kwargs)
    return op(*args, **kwargs)


def _apply_layer(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """In a region, the rules choose a matmul's dtype, and an fp32 copy of the weight would only be narrowed again."""
    device_type = tensors_in(args, kwargs)[0].device.type
    is_in_region = dispatcher.is_on() or torch.is_autocast_enabled(device_type)
    return (_as_stored if is_in_region else _compute)(op, args, kwargs)


def _gather(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Into tensors that were made like the weight, and so are fp32."""
    is_wide = any(tensor.dtype is torch.float32 for tensor in tensors_in(args, kwargs))
    return (_compute if is_wide else _as_stored)(op, args, kwargs)


def _convert(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    result = op(*args, **kwargs)
    if not (isinstance(source, Tensor) and isinstance(result, Tensor) and is_lean(source)):
        return result
    if tagging.is_tagged(result) or not result.is_floating_point() or result.device.type not in _DEVICES:
        return result
    if op.is_view and sharing.shares_memory(result, source):  # A `DTensor` makes each view anew.
        tagging.tag(result)
        return result
    memory = memory_of(local_part(source))
    memory.was_read = True
    is_copy = result.dtype is torch.bfloat16
    if weights.remainder_of(source) is not None:
        if is_copy:
            weights.remainder_or_zeros(result)
        weights.write(result, local_part(weights.read(source)).reshape(local_part(result).shape))
    if is_copy:
        tagging.tag(result)
        memory_of(local_part(result)).engine = memory.engine
    return result


def _write(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    named = dict(zip(ops.argument_names(op), args, strict=False)) | kwargs
    targets = tensors_in(tuple(named.get(name) for name in ops.written_arguments(op)), {})
    lean = [target for target in targets if is_lean(target)]
    if not lean and any(target.dtype in HALF for target in targets):
        return op(*args, **kwargs)
    stand_ins = {id(target): _widened(target) if is_lean(target) else target for target in targets}
    args, kwargs = map_arguments(lambda t: stand_ins[id(t)] if id(t) in stand_ins else _widened(t), args, kwargs)
    result = op(*args, **kwargs)
    for target in targets:
        _store(target, stand_ins[id(target)])
    originals = {id(stand_ins[id(target)]): target for target in targets}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _write_each(op: OpOverload, args: Args, kwargs: Kwargs) -> None:
    """One tensor of each list at a time, so that no fp32 copy of a whole model is made."""
    count = len(args[0])
    if any(isinstance(arg, Tensor) and arg.ndim for arg in args) or any(
        isinstance(arg, list) and len(arg) != count for arg in args
    ):
        _write(op, args, kwargs)
        return
    for index in range(count):
        parts = tuple(arg[index : index + 1] if isinstance(arg, list) else arg for arg in args)
        if ops.name_of(op) == "_foreach_copy_":
            _copy_into(torch.ops.aten.copy_.default, (parts[0][0], parts[1][0], *parts[2:]), kwargs)
        else:
            _write(op, parts, kwargs)


def _copy_into(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Unlike any other write, this one does not read the weight."""
    target, source = args[:2]
    if not (is_lean(target) and isinstance(source, Tensor) and source.is_floating_point()):
        return _write(op, args, kwargs)
    if source.layout is not torch.strided or getattr(source, "placements", None) != getattr(target, "placements", None):
        return _write(op, args, kwargs)
    _store(target, source if weights.remainder_of(source) is None else _widened(source))
    return target


def _store(target: Tensor, value: Tensor) -> None:
    if is_lean(target):
        weights.make_room_for(target, local_part(value))
        if torch.is_grad_enabled() and (target.requires_grad or value.requires_grad):
            target.copy_(value)  # For autograd to record, or to refuse.
        weights.write(target, local_part(value))
        return
    source = weights.source_of(target) if tagging.is_tagged(target) else None
    if source is not None:
        weights.remainder_or_zeros(source)
        weights.write(source, local_part(target))
