"""The op rules of one policy on one device, as a function mode.

PyTorch's autocast stays on beneath the mode. Its switch tells the rules where a model turned it off, and it
covers the ops that no function mode sees, such as those inside TorchScript.
"""

import types
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mezzo import hardware
from mezzo._torch.compiler import balanced, layout_of, leave_uncompiled
from mezzo.engine import rounded_weights, weight_cache
from mezzo.engine.keep import is_kept_matrix
from mezzo.engine.op_table import RULES, Rule, rule_for
from mezzo.kernels.cpu import attention, cross_entropy, gelu, lookups, matmul, pages
from mezzo.kernels.operands import HALF, Args, Kwargs, Op, map_arguments, map_tensors, tensors_in, widen
from mezzo.kernels.reference import tf32, widened

_CASTABLE = (torch.float32, *HALF)
_DENSE = (torch.strided, torch.jagged)


class Rules(TorchFunctionMode):
    """Never changed once made, so that any thread may enter it. `region.Region` does the entering."""

    def __init__(self, device: torch.device, compute: torch.dtype, tf32: bool = False) -> None:
        super().__init__()
        self.device_type = device.type
        self.compute = compute
        self.native = hardware.Format.of(compute, tf32) in hardware.native_formats(device)
        self.tf32 = tf32

    @leave_uncompiled
    def __torch_function__(self, func: Op, types: Any, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        if (rule := rule_for(func)) is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        if kwargs.get("out") is not None:  # As under autocast, a caller who supplies the output has chosen its dtype.
            return func(*args, **kwargs)
        return _HANDLERS[rule](self, func, args, kwargs)

    def lowering(self) -> bool:
        """Whether products run in 16 bits here. They do not where autocast is off, or set to fp32."""
        return (
            self.compute in HALF
            and torch.is_autocast_enabled(self.device_type)
            and torch.get_autocast_dtype(self.device_type) in HALF
        )

    def without_autocast(self) -> AbstractContextManager[Any]:
        if torch.compiler.is_compiling():
            return torch.autocast(self.device_type, enabled=False)
        return torch._C._DisableAutocast()

    def _cast(self, dtype: torch.dtype, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        has_backward, on_cpu = torch.is_grad_enabled(), self.device_type == "cpu"

        def cast(tensor: Tensor) -> Tensor:
            found = tensor.dtype
            if has_backward and found in HALF:
                tensor = weight_cache.use(tensor)
            if found is dtype or found not in _CASTABLE:
                return tensor
            if not (tensor.is_cpu if on_cpu else tensor.device.type == self.device_type) or _names_a_mask(tensor):
                return tensor
            return pages.cast(tensor, dtype) if dtype is torch.float32 else weight_cache.narrow(tensor, dtype)

        return map_arguments(cast, args, kwargs)

    def _product(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        operands = tensors_in(args, kwargs)
        if any(map(is_kept_matrix, operands)):
            return self._fp32(op, args, kwargs)
        lowering = self.lowering()
        if not lowering and self.compute in HALF:
            for operand in operands:
                rounded_weights.notice_widening(operand)
        args, kwargs = self._cast(self.compute if lowering else torch.float32, args, kwargs)
        if lowering:
            return self.multiply(op, args, kwargs)
        with self.without_autocast():
            return tf32.product(op, args, kwargs) if self.tf32 and not self.native else op(*args, **kwargs)

    def multiply(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        """A product whose operands are already in the 16-bit compute dtype, by the fastest route."""
        with self.without_autocast():
            if op is F.scaled_dot_product_attention:
                if not self.native and (result := attention.decode(*args, **kwargs)) is not None:
                    return result
                if attention.applies(*args, **kwargs):
                    return attention.attend(*args, **kwargs)
            if (result := matmul.attempt(op, args, kwargs, self.native)) is not None:
                return result
            operands = tensors_in(args, kwargs)
            # Most sparse layouts have no 16-bit kernel.
            is_native = self.native and all(layout_of(operand) in _DENSE for operand in operands)
            # It was not if the product is of float64 or integers, or on another device.
            was_cast = not is_native and any(operand.dtype is self.compute for operand in operands)
            if was_cast and not matmul.needs_no_widening(op, args):
                return widened.product(op, args, kwargs, self.compute)
            if not (torch.compiler.is_compiling() and torch.get_autocast_dtype(self.device_type) is self.compute):
                return op(*args, **kwargs)
        # The compiler's eager backend replays its graph under this mode, which takes autocast's absence to mean fp32.
        return op(*args, **kwargs)

    def _fp32_as_on_cuda(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.device_type == "cuda" and torch.is_autocast_enabled("cuda"):
            return op(*args, **kwargs)  # Its softmax and sums widen as they read, with no fp32 copy.
        return self._fp32(op, args, kwargs)

    def _fp32(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        args, kwargs = self._cast(torch.float32, args, kwargs)
        with self.without_autocast():
            return op(*args, **kwargs)

    def _cross_entropy(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if self.compute in HALF and self.device_type == "cpu":
            with self.without_autocast():
                if (result := cross_entropy.attempt(args, kwargs)) is not None:
                    return result
        return self._fp32(op, args, kwargs)

    def _gelu(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        result = gelu.attempt(args, kwargs)
        return op(*args, **kwargs) if result is None else result

    def _widest(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        dtypes = [operand.dtype for operand in tensors_in(args, kwargs) if operand.dtype in _CASTABLE]
        if not self.lowering() or any(dtype is not self.compute for dtype in dtypes):
            return self._fp32(op, args, kwargs)
        with self.without_autocast():
            return op(*args, **kwargs)

    def _into_first(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if args[0].dtype in _CASTABLE:
            args, kwargs = self._cast(args[0].dtype, args, kwargs)
        return op(*args, **kwargs)

    def _same_dtype(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        dtype = (args[0] if args else kwargs["input"]).dtype
        result = self._fp32(op, args, kwargs)
        return map_tensors(lambda t: t.to(dtype) if t.dtype is torch.float32 else t, result)

    def _statistics(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        copies: list[tuple[Tensor, Tensor]] = []
        source, lowering = args[0] if args else kwargs["input"], self.lowering()
        mixes_dtypes = lowering and not torch._C._are_functorch_transforms_active()  # Under vmap the kernel cannot.

        def meet(tensor: Tensor) -> Tensor:
            wide = tensor if tensor is source and mixes_dtypes else widen(tensor)
            if wide is not tensor and tensor is not source and not isinstance(tensor, torch.nn.Parameter):
                copies.append((tensor, wide))
            return wide

        args, kwargs = map_arguments(meet, args, kwargs)
        with self.without_autocast():
            result = op(*args, **kwargs)
        # A model that arrived in 16 bits keeps its buffers so, and the op has updated their fp32 copies.
        for buffer, wide in copies:
            if not buffer.requires_grad:
                buffer.copy_(wide)
        return result.to(source.dtype) if lowering and not mixes_dtypes else result

    def _look_up(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        if op is F.embedding_bag:  # Its per-sample weights must match the table.
            return (self._fp32 if lookups.sums_in_16_bits(args[1]) else self._widest)(op, args, kwargs)
        return lookups.look_up(op, args, kwargs)

    def _composite(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        balanced(torch._C._push_on_torch_function_stack, self)
        try:
            return _BODIES[op](*args, **kwargs)
        finally:
            balanced(torch._C._pop_torch_function_stack)

    def _python_method(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        return getattr(args[0], op.__name__)(*args[1:], **kwargs)

    def _uncast(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        with self.without_autocast():
            return op(*args, **kwargs)

    def _conversion(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        is_widening = op is Tensor.float and len(args) == 1 and not kwargs
        result = pages.cast(args[0], torch.float32) if is_widening else op(*args, **kwargs)
        if result.dtype is torch.float32 and self.compute in HALF and not self.lowering():
            rounded_weights.notice_widening(args[0])
        return result

    def _untracked_write(self, op: Op, args: Args, kwargs: Kwargs) -> Any:
        weight_cache.clear()
        return op(*args, **kwargs)


def _names_a_mask(tensor: Tensor) -> bool:
    """PyTorch's `causal_lower_right` is a tensor in type alone, and a cast would drop what it stands for."""
    return type(tensor).__module__ == "torch.nn.attention.bias"


def _body(function: Any) -> Op:
    """A copy of a function from `torch.nn.functional` that runs its body instead of calling the mode again."""
    namespace = {**function.__globals__, "has_torch_function": lambda operands: False}
    return types.FunctionType(function.__code__, namespace, function.__name__, function.__defaults__)


_BODIES = {function: _body(function) for function, rule in RULES.items() if rule is Rule.COMPOSITE}

_HANDLERS: dict[Rule, Callable[[Rules, Op, Args, Kwargs], Any]] = {
    Rule.PRODUCT: Rules._product,
    Rule.FP32_AS_ON_CUDA: Rules._fp32_as_on_cuda,
    Rule.FP32: Rules._fp32,
    Rule.CROSS_ENTROPY: Rules._cross_entropy,
    Rule.GELU: Rules._gelu,
    Rule.WIDEST: Rules._widest,
    Rule.INTO_FIRST: Rules._into_first,
    Rule.SAME_DTYPE: Rules._same_dtype,
    Rule.STATISTICS: Rules._statistics,
    Rule.LOOKUP: Rules._look_up,
    Rule.COMPOSITE: Rules._composite,
    Rule.PYTHON_METHOD: Rules._python_method,
    Rule.UNCAST: Rules._uncast,
    Rule.CONVERSION: Rules._conversion,
    Rule.UNTRACKED_WRITE: Rules._untracked_write,
}
