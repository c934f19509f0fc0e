"""A linear layer's forward through torchao's float8 matmul, on the layer's own parameters.

Inputs and weights are rounded to e4m3 and gradients to e5m2, each tensor scaled by its own largest magnitude.
The cast saturates, so any scale fixed beforehand would turn inf into 448. This one becomes 0 or NaN instead,
and the whole matmul NaN, which the step sees without an extra pass or a read from the device.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from mezzo._torch.autograd import is_func_transforming
from mezzo._torch.dispatcher import without_autocast
from mezzo._torch.modes import without_function_modes
from mezzo.engine.region import active_key
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF

# N tokens, I input features, O output features.

# Read from torchao's own layer, which cannot be used whole: it would replace the user's module.
_TEMPLATES = {
    native: Float8Linear(1, 1, device="meta", config=Float8LinearConfig(emulate=not native)) for native in (True, False)
}


@torch.compiler.allow_in_graph
class _Matmul(torch.autograd.Function):
    """torchao's matmul, out of reach of the op rules and autocast, which would round its operands again."""

    @staticmethod
    def forward(ctx: Any, x_NI: Tensor, weight_IO: Tensor, native: bool) -> Tensor:
        template = _TEMPLATES[native]
        with without_function_modes(), without_autocast():
            y_NO: Tensor = matmul_with_hp_or_float8_args.forward(
                ctx, x_NI, weight_IO, template.linear_mm_config, template.config
            )
        return y_NO.detach()  # It is a view, which autograd would not let an in-place activation change.

    @staticmethod
    def backward(ctx: Any, grad_NO: Tensor) -> tuple[Tensor, Tensor, None]:
        if torch.is_grad_enabled():
            raise _refusal("have no second derivative, which create_graph=True and gradient penalties need")
        # Reading the saved tensors may recompute a whole checkpointed block, which needs the rules within reach.
        unpacked = SimpleNamespace(**vars(ctx), saved_tensors=ctx.saved_tensors)
        with without_function_modes(), without_autocast():
            grad_NI, grad_IO, *_ = matmul_with_hp_or_float8_args.backward(unpacked, grad_NO)
        return grad_NI, grad_IO, None


class Fp8Linear:
    """Its `forward` stands in for one layer's, and is copied and pickled with that layer."""

    def __init__(self, layer: nn.Linear, row_multiple: int, native: bool) -> None:
        self._layer = layer
        self._row_multiple = row_multiple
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
        missing = -tokens % self._row_multiple
        if missing:
            y_NO = _Matmul.apply(F.pad(x_NI, (0, 0, 0, missing)), weight_OI.t(), self._native)[:tokens]
        else:
            y_NO = _Matmul.apply(x_NI, weight_OI.t(), self._native)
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
