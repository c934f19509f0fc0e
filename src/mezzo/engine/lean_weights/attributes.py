"""What the user's code does to a lean weight beside ops: `.data`, `.grad`, deep copies, and writes inside `forward`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.utils.parametrize import ParametrizationList
from torch.optim import Optimizer
from torch.overrides import has_torch_function_unary

from mezzo._torch import hooks, tagging
from mezzo._torch.compiler import leave_uncompiled
from mezzo._torch.modules import parameter_table
from mezzo._torch.tensors import local_part, set_grad, version
from mezzo.engine.lean_weights import states
from mezzo.engine.lean_weights.arithmetic import is_lean
from mezzo.engine.optim import sharing, weights
from mezzo.engine.optim.borrowing import parameters_of
from mezzo.engine.records import ParameterRecord, peek, peek_all, peek_memory


def install() -> None:
    hooks.around_property(nn.Parameter, "data", _get_data, _set_data)
    hooks.around_property(nn.Parameter, "grad", None, _set_grad)
    hooks.around_method(nn.Module, "zero_grad", _zero_grad)
    hooks.around_method(Optimizer, "zero_grad", _zero_grad)
    hooks.around_tensor_method("__deepcopy__", _deep_copy)
    hooks.around_tensor_method("__reduce_ex__", _pickle)
    hooks.around_method(nn.Parameter, "__reduce_ex__", _pickle_parameter)
    hooks.around_tensor_method("numpy", _to_numpy)
    hooks.around_tensor_method("new", _make_new)
    hooks.around_tensor_method("new_tensor", _make_new)
    hooks.before_method(ParametrizationList, "__init__", _parametrize)
    register_module_parameter_registration_hook(_keep_if_upcast)  # type: ignore[arg-type]
    hooks.before_dtype_check_of_collectives(_as_gathered)
    hooks.before_grouping_of_averages(lambda tensor: tensor.float() if is_lean(tensor) else tensor)


@functools.cache
def install_for_shards() -> None:
    """A `DTensor` makes these aliases anew, with no tag."""
    hooks.around_method(torch.distributed.tensor.DTensor, "detach", _get_data)
    hooks.around_property(torch.distributed.tensor.DTensor, "data", _get_data, _set_data)


@leave_uncompiled
def _get_data(plain: Callable[[Tensor], Tensor], parameter: Tensor) -> Tensor:
    """A layer reads its weights as they are stored. Through `.data` it is the user's arithmetic even there."""
    data = plain(parameter)
    if not tagging.is_suspended() and is_lean(parameter) and (tagging.is_ignoring() or not is_lean(data)):
        tagging.tag(data, always=tagging.is_ignoring())
    return data


@leave_uncompiled
def _set_data(plain: Callable[[Tensor, Tensor], None], parameter: Tensor, value: Tensor) -> None:
    """The parameter takes the value's memory and dtype, as in PyTorch."""
    record = peek(parameter)
    engine = record.engine
    is_in_step = record.narrow is not None and parameter.dtype is torch.float32
    is_ours = engine is not None and engine.is_lean and not (record.shard or is_in_step or tagging.is_suspended())
    if not (is_ours and isinstance(value, Tensor)):
        plain(parameter, value)
        return
    is_in_model = tagging.is_ignoring()
    with tagging.suspended(), torch.no_grad():
        # There it was computed in bf16, as each later value would be.
        if is_in_model and is_lean(parameter) and value.dtype is torch.bfloat16 and not is_lean(value):
            value = weights.read(value)
        if states.is_fixed(record) and value.dtype is torch.float32:
            value = _narrowed(value)
        elif parameter.requires_grad and is_lean(value):
            value = _widened_if_shared(value, record)
        plain(parameter, value)
        states.follow(parameter)


def _narrowed(value: Tensor) -> Tensor:
    narrow = torch.empty_like(value, dtype=torch.bfloat16)
    weights.remainder_or_zeros(narrow)
    weights.write(narrow, value)
    return narrow


def _widened_if_shared(value: Tensor, record: ParameterRecord) -> Tensor:
    """Lean steps run side by side, so of two on the same memory one would be lost."""
    owners = [owner for owner in peek_memory(value).owners if owner is not record]
    others = [owner.narrow for owner in owners if owner.narrow is not None and sharing.overlap(owner.narrow, value)]
    if not any(other.requires_grad for other in others) or any(map(states.is_fixed, (record, *owners))):
        return value
    wide, *views = sharing.converted_together([value, *others], value.device, torch.float32)
    for other, view in zip(others, views, strict=True):
        other.data = view
        states.follow(other)
    return wide


@leave_uncompiled
def _set_grad(plain: Callable[[Tensor, Any], None], parameter: Tensor, grad: Any) -> None:
    """A gradient that is made like a lean weight is fp32, and one that is taken from a lean weight is bf16."""
    if isinstance(grad, Tensor) and grad.dtype is not parameter.dtype and parameter.grad_dtype is parameter.dtype:
        if grad.dtype is torch.float32 and peek(parameter).narrow is not None:
            set_grad(parameter, grad)
            return
        if grad.dtype is torch.bfloat16 and parameter.dtype is torch.float32:
            grad = grad.float()
    plain(parameter, grad)


@leave_uncompiled
def _zero_grad(plain: Callable[..., None], owner: nn.Module | Optimizer, /, set_to_none: bool = True) -> None:
    """Note the gradients that are zeros, which the next pass need not widen before it adds to them."""
    plain(owner, set_to_none)
    if set_to_none:
        return
    parameters = parameters_of(owner) if isinstance(owner, Optimizer) else list(owner.parameters())
    for parameter, record in zip(parameters, peek_all(parameters), strict=True):
        if record.narrow is not None and parameter.grad is not None:
            record.zeroed = id(parameter.grad), version(parameter.grad)


def _keep_if_upcast(module: nn.Module, name: str, new: Tensor) -> Tensor | None:
    """Leave a lean weight in its place, if what would replace it is only its cast to fp32.

    Code does that to each 16-bit weight that it finds, lest updates be lost, as peft does when it loads an adapter. It
    would have left an fp32 weight alone, and the optimiser and the other ranks still hold this one.
    """
    old = parameter_table(module).get(name)
    if old is None or peek(old).narrow is None:
        return None
    source = peek_memory(local_part(new)).cast_from
    if source is None or source() is not peek_memory(local_part(old)):
        return None
    with tagging.suspended():
        is_same = torch.equal(local_part(new), local_part(weights.read(old)))
    return old.requires_grad_(new.requires_grad) if is_same else None


def _deep_copy(plain: Callable[..., Tensor], tensor: Tensor, memo: dict[int, Any]) -> Tensor:
    """PyTorch copies a parameter by an op, and any other tensor byte by byte."""
    if not (is_lean(tensor) and tensor.is_leaf) or tagging.is_suspended():
        return plain(tensor, memo)
    if id(tensor) not in memo:
        memo[id(tensor)] = weights.read(tensor).requires_grad_(tensor.requires_grad)
    copy: Tensor = memo[id(tensor)]
    return copy


def _pickle(plain: Callable[..., Any], tensor: Tensor, protocol: int) -> Any:
    """With all its bits."""
    has_remainder = is_lean(tensor) and not tagging.is_suspended() and weights.remainder_of(tensor) is not None
    return plain(weights.export(tensor) if has_remainder else tensor, protocol)


def _pickle_parameter(plain: Callable[..., Any], parameter: Tensor, protocol: int) -> Any:
    """As it is stored, so that a model comes back lean. Its module takes the remainder along."""
    reduced = plain(parameter, protocol)
    if is_lean(parameter):
        tagging.untag(reduced[1][0])
    return reduced


def _to_numpy(plain: Callable[..., Any], tensor: Tensor, **options: Any) -> Any:
    """NumPy has no bf16, so it gets a copy. A write to that would be lost, and is refused."""
    if has_torch_function_unary(tensor) or not tagging.is_tagged(tensor):  # A function mode comes back here.
        return plain(tensor, **options)
    if not is_lean(tensor) and weights.source_of(tensor) is None:
        return plain(tensor, **options)
    array = plain(tensor.float(), **options)
    array.flags.writeable = False
    return array


def _make_new(plain: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    """These old constructors read the device from the tensor's first dispatch key, which a tag would be."""
    if tagging.is_tagged(tensor):
        tensor = torch.empty(0, dtype=tensor.dtype if tagging.is_ignoring() else torch.float32, device=tensor.device)
    return plain(tensor, *args, **kwargs)


def _as_gathered(tensors: list[Tensor]) -> list[Tensor]:
    """A weight may be gathered into tensors that were made like it, and so are fp32."""
    is_wide = any(tensor.dtype is torch.float32 for tensor in tensors)
    return [tensor for tensor in tensors if not (is_wide and is_lean(tensor))]


def _parametrize(parametrizations: nn.Module, modules: Any, original: Tensor, *args: Any, **kwargs: Any) -> None:
    """PyTorch refuses a parametrisation whose result has another dtype than the weight, and that result is fp32."""
    if is_lean(original):
        original.data = original.detach().float()
