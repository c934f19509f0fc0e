"""What an op would return, worked out on PyTorch's fake tensors and remembered, since layers repeat."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree

from mezzo.kernels.operands import Args, Kwargs, map_arguments, tensors_in

CPU = torch.device("cpu")


class Output(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    storage_bytes: int
    operand: int | None
    """The position, among the op's tensors, of the one whose memory this output uses."""


class Result(NamedTuple):
    leaves: list[Any]
    """An `Output` for each tensor, and anything else as it is."""
    structure: pytree.TreeSpec

    @property
    def outputs(self) -> list[Output]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Output)]


class Shapes:
    def __init__(self) -> None:
        self._fake = fake_tensor.FakeTensorMode(allow_fallback_kernels=False)
        self._known: dict[Hashable, Result | None] = {}

    def result(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result | None:
        """None if the operands' shapes do not settle it."""
        key = op, _describe(args), _describe(tuple(kwargs.items()))
        if key not in self._known:
            self._known[key] = self._infer(op, args, kwargs)
        return self._known[key]

    def _infer(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Result | None:
        with self._fake:
            args, kwargs = map_arguments(_fake_like, args, kwargs | ({"device": CPU} if "device" in kwargs else {}))
            try:
                returned = op(*args, **kwargs)
            except (
                fake_tensor.DataDependentOutputException,
                fake_tensor.DynamicOutputShapeException,
                fake_tensor.UnsupportedOperatorException,
                NotImplementedError,
            ):
                return None
        operands = {operand.untyped_storage(): place for place, operand in enumerate(tensors_in(args, kwargs))}

        def output(tensor: Tensor) -> Output:
            storage = tensor.untyped_storage()
            return Output(tensor.shape, tensor.stride(), tensor.dtype, storage.nbytes(), operands.get(storage))

        leaves, structure = pytree.tree_flatten(returned)
        if any(isinstance(leaf, Tensor) and leaf.layout is not torch.strided for leaf in leaves):
            return None
        return Result([output(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure)


def _fake_like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=CPU)


def _describe(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple([_describe(item) for item in value])
    return type(value), value  # 1, 1.0 and True are equal, but promote differently.
