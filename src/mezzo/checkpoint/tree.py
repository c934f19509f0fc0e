"""Nested Python state as strict JSON plus a table of dense tensors, and back, with no loss and no pickle.

None, booleans, strings, lists and ordinary numbers are themselves. Any other value is `{tag: content}`.
"""

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from mezzo._torch.state_dicts import has_metadata, metadata_of, uncoalesced_parts, with_metadata
from mezzo.checkpoint import packed
from mezzo.checkpoint.tensor_files import DTYPES
from mezzo.checkpoint.tensors import dtype_name, identity
from mezzo.engine.frozen.state_dicts import packed_in
from mezzo.engine.shards import is_spread
from mezzo.errors import UsageError

Json = Any
Where = tuple[object, ...]

_MAX_DEPTH = 64
_SEQUENCES = {kind.__name__: kind for kind in (tuple, set, frozenset, torch.Size)}
_MAPPINGS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_FACTORIES = {kind.__name__: kind for kind in (dict, list, set, int, float)}
_LAZY: dict[str, Any] = {kind.__name__: kind for kind in (UninitializedParameter, UninitializedBuffer)}
_TORCH_DTYPES = {dtype_name(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_ROW_LAYOUTS = (torch.sparse_csr, torch.sparse_bsr)
_COMPRESSED = {str(layout): layout for layout in (*_ROW_LAYOUTS, torch.sparse_csc, torch.sparse_bsc)}
_NUMPY_KINDS = "biufcmMSU"  # Every kind that is plain bytes: no objects and no records.


class Encoder:
    """Encodes values, and gathers in `tensors` what they refer to, without copying it."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._names: dict[Hashable, str] = {}

    def encode(self, value: Any, where: Where) -> Json:
        """`where` is the path of keys to `value`. It names tensors, and the culprit in an error."""
        if len(where) > _MAX_DEPTH:
            raise _refusal(where[:4], f"nested over {_MAX_DEPTH} deep, or contains itself")
        # Exact types throughout, since a subclass would come back as something else.
        kind = type(value)
        if value is None or kind in (bool, str):
            return value
        if kind is int:
            return value if abs(value) <= 2**53 else {"int": hex(value)}
        if kind is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return self._items(value, where)
        if kind in _SEQUENCES.values():
            return {kind.__name__: self._items(value, where)}
        if kind is OrderedDict and has_metadata(value):
            return {"state_dict": [self._pairs(value, where), self.encode(metadata_of(value), where)]}
        if kind in _MAPPINGS.values():
            return {kind.__name__: self._pairs(value, where)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            return {"defaultdict": [value.default_factory.__name__, self._pairs(value, where)]}
        if kind is deque:
            return {"deque": [self._items(value, where), value.maxlen]}
        if kind is complex:
            return {"complex": self._items((value.real, value.imag), where)}
        if kind is bytes:
            return {"bytes": self._tensor(torch.from_numpy(np.frombuffer(value, np.uint8).copy()), where)}
        if kind is torch.dtype:
            return {"dtype": dtype_name(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind in _LAZY.values():
            return {"lazy": [kind.__name__, dtype_name(value.dtype)]}
        weight = packed_in(value)
        if weight is not None:
            return {"packed": self.encode(packed.fields_of(weight), where)}
        if isinstance(value, Tensor):
            return self._tensor(value.detach(), where)
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in _NUMPY_KINDS:
            array = np.asarray(value)
            shape = list(array.shape) if kind is np.ndarray else None
            return {"numpy": [array.dtype.str, shape, self.encode(array.tobytes(), where)]}
        raise _refusal(where, f"of type {kind.__name__}")

    def _items(self, values: Iterable[object], where: Where) -> Json:
        return [self.encode(value, (*where, index)) for index, value in enumerate(values)]

    def _pairs(self, mapping: dict[object, object], where: Where) -> Json:
        return [[self.encode(part, (*where, item[0])) for part in item] for item in mapping.items()]

    def _tensor(self, tensor: Tensor, where: Where) -> Json:
        if type(tensor) is not Tensor and not (is_spread(tensor) and tensor.dtype in DTYPES):
            raise _refusal(where, f"a tensor of the subclass {type(tensor).__name__}")
        if tensor.is_meta:
            raise _refusal(where, "a meta tensor, with no values")
        if tensor.is_sparse:
            # Coalescing would change the order of later sums, and so their rounding.
            parts = (*uncoalesced_parts(tensor), tensor.shape, tensor.is_coalesced())
            return {"sparse_coo": self._items(parts, where)}
        if tensor.layout in _COMPRESSED.values():
            by_row = tensor.layout in _ROW_LAYOUTS
            compressed = tensor.crow_indices() if by_row else tensor.ccol_indices()
            plain = tensor.col_indices() if by_row else tensor.row_indices()
            fields = (str(tensor.layout), compressed, plain, tensor.values(), tensor.shape)
            return {"sparse_compressed": self._items(fields, where)}
        if tensor.is_nested or tensor.layout != torch.strided:
            raise _refusal(where, "a nested or opaque tensor")
        if tensor.dtype in DTYPES:
            return {"tensor": self._register(tensor, where)}
        if tensor.is_complex():
            return {"as_complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), where)}
        if tensor.is_floating_point():  # One of the rarer 8-bit formats.
            return {"as_dtype": [dtype_name(tensor.dtype), self._tensor(tensor.view(torch.uint8), where)]}
        raise _refusal(where, f"a tensor of dtype {dtype_name(tensor.dtype)}")

    def _register(self, tensor: Tensor, where: Where) -> str:
        key = identity(tensor)
        if key not in self._names:
            name = _path(where)
            while name in self.tensors or name == "__metadata__":  # Reserved by safetensors.
                name += "'"
            self._names[key] = name
            self.tensors[name] = tensor
        return self._names[key]


def _path(where: Where) -> str:
    return "/".join(map(str, where)).encode(errors="backslashreplace").decode()


def _refusal(where: Where, what: str) -> UsageError:
    return UsageError(
        f"Cannot save {_path(where)!r}: it is {what}. Convert it to ordinary tensors and JSON types. "
        "An object with state_dict and load_state_dict needs a keyword of its own."
    )


def decode(node: Json, fetch: Callable[[str], Tensor], defer: Callable[[str], object] | None = None) -> Any:
    """Invert `Encoder.encode`, taking tensors from `fetch`. A malformed node raises a built-in error.

    `defer` takes its place for the dense tensors that lie in nothing but dicts, lists and tuples.
    """
    if isinstance(node, list):
        return [decode(item, fetch, defer) for item in node]
    if not isinstance(node, dict):
        return node
    [(tag, content)] = node.items()
    match tag, decode(content, fetch, defer if tag in ("dict", "OrderedDict", "state_dict", "tuple") else None):
        case "tensor", str(name):
            return (defer or fetch)(name)
        case "int", str(digits):
            return int(digits, 16)
        case "float", str(text):
            return float(text)
        case _, list(items) if tag in _SEQUENCES:
            return _SEQUENCES[tag](items)
        case _, list(pairs) if tag in _MAPPINGS:
            return _MAPPINGS[tag](_as_dict(pairs))
        case "state_dict", [list(pairs), metadata]:
            return with_metadata(_as_dict(pairs), metadata)
        case "defaultdict", [factory, list(pairs)]:
            return defaultdict(_FACTORIES[factory], _as_dict(pairs))
        case "deque", [list(items), maxlen]:
            return deque(items, maxlen)
        case "complex", [real, imaginary]:
            return complex(real, imaginary)
        case "bytes", Tensor() as data:
            return data.numpy().tobytes()
        case "dtype", str(name):
            return _TORCH_DTYPES[name]
        case "device", str(name):
            return torch.device(name)
        case "lazy", [kind, dtype]:
            return _LAZY[kind](requires_grad=False, dtype=_TORCH_DTYPES[dtype])
        case "numpy", [str(dtype), list() | None as shape, bytes(data)] if np.dtype(dtype).kind in _NUMPY_KINDS:
            array = np.frombuffer(bytearray(data), dtype)
            return array.reshape(())[()] if shape is None else array.reshape(shape)
        case "sparse_coo", [Tensor() as indices, Tensor() as values, tuple(shape), coalesced]:
            return torch.sparse_coo_tensor(
                indices, values, shape, device="cpu", is_coalesced=coalesced, check_invariants=True
            )
        case "sparse_compressed", [layout, Tensor() as major, Tensor() as minor, Tensor() as values, tuple(shape)]:
            return torch.sparse_compressed_tensor(
                major, minor, values, shape, layout=_COMPRESSED[layout], device="cpu", check_invariants=True
            )
        case "packed", dict(fields):
            return packed.from_fields(fields)
        case "as_complex", Tensor() as pairs:
            # A view into a shard is aligned for one component, not for two.
            return torch.view_as_complex(pairs.clone() if pairs.data_ptr() % (2 * pairs.itemsize) else pairs)
        case "as_dtype", [dtype, Tensor() as data] if _TORCH_DTYPES[dtype].is_floating_point:
            return data.view(_TORCH_DTYPES[dtype])
    raise ValueError(f"a malformed {tag[:40]!r} value")


def _as_dict(pairs: list[Any]) -> dict[Any, Any]:
    # `dict` would unpack a tensor too, and one with no elements can have 2**40 rows.
    if not all(type(pair) is list for pair in pairs):
        raise ValueError("a mapping that is not made of pairs")
    return dict(pairs)
