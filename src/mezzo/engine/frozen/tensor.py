"""A packed weight: codes and scales that read as the tensor which they stand for.

It answers ops beneath autograd, so backward saves the packed weight itself, and never the values that an op unpacked.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from mezzo import hardware
from mezzo._torch import ops
from mezzo._torch.autograd import is_in_backward
from mezzo._torch.compiler import is_tracing
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import without_storage
from mezzo.engine.frozen import derived
from mezzo.engine.frozen.derived import Unstored
from mezzo.engine.records import peek, record_of
from mezzo.kernels import frozen
from mezzo.kernels.operands import HALF, Args, Kwargs
from mezzo.kernels.reference.frozen import bits_of

aten = torch.ops.aten

PARTS = ("codes", "scales", "columns", "is_transposed")
# Values that are packed at once.
_SLICE = 2**20


class PackedWeight(Unstored):
    """A matrix, a stack of matrices, or a convolution's filters. Its dtype is the one that its values are read in.

    The codes' last axis holds the weight's `columns` axes, flattened. A transposed matrix shows that axis second last.
    """

    codes: Tensor
    scales: Tensor
    columns: tuple[int, ...]
    is_transposed: bool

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
        parts = self.codes, self.scales
        if is_tracing() and is_in_backward():  # A compiler would merge this call with forward's, and keep the values.
            parts = self.codes[None], self.scales[None]
        values: Tensor = frozen.unpack(*parts, math.prod(self.columns), dtype or self.dtype)
        values = values.view(*self.codes.shape[:-1], *self.columns)
        return values.mT if self.is_transposed else values

    def with_parts(self, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> "PackedWeight":
        parts = change(self.codes), change(self.scales)
        return PackedWeight(*parts, self.columns, self.is_transposed, dtype or self.dtype)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if not mode and peek(self).is_for_inference:
            record_of(self).is_for_inference = False
        return super().requires_grad_(mode)

    def share_memory_(self) -> Tensor:
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data" and isinstance(value, PackedWeight):
            Tensor.__setattr__(self, name, value)
            vars(self).update({part: vars(value)[part] for part in PARTS})
        else:
            super().__setattr__(name, value)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        has_values = type(self.codes) is Tensor and not self.is_meta
        values = self.dequantize() if has_values else f"shape={tuple(self.shape)}, dtype={self.dtype}"
        return f"PackedWeight(int{self.bits}, {values})"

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
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        result = None
        if op in _VIEWS and isinstance(args[0], PackedWeight):
            result = derived.viewing(_VIEWS[op], *args, **kwargs)
        elif op in _HANDLERS:
            result = _HANDLERS[op](*args, **kwargs)
        return derived.call(op, args, kwargs) if result is None else result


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


# Each handler returns None for a call that it leaves to the unpacked values.


def _alias(weight: PackedWeight) -> PackedWeight:
    return weight.with_parts(lambda part: part)


def _copy(weight: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    """`load_state_dict` copies a weight onto itself, once a hook has loaded it."""
    return weight if source is weight else None


def _to(weight: PackedWeight, *, dtype: torch.dtype | None = None, device: Any = None, **options: Any) -> Any:
    if dtype not in (None, torch.float32, *HALF) or options.get("layout", torch.strided) is not torch.strided:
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


def _has_rows(weight: PackedWeight, axis: int) -> bool:
    """Whether this axis is the first of the codes, so that a run along it is a run of memory."""
    return axis % weight.ndim == (1 if weight.is_transposed and weight.ndim == 2 else 0)


def _select(weight: PackedWeight, axis: int, index: int) -> Tensor | None:
    if not _has_rows(weight, axis) or not -weight.size(axis) <= index < weight.size(axis):
        return None
    if weight.codes.ndim > 2:
        return weight.with_parts(lambda part: part[index])
    row = weight.with_parts(lambda part: part[index][None])
    selected: Tensor = derived.call(aten.select.int, (row, axis, 0), {})
    return selected


def _slice(
    weight: PackedWeight, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> PackedWeight | None:
    is_run = _has_rows(weight, axis) and step == 1 and weight.codes[start:end].numel() > 0
    return weight.with_parts(lambda part: part[start:end]) if is_run else None


def _split(weight: PackedWeight, sizes: int | list[int], axis: int = 0) -> list[PackedWeight] | None:
    if not _has_rows(weight, axis) or (isinstance(sizes, list) and 0 in sizes):
        return None
    pairs = zip(weight.codes.split(sizes), weight.scales.split(sizes), strict=True)
    return [PackedWeight(*parts, weight.columns, weight.is_transposed, weight.dtype) for parts in pairs]


def _unbind(weight: PackedWeight, axis: int = 0) -> list[Any] | None:
    return [_select(weight, axis, index) for index in range(weight.size(axis))] if _has_rows(weight, axis) else None


def _index(weight: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    """Rows of a table, or experts of a stack. Only those are unpacked."""
    rows = indices[0]
    if not isinstance(weight, PackedWeight) or not _has_rows(weight, 0):
        return None
    if len(indices) > 1 or rows is None or rows.dtype not in (torch.int32, torch.int64) or rows.numel() == 0:
        return None
    picked = weight.with_parts(lambda part: part[rows.reshape(-1)])
    copied: Tensor = derived.call(aten.clone.default, (picked,), {}) if weight.ndim > 2 else picked.dequantize()
    return copied if rows.ndim == 1 else copied.view(*rows.shape, *weight.shape[1:])


def _index_select(weight: Tensor, axis: int, rows: Tensor) -> Tensor | None:
    return _index(weight, [rows.reshape(-1)]) if axis % weight.ndim == 0 else None


def _is_matrix(tensor: Tensor) -> bool:
    return isinstance(tensor, PackedWeight) and tensor.codes.ndim == 2 and len(tensor.columns) == 1


def _mm(inputs: Any, weight: Any) -> Any:
    if _is_matrix(inputs) and not isinstance(weight, Unstored):
        product = _mm(weight.t(), _transpose(inputs))
        return None if product is None else product.t().contiguous()
    if isinstance(inputs, Unstored) or not _is_matrix(weight) or inputs.dtype is not weight.dtype:
        return None
    if inputs.shape[1:] != weight.shape[:1]:  # PyTorch has the message for that.
        return None
    if weight.is_transposed:
        return frozen.linear(inputs, weight.codes, weight.scales, None)
    return frozen.matmul(inputs, weight.codes, weight.scales, weight.size(1))


def _grouped_mm(inputs: Tensor, stack: Tensor, ends: Tensor | None = None, *others: Any, **options: Any) -> Any:
    """Each expert that has tokens multiplies them from its codes. Which ones have any, the host must be told."""
    is_plain = not isinstance(inputs, Unstored) and inputs.ndim == 2 and inputs.dtype is stack.dtype
    if not (is_plain and isinstance(stack, PackedWeight) and stack.codes.ndim == 3) or ends is None:
        return None
    if any(other is not None for other in (*others, *options.values())) or len(ends) != len(stack):
        return None
    if is_tracing() or inputs.is_meta or hardware.is_capturing(inputs.device) or inputs.size(1) != stack.size(1):
        return None
    result = inputs.new_zeros(len(inputs), stack.size(2))
    for expert, (start, end) in enumerate(itertools.pairwise([0, *ends.tolist()])):
        if start < end:
            result[start:end] = _mm(inputs[start:end], _select(stack, 0, expert))
    return result


def _addmm(bias: Tensor, inputs: Tensor, weight: Any, **factors: Any) -> Any:
    is_linear = _is_matrix(weight) and weight.is_transposed and bias.shape == weight.shape[1:] and not factors
    is_plain = not (isinstance(inputs, Unstored) or isinstance(bias, Unstored))
    if not (is_linear and is_plain and inputs.dtype is weight.dtype is bias.dtype):
        return None
    if inputs.shape[1:] != weight.shape[:1]:
        return None
    return frozen.linear(inputs, weight.codes, weight.scales, bias)


def _embedding(table: Any, tokens: Tensor, *options: Any) -> Tensor | None:
    if not _is_matrix(table) or table.is_transposed:
        return None
    if tokens.numel() == 0:
        return tokens.new_empty((*tokens.shape, table.size(1)), dtype=table.dtype)
    rows: PackedWeight = table.with_parts(lambda part: aten.embedding.default(part, tokens.reshape(-1)))
    return rows.dequantize().view(*tokens.shape, table.size(1))


_VIEWS: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
    aten.select.int: _select,
    aten.slice.Tensor: _slice,
    aten.split.Tensor: _split,
    aten.split_with_sizes.default: _split,
    aten.unbind.int: _unbind,
}
_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.copy_.default: _copy,
    ops.TO_COPY: _to,
    aten.index.Tensor: _index,
    aten.index_select.default: _index_select,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
    ops.GROUPED_MM: _grouped_mm,
    aten.embedding.default: _embedding,
}
