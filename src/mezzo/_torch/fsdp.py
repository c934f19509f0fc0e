"""FSDP2's group of parameters, taught mezzo's dtypes.

As it comes, a group takes one dtype for all its weights, rounds reduced gradients to that dtype, and needs every rank
to reach the same parameters.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils import _pytree as pytree

from mezzo._torch.autograd import is_in_backward
from mezzo._torch.compiler import never_traced
from mezzo._torch.hooks import unsupported
from mezzo._torch.tensors import local_part, set_grad, untracked_alias


class Member(Protocol):
    """One sharded parameter, as its group needs it."""

    is_gathered_narrow: bool

    def on_gathered(self, gathered: Tensor) -> None:
        """Called once, with the whole weight whose memory FSDP fills and frees from then on."""

    def sends(self, has_gradient: bool) -> bool:
        """Whether this rank's gradient is sent, or zeros in its place."""

    def on_freed(self, gathered: Tensor) -> None: ...


class _Group(FSDPParamGroup):
    _members: list[Member]
    _policy: MixedPrecisionPolicy
    _model_state: Any
    """FSDP's state of the whole model, if this group holds the model's own weights."""
    _gathered: list[nn.Parameter]
    _has_dtypes = False

    def _init_mp_dtypes(self) -> None:
        as_stored = dataclasses.replace(self._policy, param_dtype=None)
        for parameter, member in zip(self.fsdp_params, self._members, strict=True):
            parameter.init_dtype_attrs(self._policy if member.is_gathered_narrow else as_stored)
        self._orig_dtype = self._reduce_dtype = self._policy.reduce_dtype
        self._has_dtypes = True

    def pre_forward(self, *arguments: Any) -> Any:
        # The model's own weights stay gathered until backward. If none came, they may be a step old by now.
        if self._model_state and self._training_state is TrainingState.IDLE:
            self._to_sharded()
        result = super().pre_forward(*arguments)
        if not (self._has_dtypes and self._gathered):
            raise unsupported("FSDP")
        return result

    def wait_for_unshard(self) -> None:
        with torch.inference_mode(False), torch.no_grad():  # The gathered weights are made once, and must train later.
            super().wait_for_unshard()

    def _to_unsharded(self) -> None:
        super()._to_unsharded()
        if self._gathered:
            return
        self._gathered = [parameter.unsharded_param for parameter in self.fsdp_params]
        for member, gathered in zip(self._members, self._gathered, strict=True):
            member.on_gathered(gathered)
            if self._model_state and gathered.requires_grad:
                # FSDP learns of backward from the outputs' hooks, and sets none on a distribution or the like.
                gathered.register_hook(lambda _: self._model_state._register_root_post_backward_final_callback())

    def post_forward(self, module: nn.Module, input: Any, output: Any) -> Any:
        for member, gathered in zip(self._members, self._gathered, strict=False):
            member.on_freed(gathered)
        if any(map(self._is_borrowed, pytree.tree_leaves(output))):
            output = pytree.tree_map_only(self._is_borrowed, self._make_own, output)
        output = super().post_forward(module, input, output)
        if self._model_state and not is_in_backward():
            if not torch.is_grad_enabled():
                self._to_sharded()
            for parameter in self.fsdp_params:  # Or a freeze or an edit before backward would reach only the copy.
                parameter._setattr_on_modules(parameter.sharded_param)
        return output

    @never_traced
    def pre_backward(self, *arguments: Any) -> None:
        for parameter in self.fsdp_params if self._model_state and self.is_unsharded else ():
            parameter._setattr_on_modules(parameter.unsharded_param)
        super().pre_backward(*arguments)

    def _is_borrowed(self, value: object) -> bool:
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            return False
        return (value.requires_grad and value._base is not None) or self._is_weight(value)

    def _is_weight(self, tensor: Tensor) -> bool:
        memory = tensor.untyped_storage().data_ptr()
        return any(memory == gathered.untyped_storage().data_ptr() for gathered in self._gathered)

    def _make_own(self, tensor: Tensor) -> Tensor:
        """A weight's memory is about to be freed. A view would lose FSDP's backward hook to an in-place op."""
        return tensor.clone() if self._is_weight(tensor) or not tensor.is_contiguous() else untracked_alias(tensor)

    @never_traced
    def post_backward(self, *unused: Any) -> None:
        trained = [pair for pair in zip(self._members, self._gathered, strict=False) if pair[1].requires_grad]
        dtypes = {gathered.grad_dtype for _, gathered in trained}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        for member, gathered in trained:
            grad: Any = gathered.grad
            is_sent = member.sends(grad is not None)
            set_grad(gathered, grad.to(dtype) if is_sent else gathered.new_zeros(gathered.shape, dtype=dtype))
        super().post_backward(*unused)

    def finalize_backward(self) -> None:
        # A block that reentrant checkpointing ran twice is gathered again, with a gradient that FSDP would not send.
        if self.is_unsharded:
            self.post_backward()
            self._training_state = TrainingState.IDLE
        super().finalize_backward()


_OVERRIDDEN = (
    "_init_mp_dtypes",
    "wait_for_unshard",
    "_to_unsharded",
    "pre_backward",
    "post_backward",
    "finalize_backward",
)
if not all(hasattr(FSDPParamGroup, name) for name in _OVERRIDDEN):
    raise unsupported("FSDP")


def default_group() -> Any:
    return dist.distributed_c10d._get_default_group()


def take_over(
    module: Any,
    policy: MixedPrecisionPolicy,
    rows: Mapping[tuple[nn.Module, str], Tensor],
    make_member: Callable[[Tensor, Tensor], Member],
    is_model: bool,
) -> None:
    """Put this rank's `rows` into a module that FSDP was given with empty parameters in their places.

    `make_member` gets each of them, and the `DTensor` parameter that shares its memory.
    """
    state = module._get_fsdp_state()
    group = state._fsdp_param_group
    if group is None:
        return
    group.__class__ = _Group
    group._members = []
    group._gathered = []
    group._policy = policy
    group._model_state = state if is_model else None
    for parameter in group.fsdp_params:
        local = rows[parameter._module_info.module, parameter._module_info.param_name]
        whole = nn.Parameter(parameter.to_sharded_dtensor(local.detach()), local.requires_grad)
        whole.grad_dtype = None  # Or a reduced gradient would be rounded to the weight's.
        parameter._setattr_on_modules(whole)
        parameter.reset_sharded_param()  # It pads a short shard, into new memory.
        local.data = local_part(whole)
        group._members.append(make_member(local, whole))


def enter_at_any_layer(model: Any, layers: Collection[nn.Module]) -> None:
    """Make a call of one of `layers` count as a call of the model, so that `encode` and `model.encoder(x)` work."""
    state = model._get_fsdp_state()
    entries = []

    def enter(layer: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and state._training_state is TrainingState.IDLE:
            entries.append(layer)
            state._pre_forward(model, (), {})

    def leave(layer: nn.Module, args: Any, output: Any) -> Any:
        if torch.compiler.is_compiling() or not entries or entries[-1] is not layer:
            return None
        return state._post_forward(model, entries.pop(), output)

    for layer in layers:
        layer.register_forward_pre_hook(enter, prepend=True)
        layer.register_forward_hook(leave, always_call=True)
