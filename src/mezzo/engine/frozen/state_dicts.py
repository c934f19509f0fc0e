"""Packed weights in a module's `state_dict` and `load_state_dict`.

Libraries take a whole state dict only to read its keys, or to save an adapter. So an entry stays packed until something
reads it, and whatever saves it gets plain values.
"""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch import ops
from mezzo._torch.modules import has_load_pre_hook, has_save_hook
from mezzo._torch.ops import OpOverload
from mezzo._torch.tensors import PARAMETER_MARK, without_storage
from mezzo.engine.frozen.choosing import Packing
from mezzo.engine.frozen.derived import Unstored
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF, Args, Kwargs, map_arguments, tensors_in

aten = torch.ops.aten


class PackedValues(Unstored):
    """What a state dict holds for a packed weight: its values, read-only. Any op on them gives a plain tensor."""

    weight: PackedWeight
    _unpacked: Tensor | None

    @staticmethod
    def __new__(cls: type["PackedValues"], weight: PackedWeight) -> "PackedValues":
        values: PackedValues = without_storage(cls, weight.shape, weight.dtype, weight.device)
        vars(values).update(weight=weight.with_parts(lambda part: part), _unpacked=None)
        return values

    @property
    def is_weight(self) -> bool:
        return False

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """A plain tensor, which is rounded once, to `dtype`."""
        if self._unpacked is not None and dtype in (None, self.dtype):
            return self._unpacked
        if dtype in (None, torch.float32, *HALF):
            return self.weight.dequantize(dtype).contiguous()
        return self.weight.dequantize(torch.float32).contiguous().to(dtype)

    def _kept(self) -> Tensor:
        """safetensors reads memory by its address, so that memory must last as long as this does."""
        self._unpacked = self.dequantize()
        return self._unpacked

    def data_ptr(self) -> int:
        return self._kept().data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        return self._kept().untyped_storage()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackedValues":
        return PackedValues(self.weight.with_parts(torch.clone))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"PackedValues(int{self.weight.bits}, {self.dequantize()!r})"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == PARAMETER_MARK:  # As when `assign=True` gives it to a model that is not packed.
            torch.utils.swap_tensors(self, nn.Parameter(self.dequantize(), self.requires_grad))
        else:
            super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for name, place in ops.written_arguments(op).items():
            written = tensors_in((args[place] if place < len(args) else kwargs.get(name),), {})
            if any(isinstance(tensor, PackedValues) for tensor in written):
                raise UsageError(
                    "A packed weight cannot be written to through its model's state dict. Clone the entry, change "
                    "that, and give it to load_state_dict."
                )
        if ops.is_composite(op, "CPU", "CUDA"):  # These arrive whole only where autograd is skipped.
            return ops.call_composite(op, *args, **kwargs)
        if op in (aten.detach.default, aten.alias.default):
            return PackedValues(args[0].weight)
        dtype = args[0].dtype if op is aten.copy_.default else None
        if op is ops.TO_COPY:
            dtype = kwargs.get("dtype") or args[0].dtype
            device = kwargs.get("device") or args[0].device
            if dtype is args[0].dtype and device != args[0].device:
                return PackedValues(args[0].weight.with_parts(lambda part: part.to(device)))
        args, kwargs = map_arguments(lambda t: t.dequantize(dtype) if isinstance(t, PackedValues) else t, args, kwargs)
        return op(*args, **kwargs)


# By the identity of the codes, which an entry keeps alive. Tied weights get one entry, and so are saved once.
_entries: weakref.WeakValueDictionary[tuple[int, torch.dtype, bool], PackedValues] = weakref.WeakValueDictionary()


def entry_for(weight: PackedWeight) -> PackedValues:
    return _entries.setdefault((id(weight.codes), weight.dtype, weight.is_transposed), PackedValues(weight))


def with_packed_on_cpu(state: dict[str, Any]) -> dict[str, Any]:
    """Tied weights stay tied."""
    moved = {value: value.cpu() for value in state.values() if isinstance(value, PackedValues)}
    return state | {key: moved[value] for key, value in state.items() if isinstance(value, PackedValues)}


def packed_in(values: object) -> PackedWeight | None:
    if isinstance(values, PackedValues):
        return values.weight
    return values if isinstance(values, PackedWeight) else None


def hook_into(module: nn.Module) -> None:
    """If it holds a packed weight."""
    if not any(isinstance(weight, PackedWeight) for weight in module.parameters(recurse=False)):
        return
    if not has_save_hook(module, save):
        module.register_state_dict_post_hook(save)
    if not has_load_pre_hook(module, load):
        module.register_load_state_dict_pre_hook(load)


def save(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if value is not weight and isinstance(value, PackedWeight):
            state[prefix + name] = entry_for(value)


def load(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(weight, PackedWeight) and isinstance(value, Tensor) and value.shape == weight.shape:
            with torch.inference_mode(False):  # Or no later backward could save it.
                weight.data = loaded(prefix + name, weight, value)
            state[prefix + name] = weight  # PyTorch copies or assigns it to itself.


def loaded(key: str, weight: PackedWeight, values: Tensor) -> PackedWeight:
    """New codes, since state dicts share the old ones."""
    given = packed_in(values)
    if given is not None:
        is_same = given.codes is weight.codes and _packing_of(given) == _packing_of(weight)
    else:  # A run that resumes brings back the values that it saved. Packing them again would round them again.
        is_same = values.dtype in (torch.float32, *HALF) and torch.equal(
            weight.dequantize(values.dtype), values.to(weight.device)
        )
    return weight if is_same else packed(key, values, _packing_of(weight), weight.dtype, weight.device)


def packed(key: str, values: Tensor, packing: Packing, dtype: torch.dtype, device: torch.device) -> PackedWeight:
    """In memory of its own. Values that are packed that way already keep their codes."""
    given = packed_in(values)
    if given is not None and _packing_of(given) == packing:
        return given.with_parts(lambda part: part.to(device, copy=True).contiguous(), dtype)
    values = values.detach() if given is None else given.dequantize(torch.float32)
    values = values if values.dtype in HALF else values.float()
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        raise UsageError(f"{key!r} is not finite, so it cannot be packed. Load other weights, or name it in keep_fp32.")
    return PackedWeight.of(values, packing.bits, dtype, *packing[1:], device=device)


def _packing_of(weight: PackedWeight) -> Packing:
    return Packing(weight.bits, len(weight.columns), weight.is_transposed)
