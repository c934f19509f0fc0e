"""A packed weight: codes and scales that read as the tensor which they stand for.

It answers ops beneath autograd, so backward saves the packed weight itself, and never the values that an op unpacked.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import ops
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import NO_TORCH_FUNCTION, without_storage
from mezzo.engine.records import peek, record_of
from mezzo.errors import UsageError
from mezzo.kernels import frozen
from mezzo.kernels.operands import HALF, Args, Kwargs, map_arguments, tensors_in
from mezzo.kernels.reference.frozen import bits_of

aten = torch.ops.aten

# Values that are packed at once.
_SLICE = 2**20

_FIX = (
    "Train an adapter on top of it, such as peft's LoRA, or name it in keep_fp32, or prepare the model under a preset "
    "such as bf16, which unpacks it."
)


class PackedWeight(Tensor):
    """A matrix, a stack of matrices, or a convolution's filters. Its dtype is the one that its values are read in.

    The codes' last axis holds the weight's `columns` axes, flattened. A transposed matrix shows that axis second last.
    """

    codes: Tensor
    scales: Tensor
    columns: tuple[int, ...]
    is_transposed: bool

    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(
        cls: type["PackedWeight"],
        codes: Tensor,
        scales: Tensor,
        columns: tuple[int, ...],
        is_transposed: bool,
        dtype: torch.dtype,
    ) -> "PackedWeight":
        shape = [*codes.shape[:-1], *columns]
        if is_transposed:
            shape[-2:] = shape[-1], shape[-2]
        weight: PackedWeight = without_storage(cls, torch.Size(shape), dtype, codes.device)
        vars(weight).update(codes=codes, scales=scales, columns=columns, is_transposed=is_transposed)
        return weight

    def __init__(self, *parts: Any) -> None:
        pass

    @classmethod
    def of(
        cls,
        values: Tensor,
        bits: int,
        dtype: torch.dtype,
        column_axes: int = 1,
        is_transposed: bool = False,
        *,
        device: torch.device | None = None,
    ) -> "PackedWeight":
        """Blocks run along the last `column_axes` axes, or with `is_transposed` along the second last."""
        values = values.detach().mT if is_transposed else values.detach()
        columns = tuple(values.shape[-column_axes:])
        parts = _pack(values.flatten(-column_axes), bits, device or values.device)
        return cls(*parts, columns, is_transposed, dtype)

    @property
    def bits(self) -> int:
        return bits_of(self.codes)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Its values, as a plain tensor."""
        values: Tensor = frozen.unpack(self.codes, self.scales, math.prod(self.columns), dtype or self.dtype)
        values = values.unflatten(-1, self.columns)
        return values.mT if self.is_transposed else values

    def with_parts(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "PackedWeight":
        parts = change(self.codes), change(self.scales)
        return PackedWeight(*parts, self.columns, self.is_transposed, dtype or self.dtype)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            raise UsageError(f"A weight that is packed in int{self.bits} cannot train. {_FIX}")
        if peek(self).is_for_inference:
            record_of(self).is_for_inference = False
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.requires_grad_(value)
        elif name == "data" and isinstance(value, PackedWeight):
            super().__setattr__(name, value)
            vars(self).update({part: vars(value)[part] for part in ("codes", "scales", "columns", "is_transposed")})
        elif name == "data":
            raise _unwritable(self)
        else:
            super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"PackedWeight(int{self.bits}, shape={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A model's parameter is pickled packed. What was detached from one loads without mezzo."""
        if not isinstance(self, nn.Parameter):
            return self.dequantize().__reduce_ex__(protocol)
        return _parameter, (self.codes, self.scales, self.columns, self.is_transposed, self.dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copied = self.with_parts(torch.clone)
        return nn.Parameter(copied, requires_grad=False) if isinstance(self, nn.Parameter) else copied

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return ["codes", "scales"], (self.columns, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], layout: Any, size: Any, stride: Any) -> "PackedWeight":
        return PackedWeight(parts["codes"], parts["scales"], *layout)

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        kwargs = kwargs or {}
        handler = _HANDLERS.get(op)
        result = None if handler is None else handler(*args, **kwargs)
        if result is not None:
            return result
        for name, place in ops.written_arguments(op).items():
            for tensor in tensors_in((args[place] if place < len(args) else kwargs.get(name),), {}):
                if isinstance(tensor, PackedWeight):
                    raise _unwritable(tensor)
        if ops.is_composite(op, "CPU", "CUDA"):  # These arrive whole only where autograd is skipped.
            return ops.call_composite(op, *args, **kwargs)
        args, kwargs = map_arguments(unpacked, args, kwargs)
        return op(*args, **kwargs)


def _pack(matrix: Tensor, bits: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A slice at a time, so that a large table needs no wide temporary, and no wide copy on the device."""
    rows = max(1, _SLICE * len(matrix) // max(1, matrix.numel()))
    if matrix.ndim < 2 or rows >= len(matrix) or device.type == "meta":
        whole: tuple[Tensor, Tensor] = frozen.pack(matrix.to(device), bits)
        return whole
    first = frozen.pack(matrix[:rows].to(device), bits)
    codes, scales = (part.new_empty(len(matrix), *part.shape[1:]) for part in first)
    codes[:rows], scales[:rows] = first
    for start in range(rows, len(matrix), rows):
        place = slice(start, start + rows)
        codes[place], scales[place] = frozen.pack(matrix[place].to(device), bits)
    return codes, scales


def _parameter(*parts: Any) -> Tensor:
    """Pickles name this function."""
    return nn.Parameter(PackedWeight(*parts), requires_grad=False)


def unpacked(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, PackedWeight) else tensor


def _unwritable(weight: PackedWeight) -> UsageError:
    return UsageError(f"A weight that is packed in int{weight.bits} cannot be written to. {_FIX}")


# Each handler returns None for a call that it leaves to the unpacked values.


def _alias(weight: PackedWeight) -> PackedWeight:
    return weight.with_parts(lambda part: part)


def _copy(weight: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """`load_state_dict` copies a weight onto itself, once a hook has loaded it."""
    return weight if source is weight else None


def _to(weight: PackedWeight, *, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    if dtype not in (None, torch.float32, *HALF):
        return None
    non_blocking = options.get("non_blocking", False)
    return weight.with_parts(lambda part: part.to(device or part.device, non_blocking=non_blocking), dtype)


def _transpose(weight: PackedWeight, first: int = -2, second: int = -1) -> PackedWeight | None:
    if len(weight.columns) > 1 or {first % weight.ndim, second % weight.ndim} != {weight.ndim - 2, weight.ndim - 1}:
        return None
    return PackedWeight(weight.codes, weight.scales, weight.columns, not weight.is_transposed, weight.dtype)


def _permute(weight: PackedWeight, axes: list[int]) -> PackedWeight | None:
    *leading, first, second = (axis % weight.ndim for axis in axes)
    return _transpose(weight) if leading == list(range(weight.ndim - 2)) and first > second else None


def _select(weight: PackedWeight, axis: int, index: int) -> PackedWeight | None:
    is_stack = weight.codes.ndim > 2 and axis % weight.ndim == 0
    return weight.with_parts(lambda part: part[index]) if is_stack else None


def _is_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, PackedWeight) and tensor.ndim == 2


def _mm(inputs: Tensor, weight: Any) -> Any:
    if isinstance(inputs, PackedWeight) or not _is_matrix(weight) or inputs.dtype is not weight.dtype:
        return None
    if weight.is_transposed:
        return frozen.linear(inputs, weight.codes, weight.scales, None)
    return frozen.matmul(inputs, weight.codes, weight.scales, weight.size(1))


def _addmm(bias: Tensor, inputs: Tensor, weight: Any, **factors: Any) -> Any:
    is_linear = _is_matrix(weight) and weight.is_transposed and bias.shape == weight.shape[1:] and not factors
    if isinstance(inputs, PackedWeight) or not (is_linear and inputs.dtype is weight.dtype is bias.dtype):
        return None
    return frozen.linear(inputs, weight.codes, weight.scales, bias)


def _embedding(table: Any, tokens: Tensor, *options: Any) -> Tensor | None:
    if not _is_matrix(table) or table.is_transposed:
        return None
    rows: PackedWeight = table.with_parts(lambda part: aten.embedding.default(part, tokens.reshape(-1)))
    return rows.dequantize().view(*tokens.shape, table.size(1))


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.copy_.default: _copy,
    ops.TO_COPY: _to,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    aten.embedding.default: _embedding,
}
