"""A linear layer's forward and backward through torchao's float8 layers, on the layer's own parameters.

Each operand is scaled by its own largest magnitude, or by that of each of its rows. The cast saturates, so any scale
fixed beforehand would turn inf into 448. This one becomes 0 or NaN instead, and the product NaN, which the step sees
without an extra pass or a read from the device.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from mezzo._torch import compiler
from mezzo._torch.autograd import is_func_transforming
from mezzo._torch.dispatcher import without_autocast
from mezzo._torch.modes import has_dispatch_mode, without_function_modes
from mezzo.engine import activations
from mezzo.engine.fp8 import TILE
from mezzo.engine.region import active_key
from mezzo.engine.rules import current
from mezzo.errors import UsageError, first_line, log
from mezzo.kernels import triton
from mezzo.kernels.operands import HALF

# N tokens, I input features, O output features.


def _converted(rowwise: bool, native: bool) -> dict[str, nn.Module]:
    """One of torchao's layers for each matmul of a recipe, so that each can be compiled, or left out, on its own.

    The conversion also guards the compiler against a fault in Triton's fp8 stores.
    """
    recipe = Float8LinearConfig.from_recipe_name("rowwise" if rowwise else "tensorwise")
    grad = recipe.cast_config_grad_output
    matmuls = {
        "output": (recipe.cast_config_input, recipe.cast_config_weight, recipe.gemm_config_output),
        "input_grad": (grad, recipe.cast_config_weight, recipe.gemm_config_grad_input),
        "weight_grad": (grad, recipe.cast_config_input, recipe.gemm_config_grad_weight),
    }
    layers = {}
    for name, (left, right, gemm) in matmuls.items():
        config = Float8LinearConfig(
            cast_config_input=left,
            cast_config_weight=right,
            gemm_config_output=gemm,
            round_scales_to_power_of_2=recipe.round_scales_to_power_of_2,
            emulate=not native,
        )
        layers[name] = convert_to_float8_training(nn.Linear(1, 1, device="meta"), config=config)
    return layers


_LAYERS = {(rowwise, native): _converted(rowwise, native) for rowwise in (False, True) for native in (False, True)}


def _linear(input: Tensor, weight: Tensor, matmul: str, rowwise: bool, native: bool) -> Tensor:
    """`F.linear` in fp8. torchao's layer cannot hold the weight, since it would have to replace the user's module."""
    layer: Any = _LAYERS[rowwise, native][matmul]
    output: Tensor = type(layer).forward(SimpleNamespace(**vars(layer), weight=weight, bias=None), input)
    return output


torch.compiler.allow_in_graph(_linear)


def _forward(x_NI: Tensor, weight_OI: Tensor, rowwise: bool, native: bool) -> Tensor:
    return _linear(x_NI, weight_OI, "output", rowwise, native)


def _backward(
    grad_NO: Tensor, x_NI: Tensor, weight_OI: Tensor, for_input: bool, for_weight: bool, rowwise: bool, native: bool
) -> tuple[Tensor | None, Tensor | None]:
    grad_NI = _linear(grad_NO, weight_OI.t(), "input_grad", rowwise, native) if for_input else None
    if not for_weight:
        return grad_NI, None
    return grad_NI, _linear(grad_NO.t(), x_NI.t(), "weight_grad", rowwise, native).to(weight_OI.dtype)


class _Fused:
    """A function that is compiled on first use, which fuses each cast's dozen passes over memory into two or three."""

    def __init__(self, function: Callable[..., Any], kind: tuple[object, ...]) -> None:
        self._plain = function
        self._compiled: Callable[..., Any] | None = compiler.compile_apart(function, kind)

    def __call__(self, *args: Any) -> Any:
        if self._compiled is not None:
            try:
                return self._compiled(*args)
            except compiler.compile_error() as error:
                self._compiled = None
                _notice_unfused(first_line(error))
        return self._plain(*args)


_fused = functools.cache(_Fused)


@functools.cache
def _notice_unfused(reason: str) -> None:
    log.warning(f"fp8's casts could not be compiled ({reason}), so they run in plain PyTorch, more slowly than bf16.")


@compiler.leave_uncompiled
def run(function: Callable[..., Any], tensors: tuple[Tensor, ...], flags: tuple[bool, ...], native: bool) -> Any:
    """Call it out of reach of the op rules and autocast, which would round its operands again."""
    with without_function_modes(), without_autocast():
        weight = tensors[-1]
        is_eager = not (has_dispatch_mode() or compiler.is_tracing())
        if native and is_eager and triton.is_usable(weight.device):
            # Each kind of layer has graphs of its own, in which only the number of tokens varies.
            function = _fused(function, (weight.shape, weight.dtype, weight.device, *flags))
            tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
        return function(*tensors, *flags, native)


@torch.compiler.allow_in_graph
class _Matmul(torch.autograd.Function):
    """It keeps the unrounded operands on every route, so a recomputation may take another one than its forward."""

    @staticmethod
    def forward(ctx: Any, x_NI: Tensor, weight_OI: Tensor, rowwise: bool, native: bool) -> Tensor:
        ctx.save_for_backward(x_NI, weight_OI)
        ctx.rowwise = rowwise
        ctx.native = native
        y_NO: Tensor = run(_forward, (x_NI, weight_OI), (rowwise,), native)
        return y_NO.detach()  # It is a view, which autograd would not let an in-place activation change.

    @staticmethod
    def backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise _refusal("have no second derivative, which create_graph=True and gradient penalties need")
        flags = (*ctx.needs_input_grad[:2], ctx.rowwise)
        return *run(_backward, (grad_NO, *ctx.saved_tensors), flags, ctx.native), None, None


class Fp8Linear:
    """Its `forward` stands in for one layer's, and is copied and pickled with that layer."""

    _rowwise = False  # For a pickle that does not say.

    def __init__(self, layer: nn.Linear, rowwise: bool, native: bool) -> None:
        self._layer = layer
        self._rowwise = rowwise
        self._native = native

    def forward(self, input: Tensor) -> Tensor:
        weight_OI = self._layer.weight
        bias_O = self._layer.bias
        if not _is_lowered(input):
            return F.linear(input, weight_OI, bias_O)
        if not torch.compiler.is_compiling() and is_func_transforming():
            raise _refusal("do not work under torch.func's transforms")
        x_NI = input.reshape(-1, input.shape[-1]).to(torch.bfloat16)
        tokens = x_NI.shape[0]
        # The weight's gradient sums over tokens, which must fill whole tiles. Zeros change no scale or sum.
        missing = -tokens % TILE if self._native else 0
        if missing:
            y_NO = _Matmul.apply(F.pad(x_NI, (0, 0, 0, missing)), weight_OI, self._rowwise, self._native)[:tokens]
        else:
            y_NO = _Matmul.apply(x_NI, weight_OI, self._rowwise, self._native)
        if not torch.compiler.is_compiling() and current.scope is not None and current.scope.rules.packs:
            activations.after_matmul(y_NO)
        if bias_O is not None:
            y_NO = y_NO + bias_O.to(torch.bfloat16)
        output: Tensor = y_NO.reshape(*input.shape[:-1], -1)
        return output


def _is_lowered(input: Tensor) -> bool:
    """Whether this is a dense tensor that the rules would lower, and has a largest magnitude."""
    rules = active_key()
    device_type = input.device.type
    if rules is None or rules[1] is not torch.bfloat16 or not rules[0].startswith(device_type):
        return False
    is_on = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) in HALF
    is_dense = input.layout is torch.strided and not input.is_nested
    return is_on and is_dense and input.dtype in (torch.float32, *HALF) and input.numel() > 0


def _refusal(limit: str) -> UsageError:
    return UsageError(f"fp8 layers {limit}. Prepare this model with bf16, or name these layers in keep_fp32.")
