"""Tensors that work out their values from a packed weight each time that an op reads them.

A view of a packed weight is one, so that a write to it is refused and not lost. So is a scaled or rearranged copy that
a model makes on its way to a matmul, so that backward keeps the recipe and not the values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mezzo._torch import ops
from mezzo._torch.compiler import has_symbols, is_tracing
from mezzo._torch.modes import without_modes
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import NO_TORCH_FUNCTION, PARAMETER_MARK, strided_without_storage, swap
from mezzo.engine import weight_cache
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF, Args, Kwargs, map_arguments, tensors_in

Recipe = Callable[[], Tensor]

_REARRANGING = frozenset(["clone", "_to_copy", "_unsafe_view", "cat", "stack", "flip", "constant_pad_nd", "repeat"])
# A recipe holds copies of its other operands, so each must be this many times smaller than the weight.
_SMALLER = 8


def refusal(action: str) -> UsageError:
    return UsageError(
        f"A packed weight cannot {action}. Train an adapter on top of it, such as peft's LoRA, or change it before "
        "rt.prepare, or name it in keep_fp32, or prepare the model under a preset such as bf16, which unpacks it. "
        "weight.clone() is a plain tensor with its values."
    )


class Unstored(Tensor):
    """It holds no values, and reads as a tensor that does."""

    __torch_function__ = NO_TORCH_FUNCTION

    def __init__(self, *parts: Any) -> None:
        pass

    @property
    def is_weight(self) -> bool:
        """Whether it is a packed weight or a view of one, and not a copy."""
        return True

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode and self.is_weight:
            raise refusal("train")
        return super().requires_grad_(mode)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "data":
            raise refusal("be written to")
        else:
            super().__setattr__(name, value)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.dequantize().numpy(force=force)
        array.flags.writeable = False  # A write would not reach the weight.
        return array

    def tolist(self) -> Any:
        return self.dequantize().tolist()


@dataclasses.dataclass(eq=False)
class _Source:
    """What a tensor shares with its views."""

    recipe: Recipe
    is_weight: bool
    values: Tensor | None = None
    """Those of a copy that has been written to."""


class _Step(NamedTuple):
    op: OpOverload
    args: Args
    kwargs: Kwargs
    place: int | None
    """Among the results, if the op has several."""

    def after(self, earlier: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        def view_of(values: Tensor) -> Any:
            views = self.op(earlier(values), *self.args, **self.kwargs)
            return views if self.place is None else views[self.place]

        return view_of


class Derived(Unstored):
    source: _Source
    view_of: Callable[[Tensor], Tensor]
    layout_: Tensor
    """On the meta device."""

    @staticmethod
    def __new__(
        cls: type["Derived"], source: _Source, view_of: Callable[[Tensor], Tensor], layout: Tensor, device: torch.device
    ) -> "Derived":
        derived: Derived = strided_without_storage(cls, layout, device)
        vars(derived).update(source=source, view_of=view_of, layout_=layout)
        return derived

    @property
    def is_weight(self) -> bool:
        return self.source.is_weight

    def dequantize(self) -> Tensor:
        return self.view_of(self.source.recipe() if self.source.values is None else self.source.values)

    def __setattr__(self, name: str, value: Any) -> None:
        """A copy that becomes a parameter, or is given other memory, is a plain tensor from then on."""
        if name not in (PARAMETER_MARK, "data") or self.is_weight:
            super().__setattr__(name, value)
        elif name == "data":
            swap(self, unpacked(value).detach().requires_grad_(self.requires_grad))
        else:
            swap(self, nn.Parameter(self.dequantize(), self.requires_grad))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self.dequantize())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.dequantize().clone()

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        return call(op, args, kwargs or {})


class View(Derived):
    """Of a packed weight. A compiler can take it apart and rebuild it, from the weight and the ops that led to it."""

    weight: Tensor
    steps: tuple[_Step, ...]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[_Step, ...]]:
        return ["weight"], self.steps

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], steps: tuple[_Step, ...], size: Any, stride: Any) -> Tensor:
        return _replay(parts["weight"], steps)


def unpacked(tensor: Tensor) -> Tensor:
    """A plain tensor, laid out as this one says that it is."""
    if not isinstance(tensor, Unstored):
        return tensor
    return tensor.dequantize().contiguous() if tensor.is_contiguous() else tensor.dequantize()


def call(op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """Any op, on operands of which some are unstored."""
    written = [args[at] if at < len(args) else kwargs.get(name) for name, at in ops.written_arguments(op).items()]
    targets = [tensor for tensor in tensors_in(tuple(written), {}) if isinstance(tensor, Unstored)]
    if any(target.is_weight for target in targets):
        raise refusal("be written to")
    if ops.is_composite(op, "CPU", "CUDA"):  # These arrive whole only where autograd is skipped.
        return ops.call_composite(op, *args, **kwargs)
    if targets and ops.is_view(op):
        return _reshape_in_place(op, args, kwargs)
    for target in targets:
        if isinstance(target, Derived) and target.source.values is None:
            target.source.values = target.source.recipe()
    if op.is_view and isinstance(args[0], Unstored) and not (is_tracing() and has_symbols(args[0].shape, args[1:])):
        return viewing(functools.partial(_view, op), *args, **kwargs)
    if op is ops.TO_COPY and is_tracing() and _is_cast_of_view(args[0], kwargs):
        return _replay(op(args[0].weight, **kwargs), args[0].steps)
    if not is_tracing() and _is_worth_a_recipe(op, args, kwargs):  # A compiler chooses for itself what to keep.
        return _copy(op, args, kwargs)
    plain_args, plain_kwargs = map_arguments(unpacked, args, kwargs)
    return op(*plain_args, **plain_kwargs)


def viewing(make: Callable[..., Any], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """A view shares its base's version counter, which a tensor that is made in inference mode would lack."""
    if not torch.is_inference_mode_enabled() or tensor.is_inference():
        return make(tensor, *args, **kwargs)
    with torch.inference_mode(False):
        return make(tensor, *args, **kwargs)


def _derived(tensor: Tensor) -> Derived:
    if isinstance(tensor, Derived):
        return tensor
    source = _Source(lambda: unpacked(tensor), is_weight=True)
    return Derived(source, lambda values: values, _layout(tensor), tensor.device)


def _layout(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Derived):
        return tensor.layout_
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _view(op: OpOverload, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    with without_modes():  # The layouts are no part of a traced graph.
        parent = _derived(tensor)
        layouts = op(parent.layout_, *args, **kwargs)

    def make(layout: Tensor, place: int | None) -> Derived:
        step = _Step(op, args, kwargs, place)
        view = (View if parent.is_weight else Derived)(parent.source, step.after(parent.view_of), layout, tensor.device)
        if isinstance(view, View):
            view.weight = tensor.weight if isinstance(tensor, View) else tensor
            view.steps = (*tensor.steps, step) if isinstance(tensor, View) else (step,)
        return view

    if isinstance(layouts, Tensor):
        return make(layouts, None)
    return [make(layout, place) for place, layout in enumerate(layouts)]


def _replay(tensor: Tensor, steps: tuple[_Step, ...]) -> Tensor:
    for step in steps:
        views = _view(step.op, tensor, *step.args, **step.kwargs)
        tensor = views if step.place is None else views[step.place]
    return tensor


def _is_cast_of_view(tensor: Tensor, options: Kwargs) -> bool:
    """Whether it is the same view of the weight in another dtype, which stays packed."""
    is_view = isinstance(tensor, View) and tensor.dtype is tensor.weight.dtype
    return is_view and options.keys() == {"dtype"} and options["dtype"] in (torch.float32, *HALF)


def _reshape_in_place(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
    tensor: Derived = args[0]
    earlier = tensor.view_of
    others = args[1:]
    tensor.view_of = lambda values: op(earlier(values).detach(), *others, **kwargs)
    op(tensor.layout_, *others, **kwargs)
    with without_modes():
        op(*args, **kwargs)
    return tensor


def _is_worth_a_recipe(op: OpOverload, args: Args, kwargs: Kwargs) -> bool:
    """Outside a model's forward, a copy is the user's to keep, and so a plain tensor."""
    if not (torch.is_grad_enabled() and weight_cache.is_in_model()) or ops.written_arguments(op):
        return False
    if not (ops.is_elementwise(op) or ops.name_of(op) in _REARRANGING):
        return False
    operands = tensors_in(args, kwargs)
    largest = max((operand for operand in operands if isinstance(operand, Unstored)), key=Tensor.numel)
    if kwargs.get("device") not in (None, largest.device):
        return False
    size = largest.numel()
    return all(_has_recipe(operand) or operand.numel() * _SMALLER <= size for operand in operands)


def _has_recipe(tensor: Tensor) -> bool:
    return tensor.source.values is None if isinstance(tensor, Derived) else isinstance(tensor, Unstored)


def _recipe_of(tensor: Tensor) -> Recipe:
    """For its values as they are now, whatever is written to it later."""
    if not _has_recipe(tensor):
        values = unpacked(tensor).detach().clone()
        return lambda: values
    derived = _derived(tensor)
    view_of = derived.view_of
    recipe = derived.source.recipe
    return lambda: view_of(recipe())


def _copy(op: OpOverload, args: Args, kwargs: Kwargs) -> Tensor:
    operands = tensors_in(args, kwargs)
    device = next(operand.device for operand in operands if isinstance(operand, Unstored))
    recipes = list(map(_recipe_of, operands))
    args, kwargs = map_arguments(_layout, args, {name: kwargs[name] for name in kwargs.keys() - {"device"}})
    layout = op(*args, **kwargs)
    strides = layout.stride()

    def recipe() -> Tensor:
        waiting = iter(recipes)
        plain_args, plain_kwargs = map_arguments(lambda _: next(waiting)(), args, kwargs)
        values: Tensor = op(*plain_args, **plain_kwargs)
        return values if values.stride() == strides else values.new_empty_strided(values.shape, strides).copy_(values)

    return Derived(_Source(recipe, is_weight=False), lambda values: values, layout, device)
