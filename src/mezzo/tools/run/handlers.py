"""What is done with each op that names a device or a dtype, or that copies. `_HANDLERS` lists them."""

from typing import Any

import torch
from torch import Tensor

from mezzo._torch.compiler import constant_when_compiled
from mezzo._torch.patch_points import parse_to
from mezzo._torch.tensors import base
from mezzo.engine.lean_weights.arithmetic import is_lean
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, tensors_in, widen
from mezzo.tools.run import casts, dtype_checks, exports
from mezzo.tools.run.arithmetic import Arithmetic
from mezzo.tools.run.changes import caller
from mezzo.tools.run.moves import CPU, Moves, names_cuda
from mezzo.tools.run.seeds import DRAWS, Seeds
from mezzo.tools.run.state import Run, is_plain, storage_record
from mezzo.tools.script.places import Owner, owner_of


class Handlers:
    def __init__(self, run: Run, moves: Moves, seeds: Seeds, arithmetic: Arithmetic) -> None:
        self.run = run
        self.moves = moves
        self._seeds = seeds
        self._arithmetic = arithmetic

    def any(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        is_eager = not torch.compiler.is_compiling()
        if is_eager and self._seeds.host is not None and getattr(func, "__name__", None) in DRAWS:
            kwargs = self._with_generator(args, kwargs)
        if kwargs and ("dtype" in kwargs or "device" in kwargs or "pin_memory" in kwargs):
            return self._make(func, args, kwargs)
        result = self._arithmetic.run(func, args, kwargs)
        if is_eager and isinstance(result, (Tensor, tuple, list)):
            self._follow(result, args, kwargs)
        return result

    def _follow(self, result: Any, args: Args, kwargs: Kwargs) -> None:
        """Pass on what is known of an op's operands to its results. In a model only new tensors are worth the time."""
        if args and (result is args[0] or (isinstance(args[0], Tensor) and self.run.in_model)):
            return
        results = tensors_in(tuple(result) if isinstance(result, tuple) else (result,), {})
        operands = tensors_in(args, kwargs) if results else []
        if self.moves.keeps_sides:
            self.moves.follow(results, operands)
        if self.run.has_casts and kwargs.get("dtype") is None:
            exports.follow(results, operands)

    def _make(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """An op that names the dtype or the device of its result."""
        run = self.run
        named = None if _reinterprets(func) else kwargs.get("dtype")
        device = kwargs.get("device")
        given = dict(kwargs)
        if named is not None:
            given["dtype"] = casts.overridden(run, named)
        if device is not None:
            given["device"] = self.moves.device(device)
        if run.redirects and kwargs.get("pin_memory"):
            given["pin_memory"] = False
        made = self._arithmetic.run(func, args, given)
        source = args[0] if args else None
        if isinstance(made, Tensor) and device is not None:
            if made.dtype in HALF and kwargs.get("dtype") is None and run.redirects and names_cuda(device):
                return self._convert(self.moves.arrived(made, source, device), {"dtype": made.dtype})
            made = self.moves.arrived(made, source, device)  # `as_tensor` shares its argument's memory where it can.
        if torch.compiler.is_compiling() or not isinstance(made, Tensor):
            return made
        if named in HALF and given["dtype"] is not named:
            source = source if isinstance(source, Tensor) and func not in _LIKES else None
            made = source.clone() if source is not None and made is source else made
            exports.remember(run, made, named, source, casts.is_modules_cast())
        self._follow(made, args, kwargs)
        return made

    def _with_generator(self, args: Args, kwargs: Kwargs) -> Kwargs:
        is_on_host = self.moves.side_of_result(tensors_in(args, kwargs), kwargs.get("device")) is False
        return {**kwargs, "generator": self._seeds.host} if is_on_host and kwargs.get("generator") is None else kwargs

    def _to(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        if (len(args) > 1 and isinstance(args[1], Tensor)) or "tensor" in kwargs or "other" in kwargs:
            return self._to_match(func, args, kwargs)
        names = ("device", "dtype", "non_blocking", "copy")[len(args) > 1 and _is_dtype(args[1]) :]
        return self._convert(args[0], {**dict(zip(names, args[1:], strict=False)), **kwargs})

    def _to_match(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`x.to(other)` and `x.type_as(other)`."""
        result = func(*args, **kwargs)
        if torch.compiler.is_compiling() or self.run.in_model:
            return result
        tensor, other = tensors_in(args, kwargs)
        named = exports.named_dtype(other)
        if result is tensor and named is not exports.named_dtype(tensor):
            result = tensor.clone()
        result = self.moves.arrived(result, tensor, self.moves.device_of(other))
        if result is not tensor:
            exports.remember(self.run, result, named, tensor)
        return result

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
        if type(args[0]) is Tensor and args[0].dtype in HALF and self.run.in_model:
            return func(*args, **kwargs)
        return self._convert(args[0], {**kwargs, "dtype": torch.float32})

    def _type(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`x.type(torch.cuda.HalfTensor)`, and the same with its name or with a dtype."""
        kind = args[1] if len(args) > 1 else kwargs.get("dtype")
        if isinstance(kind, torch.dtype):
            return self._convert(args[0], {"dtype": kind})
        named = casts.legacy_type(kind, torch.get_default_dtype())
        return func(*args, **kwargs) if named is None else self._convert(args[0], named)

    def _convert(self, tensor: Tensor, options: Kwargs) -> Any:
        run = self.run
        device = options.pop("device", None)
        was = exports.named_dtype(tensor) if run.has_casts else tensor.dtype
        named = options.get("dtype") or was
        # Halves also arrive from files and from NumPy, and are overridden on their way to the device.
        asked = options.get("dtype") or (tensor.dtype if tensor.dtype in HALF and device is not None else None)
        if asked is not None:
            options["dtype"] = casts.overridden(run, asked, tensor)
            if options["dtype"] is tensor.dtype and named is not was and self._cast_copies(tensor, named):
                options["copy"] = True
        result = tensor.to(**options) if device is None else self.moves.move(tensor, device, options)
        if not torch.compiler.is_compiling():
            self._follow_cast(result, tensor, named, is_same=named is was is not tensor.dtype)
        return result

    def _cast_copies(self, tensor: Tensor, named: torch.dtype) -> bool:
        """Whether to copy for a cast that the policy has left nothing to do, as the cast itself would have."""
        if self.run.in_model:
            return type(tensor) is Tensor and named is not tensor.dtype
        return is_plain(tensor) and not casts.is_modules_cast()

    def _follow_cast(self, result: Tensor, tensor: Tensor, named: torch.dtype, is_same: bool) -> None:
        run = self.run
        if result is not tensor and self.moves.keeps_sides and not run.in_model:
            self.moves.follow([result], [tensor])
        if is_same:
            exports.follow([result], [tensor])
        elif result is not tensor:
            if result.dtype is not named:
                exports.remember(run, result, named, tensor, casts.is_modules_cast())
        elif not (run.in_model and isinstance(tensor, torch.nn.Parameter)) and (run.has_casts or named in HALF):
            exports.remember(run, result, named, tensor, is_weight=True)

    def _name_device(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """`torch.device(0)` and `model.to(0)` need an accelerator, to know what the number is an index of."""
        if self.run.redirects and args and type(args[0]) is int:
            args = (f"cuda:{max(args[0], 0)}", *args[1:])
        if self.run.redirects and type(kwargs.get("device")) is int:
            kwargs = {**kwargs, "device": f"cuda:{max(kwargs['device'], 0)}"}
        result = func(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if torch.compiler.is_compiling() or not self.moves.is_reported(device):
            return result
        return (device, *result[1:]) if func is parse_to else device  # An equal device would not tell the side.

    def _device(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        device = func(*args)
        return (
            self.moves.reported_device(args[0], device)
            if self.run.redirects and not torch.compiler.is_compiling()
            else device
        )

    def _dtype(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return dtype_checks.reported(self.run, args[0], func(*args))

    def _is_cuda(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return func(*args) or (self.run.redirects and not torch.compiler.is_compiling() and self.moves.is_demanded())

    def _pin_memory(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return self.any(Tensor.clone, args[:1], {}) if self.run.redirects else func(*args, **kwargs)

    def _record_stream(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        return None if self.run.redirects else func(*args, **kwargs)

    def _numpy(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """NumPy has no bf16, and the script may never have asked for 16 bits."""
        tensor = args[0]
        if not torch.compiler.is_compiling() and exports.named_dtype(tensor) is torch.float16:
            return func(exports.shared_as_named(tensor), *args[1:], **kwargs)
        return func(widen(tensor) if self.run.lowers else tensor, *args[1:], **kwargs)

    def _view(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
        if not isinstance(dtype, torch.dtype) or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        tensor = args[0]
        if exports.named_dtype(tensor) is tensor.dtype or not exports.wants_named_bits():
            return func(*args, **kwargs)
        view = exports.shared_as_named(tensor).view(dtype)
        self._follow(view, args, {"dtype": dtype})
        return view

    def _memory(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        is_cast = not torch.compiler.is_compiling() and self.run.has_casts and storage_record(args[0]).cast is not None
        if is_cast and owner_of(caller().f_code.co_filename) is Owner.USER:
            exports.settle(args[0])
        return func(*args, **kwargs)

    def _grow_in_place(self, func: Op, args: Args, kwargs: Kwargs) -> Any:
        """No op rule can widen `scores.exp_()`, and a script written for fp32 has left it no room."""
        tensor = args[0]
        is_weight = (tensor.is_leaf and tensor.requires_grad) or (is_plain(tensor) and is_lean(tensor))
        if tensor.dtype not in HALF or is_weight or not self.run.lowers or self.run.is_as_written:
            return func(*args, **kwargs)
        wide = func(tensor.float(), *args[1:], **kwargs)
        tensor.copy_(wide)  # For its views.
        if tensor.requires_grad or base(tensor) is not None or torch.compiler.is_compiling():
            return wide
        tensor.data = wide
        return tensor


_LIKES = (torch.zeros_like, torch.ones_like, torch.empty_like, torch.full_like)
_HANDLERS: dict[object, str] = {
    Tensor.to: "_to",
    Tensor.type_as: "_to_match",
    Tensor.view: "_view",
    **dict.fromkeys((Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage), "_memory"),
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
