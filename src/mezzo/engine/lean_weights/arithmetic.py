"""Ops on a lean weight, or on a view of one, outside the layers of a model.

An op that computes from the weight reads all its bits and runs in fp32, so its result can start an average. One that
writes to the weight runs on an fp32 copy, and keeps in a remainder what bf16 would round away. A view, a move and a
cast have the dtype that PyTorch gives them.

An fp32 result carries the tag on. So it can still meet a bf16 gradient in an op that wants one dtype, and a cast back
to the weight's dtype loses nothing on its way into the weight.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mezzo._torch import compiler, dispatcher, ops, tagging
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import is_dtensor, is_func_wrapper, local_part
from mezzo.engine.lean_weights import states
from mezzo.engine.op_table import RULES, Rule
from mezzo.engine.optim import sharing, weights
from mezzo.engine.records import has_own_memory, memory_of
from mezzo.kernels.operands import HALF, Args, Kwargs, map_arguments, map_tensors, tensors_in

Handler = Callable[[OpOverload, Args, Kwargs], Any]

# These are views or casts, though their schemas do not say so.
_CONVERSIONS = ("type_as", "_to_copy", "_pin_memory", "_unsafe_view", "_cudnn_rnn_flatten_weight")
# These return no tensor, but read values.
_TESTS = ("item", "_local_scalar_dense", "equal", "allclose")
_TAGGED_DTYPES = (torch.bfloat16, torch.float32)
_DEVICES = ("cpu", "cuda", "mps")
_GATHERS = ("allgather_", "_allgather_base_", "gather_")
_EXCHANGES = ("allreduce_", "broadcast_")


def install() -> None:
    collectives = tuple(f"c10d::{name}" for name in (*_GATHERS, *_EXCHANGES))
    tagging.register(lambda op, args, kwargs: _handler_of(op)(op, args, kwargs), collectives)
    # A graph was traced with the weights as they are stored.
    compiler.around_graphs(tagging.is_tagged, tagging.suspended, states.widening_unseen)


@functools.cache
def _handler_of(op: OpOverload) -> Handler:
    name = ops.name_of(op)
    if op.namespace != "aten":
        return _gather if name in _GATHERS else _exchange
    if name == "_make_dual":  # It is a view, but its tangent was made like the weight.
        return _compute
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
    return tensor.float() if weights.remainder_of(tensor) is None else _joined(tensor)


def _joined(tensor: Tensor) -> Tensor:
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return weights.read(tensor)
    wide = tensor.float()
    wide.detach().copy_(weights.read(tensor))
    return wide


def _as_stored(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    return op(*args, **kwargs)


def _in_fp32(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    args, kwargs = map_arguments(_widened, args, kwargs)
    return op(*args, **kwargs)


def _compute(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    sources = [t for t in tensors_in(args, kwargs) if t.dtype in _TAGGED_DTYPES and tagging.is_tagged(t)]
    if not sources:
        return op(*args, **kwargs)
    result = _in_fp32(op, args, kwargs)
    # A larger result is an activation, and a number is a loss or a statistic.
    most = sum(source.numel() for source in sources)
    for tensor in tensors_in((result,), {}):
        if tensor.dtype is torch.float32 and tensor.ndim and tensor.numel() <= most:
            _tag_derived(tensor)
    return result


def _tag_derived(tensor: Tensor) -> None:
    if has_own_memory(tensor) and tensor.device.type in _DEVICES and not tagging.is_tagged(tensor):
        tagging.tag(tensor)


def _apply_layer(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """In a region, the rules choose a matmul's dtype, and an fp32 copy of the weight would only be narrowed again."""
    operands = [tensor for tensor in tensors_in(args, kwargs) if tensor.is_floating_point()]
    is_in_region = dispatcher.is_on() or any(torch.is_autocast_enabled(tensor.device.type) for tensor in operands[:1])
    # So does code that brings a bf16 activation.
    is_narrow = {tensor.dtype for tensor in operands} == {torch.bfloat16} and not all(map(is_lean, operands))
    return (_as_stored if is_in_region or is_narrow else _in_fp32)(op, args, kwargs)


def _gather(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Into tensors that were made like the weight, and so are fp32."""
    is_wide = any(tensor.dtype is torch.float32 for tensor in tensors_in(args, kwargs))
    return (_in_fp32 if is_wide else _as_stored)(op, args, kwargs)


def _exchange(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Another group may hold another program, which expects the dtype that the weight has."""
    tensors, group, *options = args
    if ops.name_of(op) == "broadcast_" and dist.ProcessGroup.unbox(group) != dist.group.WORLD:
        return op(*args, **kwargs)
    wide = [_widened(tensor).detach() if is_lean(tensor) else tensor for tensor in tensors]
    work = op(wide, group, *options, **kwargs)[1]
    if work is not None and any(map(is_lean, tensors)):
        work.wait()
    with torch.no_grad():
        for tensor, value in zip(tensors, wide, strict=True):
            _store(tensor, value, is_overwrite=False)
    return tensors, work


def _convert(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    source = args[0]
    result = op(*args, **kwargs)
    if not (isinstance(source, Tensor) and isinstance(result, Tensor) and source.dtype in _TAGGED_DTYPES):
        return result
    if not tagging.is_tagged(source) or tagging.is_tagged(result) or is_func_wrapper(result):
        return result
    if not (result.is_floating_point() and result.layout is torch.strided and result.device.type in _DEVICES):
        return result
    if op.is_view and sharing.shares_memory(result, source):  # A `DTensor` makes each view anew.
        tagging.tag(result)
    elif source.dtype is torch.bfloat16:
        _fill_copy(result, source)
        if result.dtype is torch.float32 and op.is_view and not _named(op, args, kwargs).get("copy"):
            memory_of(local_part(result)).cast_from = weakref.ref(memory_of(local_part(source)))
    elif result.dtype is torch.bfloat16 and not is_dtensor(result):
        weights.keep_rounded_bits(result, source)
    if result.dtype is torch.float32:
        _tag_derived(result)
    return result


def _fill_copy(copy: Tensor, weight: Tensor) -> None:
    """Give a copy of a lean weight as many of its bits as it can hold. One in bf16 is a lean weight too."""
    memory = memory_of(local_part(weight))
    memory.was_read = True
    is_narrow = copy.dtype is torch.bfloat16
    if weights.remainder_of(weight) is not None:
        if is_narrow:
            weights.remainder_or_zeros(copy)
        weights.write(copy, local_part(weights.read(weight)).reshape(local_part(copy).shape))
    if is_narrow:
        tagging.tag(copy)
        memory_of(local_part(copy)).engine = memory.engine


def _named(op: OpOverload, args: Args, kwargs: Kwargs) -> Kwargs:
    return dict(zip(ops.argument_names(op), args, strict=False)) | kwargs


def _write(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    named = _named(op, args, kwargs)
    targets = tensors_in(tuple(named.get(name) for name in ops.written_arguments(op)), {})
    narrow = [target.dtype for target in targets if target.dtype in HALF]
    if narrow and not any(map(is_lean, targets)):
        args, kwargs = map_arguments(lambda t: t.to(narrow[0]) if _is_derived(t) else t, args, kwargs)
        return op(*args, **kwargs)
    stand_ins = {id(target): _widened(target) if is_lean(target) else target for target in targets}
    args, kwargs = map_arguments(lambda t: stand_ins[id(t)] if id(t) in stand_ins else _widened(t), args, kwargs)
    result = op(*args, **kwargs)
    is_overwrite = ops.name_of(op) == "fill_" or torch.Tag.nondeterministic_seeded in op.tags
    for target in targets:
        _store(target, stand_ins[id(target)], is_overwrite)
    originals = {id(stand_ins[id(target)]): target for target in targets}
    return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)


def _is_derived(tensor: Tensor) -> bool:
    return tensor.dtype is torch.float32 and tagging.is_tagged(tensor)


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
    has_remainder = weights.remainder_of(source) is not None
    _store(target, _joined(source) if has_remainder else source, is_overwrite=True)
    if tagging.is_always_tagged(target) and source.dtype in HALF and not (has_remainder or is_lean(source)):
        states.mark(memory_of(local_part(target)).owners)
    return target


def _store(target: Tensor, value: Tensor, is_overwrite: bool) -> None:
    if is_lean(target):
        weights.make_room_for(target, local_part(value), is_overwrite)
        if torch.is_grad_enabled() and (target.requires_grad or value.requires_grad):
            target.copy_(value)  # For autograd to record, or to refuse.
        weights.write(target, local_part(value))
        return
    source = weights.source_of(target) if tagging.is_tagged(target) else None
    if source is not None:
        weights.remainder_or_zeros(source)
        weights.write(source, local_part(target))
