"""FSDP's group of parameters, taught mezzo's dtypes.

As it comes, a group takes one dtype for all its weights, rounds reduced gradients to that dtype, and needs every rank
to reach the same parameters. This is the one file that uses its private names.
"""

import dataclasses
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.utils import _pytree as pytree

from mezzo._torch.compiler import never_traced
from mezzo.distributed.arrivals import is_muted
from mezzo.engine import keep, rounded_weights, weight_cache
from mezzo.engine.optim import weights
from mezzo.errors import MezzoError
from mezzo.shards import Shard, held


class Unit(FSDPParamGroup):
    _shards: list[Shard]
    _narrowed: Mapping[Tensor, str]
    _model_state: Any
    """FSDP's state of the whole model, if this unit holds the model's own weights."""
    _is_dressed: bool

    def _init_mp_dtypes(self) -> None:
        as_stored = dataclasses.replace(self.mp_policy, param_dtype=None)
        for parameter, shard in zip(self.fsdp_params, self._shards, strict=True):
            parameter.init_dtype_attrs(self.mp_policy if shard.local in self._narrowed else as_stored)
        self._orig_dtype = self._reduce_dtype = self.mp_policy.reduce_dtype

    def pre_forward(self, *arguments: Any) -> Any:
        # The model's own weights stay gathered until backward. If none came, they may be a step old by now.
        if self._model_state and self._training_state is TrainingState.IDLE:
            self._to_sharded()
        return super().pre_forward(*arguments)

    def wait_for_unshard(self) -> None:
        with torch.inference_mode(False), torch.no_grad():  # The gathered weights are made once, and must train later.
            super().wait_for_unshard()

    def _to_unsharded(self) -> None:
        super()._to_unsharded()
        if not self._is_dressed:
            self._is_dressed = True
            for shard, gathered in self._gathered():
                shard.attach(gathered)
                keep.mark_matrices([gathered], keep.is_kept_matrix(shard.local))
                rounded_weights.inherit(gathered, shard.local, self._narrowed.get(shard.local))
                if self._model_state and gathered.requires_grad:
                    # FSDP learns of backward from the outputs' hooks, and sets none on a distribution or the like.
                    gathered.register_hook(lambda _: self._model_state._register_root_post_backward_final_callback())

    def post_forward(self, module: nn.Module, input: Any, output: Any) -> Any:
        weight_cache.clear()  # Or a region would come to hold a 16-bit copy of the whole model.
        if any(map(self._is_borrowed, pytree.tree_leaves(output))):
            output = pytree.tree_map_only(self._is_borrowed, self._make_own, output)
        output = super().post_forward(module, input, output)
        if self._model_state and torch._C._current_graph_task_id() == -1:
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
        return any(memory == gathered.untyped_storage().data_ptr() for _, gathered in self._gathered())

    def _make_own(self, tensor: Tensor) -> Tensor:
        """A weight's memory is about to be freed. A view would lose FSDP's backward hook to an in-place op."""
        if self._is_weight(tensor) or not tensor.is_contiguous():
            return tensor.clone()
        alias: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
        return alias

    @never_traced
    def post_backward(self, *unused: Any) -> None:
        trained = [(shard, gathered) for shard, gathered in self._gathered() if gathered.requires_grad]
        dtypes = {gathered.dtype for _, gathered in trained}
        dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
        for shard, gathered in trained:
            if gathered.grad is None or is_muted():
                weights.set_grad(gathered, gathered.new_zeros(gathered.shape, dtype=dtype))
            else:
                weights.set_grad(gathered, gathered.grad.to(dtype))
                shard.reached = True
        super().post_backward(*unused)

    def finalize_backward(self) -> None:
        # A block that reentrant checkpointing ran twice is gathered again, with a gradient that FSDP would not send.
        if self.is_unsharded:
            self.post_backward()
            self._training_state = TrainingState.IDLE
        super().finalize_backward()

    def _gathered(self) -> Iterator[tuple[Shard, nn.Parameter]]:
        if self._is_dressed:
            yield from zip(self._shards, (parameter.unsharded_param for parameter in self.fsdp_params), strict=True)


if missing := [
    name for name in ("_init_mp_dtypes", "_to_unsharded", "finalize_backward") if not hasattr(FSDPParamGroup, name)
]:
    raise MezzoError(f"The FSDP of torch {torch.__version__} has no {missing[0]}. Use torch 2.13, or strategy='ddp'.")


def adopt(
    module: Any,
    originals: Mapping[tuple[nn.Module, str], Tensor],
    rows: Mapping[Tensor, slice],
    narrowed: Mapping[Tensor, str],
    is_model: bool,
) -> None:
    """Put the shards into a module that FSDP took over with empty parameters in their places."""
    if (group := module._get_fsdp_state()._fsdp_param_group) is None:
        return
    group.__class__ = Unit
    group._shards, group._narrowed, group._is_dressed = [], narrowed, False
    group._model_state = module._get_fsdp_state() if is_model else None
    for parameter in group.fsdp_params:
        local = originals[parameter._module_info.module, parameter._module_info.param_name]
        whole = nn.Parameter(parameter.to_sharded_dtensor(local.detach()), local.requires_grad)
        parameter._setattr_on_modules(whole)
        parameter.reset_sharded_param()  # It pads a short shard, into new memory.
        local.data, whole.grad_dtype = held(whole), None
        group._shards.append(shard := Shard(local, whole, rows[local]))
        shard.attach(local, whole)


def enter_at_any_layer(model: Any, layers: Collection[nn.Module]) -> None:
    """Make a call of one of `layers` count as a call of the model, so that `encode` and `model.encoder(x)` work."""
    state, entries = model._get_fsdp_state(), []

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
