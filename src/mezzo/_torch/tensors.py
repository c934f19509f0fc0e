"""What PyTorch knows about a tensor and does not make public."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

TRACED_TYPES = (FakeTensor, FunctionalTensor)
"""What stands in for a plain tensor while a graph is traced."""
NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
"""As a subclass's `__torch_function__`, it keeps Python out of the reading of a shape or a dtype."""
PARAMETER_MARK = "_is_param"
"""The attribute that `nn.Parameter` sets on a subclass, in place of wrapping it."""

# These are called for every weight in every step, so they add no Python frame.
version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""How many times a tensor, or a view of it, has been written in place."""
base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
"""The tensor that this one is a view of."""
sparse_values: Callable[[Tensor], Tensor] = operator.methodcaller("_values")
"""A sparse tensor's values, coalesced or not."""
storage_address: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
storage_users: Callable[[int], int] = torch._C._storage_Use_Count
USERS_WITH_NO_ALIAS = 2
"""A tensor, and the Python object for its storage."""
put_grad: Callable[[Tensor, Tensor | None], None] = torch._C.TensorBase.grad.__set__  # type: ignore[union-attr]
"""`tensor.grad = grad`, past mezzo's own hook on that."""
unscale_and_check: Callable[[list[Tensor], Tensor, Tensor], None] = torch._amp_foreach_non_finite_check_and_unscale_
"""`GradScaler`'s kernel, of (gradients, flag, factor): it multiplies in place, and sets the flag at an inf or a NaN."""
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
is_func_wrapper: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether `torch.func` has wrapped this tensor."""
is_batched_gradient: Callable[[Tensor], bool] = torch._C._functorch.is_legacy_batchedtensor
"""Whether this gradient hides the batch of `is_grads_batched=True`."""


def is_channels_last(tensor: Tensor) -> bool:
    return suggest_memory_format(tensor) is torch.channels_last


def set_grad(tensor: Tensor, grad: Tensor | None) -> None:
    """Set `.grad` to a tensor of any dtype. PyTorch's own switch for that, `grad_dtype`, cannot be turned off again."""
    accepted: Any = tensor.grad_dtype if tensor.is_leaf else tensor.dtype
    if grad is None or accepted in (None, grad.dtype):
        put_grad(tensor, grad)
    else:
        holder = grad.to(accepted) if grad.is_sparse else grad.new_empty((), dtype=accepted).expand(tensor.shape)
        put_grad(tensor, holder)
        holder.data = grad


@contextmanager
def holding(parameter: Tensor, value: Tensor) -> Iterator[Callable[[], None]]:
    """Have a parameter hold `value` for a block, with no gradient at first. The block gets a call that swaps the two.

    Setting `.data` to another dtype would drop the node that accumulates its gradients, and DDP's hook with it.
    """
    other = value.detach().requires_grad_(parameter.requires_grad)
    torch._C._swap_tensor_impl(parameter, other)
    for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if getattr(parameter, hooks):
            setattr(parameter, hooks, getattr(parameter, hooks))
    swap = functools.partial(torch._C._swap_tensor_impl, parameter, other)
    try:
        yield swap
    finally:
        swap()


def log_softmax_into(result: Tensor, logits: Tensor, dim: int) -> None:
    torch._log_softmax(logits, dim, False, out=result)


def untracked_alias(tensor: Tensor) -> Tensor:
    """The same memory as a tensor that autograd does not take for a view."""
    alias: Tensor = torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return alias


def is_dtensor(tensor: Any) -> bool:
    """Asked without the half second that importing that class takes."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """What this rank holds of a tensor, outside autograd."""
    return getattr(tensor, "_local_tensor", tensor)


def dtensor_like(model: Any, part: Tensor) -> Tensor:
    """The `DTensor`, laid out as `model`, of which this rank holds `part`. `from_local` would move the part."""
    spec = model._spec
    spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=part.dtype))
    dtensor: Tensor = type(model)(part.detach(), spec, requires_grad=False)
    return dtensor


def without_storage(kind: type[Tensor], shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    """A tensor of a subclass that answers every op in its `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def strided_without_storage(kind: type[Tensor], like: Tensor, device: torch.device) -> Any:
    """As `without_storage`, with the shape, strides and dtype of `like`."""
    layout = like.shape, like.stride(), like.storage_offset()
    return Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)


def swap(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors`, also while a graph has saved one of them. The graph keeps the old values."""
    first.__class__, second.__class__ = second.__class__, first.__class__
    first.__dict__, second.__dict__ = second.__dict__, first.__dict__
    torch._C._swap_tensor_impl(first, second)


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_memory(tensor: Tensor) -> bool:
    """Whether it has memory to read. Autograd's efficient zeros and the wrappers of `torch.func` have none."""
    return not tensor._is_zerotensor() and torch._C._has_storage(tensor)


def storage_key(tensor: Tensor) -> int:
    """A number that a tensor shares with its views, and with no other live tensor."""
    return int(tensor.untyped_storage()._cdata)


def is_aliased(tensor: Tensor) -> bool:
    """Whether another tensor shares its memory. A NumPy view holds such a tensor."""
    return storage_users(storage_address(tensor.untyped_storage())) > USERS_WITH_NO_ALIAS


def is_foreign(tensor: Tensor) -> bool:
    """Whether its memory is NumPy's or a file's, or NumPy has ever viewed it."""
    return not tensor.untyped_storage().resizable()


def inner_tensors(tensor: Any) -> list[Tensor] | None:
    """The tensors that a subclass such as a quantised weight wraps, or None if it is no wrapper."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return None
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def concatenate_flat(tensors: Sequence[Tensor]) -> Tensor:
    """`torch.cat` of the flattened tensors, with no Python object made for each."""
    flat: Tensor = torch._C._nn.flatten_dense_tensors(list(tensors))
    return flat


def copy_from_flat(tensors: Sequence[Tensor], flat: Tensor) -> None:
    """Undo `concatenate_flat`, into the tensors."""
    torch._foreach_copy_(list(tensors), torch._C._nn.unflatten_dense_tensors(flat, list(tensors)))
