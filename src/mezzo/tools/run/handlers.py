"""What is done with each op that names a device or a dtype, or that copies. `_HANDLERS` lists them."""

from typing import Any

import torch
from torch import Tensor

from mezzo._torch.compiler import constant_when_compiled
from mezzo._torch.patch_points import parse_to
from mezzo._torch.tensors import base, set_grad
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_tensors, widen
from mezzo.tools.run import casts, dtype_checks
from mezzo.tools.run.arithmetic import Arithmetic
from mezzo.tools.run.moves import CPU, Moves, names_cuda
from mezzo.tools.run.state import Run, storage_record


class Handlers:
    def __init__(self, run: Run, moves: Moves, arithmetic: Arithmetic) -> None:
        self.run = run
        self.moves = moves
        self._arithmetic = arithmetic

    def any(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if kwargs:
            if "dtype" in kwargs and not _reinterprets(func):
                kwargs = {**kwargs, "dtype": casts.overridden(self.run, kwargs["dtype"])}
            if self.run.redirects and kwargs.get("pin_memory"):
                kwargs = {**kwargs, "pin_memory": False}
            if self.run.redirects and names_cuda(kwargs.get("device")):
                made = self.moves.make(func, args, kwargs)
                is_inherited_half = isinstance(made, Tensor) and made.dtype in HALF and kwargs.get("dtype") is None
                return made.to(casts.overridden(self.run, made.dtype)) if is_inherited_half else made
        return self._arithmetic.run(func, args, kwargs)

    def _to(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if (len(args) > 1 and isinstance(args[1], Tensor)) or "tensor" in kwargs or "other" in kwargs:
            return func(*args, **kwargs)
        names = ("device", "dtype", "non_blocking", "copy")[len(args) > 1 and _is_dtype(args[1]) :]
        return self._convert(args[0], {**dict(zip(names, args[1:], strict=False)), **kwargs})

    def _cuda(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        options = {**dict(zip(("device", "non_blocking"), args[1:], strict=False)), **kwargs}
        return self._convert(args[0], {**options, "device": "cuda"}) if self.run.redirects else func(*args, **kwargs)

    def _cpu(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return self._convert(args[0], {**kwargs, "device": CPU})

    def _half(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return self._convert(args[0], {**kwargs, "dtype": torch.float16})

    def _bfloat16(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return self._convert(args[0], {**kwargs, "dtype": torch.bfloat16})

    def _float(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        is_weight = type(args[0]) is torch.nn.Parameter
        return self._convert(args[0], {**kwargs, "dtype": torch.float32}) if is_weight else func(*args, **kwargs)

    def _type(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`x.type(torch.cuda.HalfTensor)`, and the same with its name or with a dtype."""
        kind = args[1] if len(args) > 1 else kwargs.get("dtype")
        if isinstance(kind, torch.dtype):
            return self._convert(args[0], {"dtype": kind})
        named = casts.legacy_type(kind, torch.get_default_dtype())
        return func(*args, **kwargs) if named is None else self._convert(args[0], named)

    def _convert(self, tensor: Tensor, options: Kwargs) -> Any:
        device = options.pop("device", None)
        # Halves also arrive from files and from NumPy, and are overridden on their way to the device.
        asked = options.get("dtype") or (tensor.dtype if tensor.dtype in HALF and device is not None else None)
        if asked is not None:
            options["dtype"] = casts.overridden(self.run, asked, tensor)
            if options["dtype"] is tensor.dtype is not asked and type(tensor) is Tensor:
                options["copy"] = True  # As the cast would have.
        result = tensor.to(**options) if device is None else self.moves.move(tensor, device, options)
        return result if asked is not tensor.dtype or type(tensor) is not Tensor else self._as_snapshot(tensor, result)

    def _name_device(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`torch.device(0)` and `model.to(0)` need an accelerator, to know what the number is an index of."""
        if self.run.redirects and args and type(args[0]) is int:
            args = (f"cuda:{max(args[0], 0)}", *args[1:])
        if self.run.redirects and type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": f"cuda:{max(kwargs['device'], 0)}"}
        return func(*args, **kwargs)

    def _device(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        device = func(*args)
        return (
            self.moves.reported_device(device) if self.run.redirects and not torch.compiler.is_compiling() else device
        )

    def _dtype(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return dtype_checks.reported(self.run, func(*args))

    def _is_cuda(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return func(*args) or (self.run.redirects and not torch.compiler.is_compiling() and self.moves.is_demanded())

    def _pin_memory(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return args[0].clone() if self.run.redirects else func(*args, **kwargs)

    def _record_stream(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return None if self.run.redirects else func(*args, **kwargs)

    def _numpy(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """NumPy has no bf16, and the script may never have asked for 16 bits."""
        return func(widen(args[0]) if self.run.lowers else args[0], *args[1:], **kwargs)

    def _copy(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        copy = self.any(func, args, kwargs)
        if not args or not isinstance(copy, Tensor):
            return copy
        if "device" not in kwargs and storage_record(args[0]).is_on_device:
            storage_record(copy).is_on_device = True
        return copy if func in _LIKES else self._as_snapshot(args[0], copy)

    def _as_snapshot(self, source: Tensor, copy: Tensor) -> Tensor:
        """A copy of a trained 16-bit weight is fp32, since it is most often the start of a moving average."""
        is_snapshot = copy is not source and copy.dtype in HALF and not self.run.is_as_written
        if is_snapshot and storage_record(source).is_lean_weight and copy.grad_fn is None and copy.grad is None:
            self.run.changes.note("copies of trained weights were kept in fp32")
            side = storage_record(copy).is_on_device
            copy.data = copy.data.float()
            storage_record(copy).is_on_device = side
        return copy

    def _set_grad(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        is_lean = isinstance(args[1], Tensor) and storage_record(args[0]).is_lean_weight
        return set_grad(*args) if is_lean else func(*args)

    def _grow_in_place(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """No op rule can widen `scores.exp_()`, and a script written for fp32 has left it no room."""
        tensor = args[0]
        is_weight = tensor.is_leaf and (tensor.requires_grad or storage_record(tensor).is_lean_weight)
        if tensor.dtype not in HALF or is_weight or not self.run.lowers or self.run.is_as_written:
            return func(*args, **kwargs)
        wide = func(tensor.float(), *args[1:], **kwargs)
        tensor.copy_(wide)  # For its views.
        if tensor.requires_grad or base(tensor) is not None or torch.compiler.is_compiling():
            return wide
        tensor.data = wide
        return tensor

    def _average(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`lerp` wants one dtype, and an fp32 average may follow 16-bit weights."""
        if self.run.lowers and len(args) > 1 and all(tensor.dtype is torch.float32 for tensor in args[0]):
            args = (args[0], map_tensors(widen, args[1]), *args[2:])
        return func(*args, **kwargs)


_LIKES = (torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like)
_HANDLERS: dict[object, str] = {
    Tensor.to: "_to",
    Tensor.cuda: "_cuda",
    Tensor.cpu: "_cpu",
    Tensor.half: "_half",
    Tensor.bfloat16: "_bfloat16",
    Tensor.float: "_float",
    Tensor.type: "_type",
    torch.device: "_name_device",
    parse_to: "_name_device",
    **{getattr(Tensor, name).__get__: f"_{name}" for name in ("device", "dtype", "is_cuda")},
    Tensor.pin_memory: "_pin_memory",
    Tensor.record_stream: "_record_stream",
    Tensor.numpy: "_numpy",
    Tensor.__array__: "_numpy",
    Tensor.grad.__set__: "_set_grad",  # type: ignore[union-attr]
    **dict.fromkeys(_LIKES, "_copy"),
    Tensor.clone: "_copy",
    torch.clone: "_copy",
    Tensor.__deepcopy__: "_copy",
    torch._foreach_lerp_: "_average",
    **{
        getattr(Tensor, name): "_grow_in_place" for name in ("exp_", "expm1_", "pow_", "square_", "cumsum_", "cumprod_")
    },
}


@constant_when_compiled
def handler_name(func: object) -> str | None:
    return _HANDLERS.get(func)


@constant_when_compiled
def _reinterprets(func: object) -> bool:
    return func in casts.REINTERPRETING


def _is_dtype(value: object) -> bool:
    return isinstance(value, torch.dtype) or value in (float, int, bool, complex)
