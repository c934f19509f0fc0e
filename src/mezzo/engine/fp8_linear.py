"""A linear layer's forward through torchao's float8 product, on the layer's own parameters.

Inputs and weights are rounded to e4m3 and gradients to e5m2, each tensor scaled by its own largest magnitude.
The cast saturates, so any scale fixed beforehand would turn inf into 448. This one becomes 0 or NaN instead,
and the whole product NaN, which the updater sees without an extra pass or a read from the device.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

from mezzo.engine.region import rules_in_force
from mezzo.engine.rules import Rules
from mezzo.errors import UsageError
from mezzo.kernels.operands import HALF

# N tokens, I input features, O output features.

# Read from torchao's own layer, which cannot be used whole: it would replace the user's module.
_TEMPLATES = {
    native: Float8Linear(1, 1, device="meta", config=Float8LinearConfig(emulate=not native)) for native in (True, False)
}


@torch.compiler.allow_in_graph
class _Product(torch.autograd.Function):
    """torchao's product, out of reach of the op rules and autocast, which would round its operands again."""

    @staticmethod
    def forward(ctx: Any, x_NI: Tensor, weight_IO: Tensor, native: bool) -> Tensor:
        template = _TEMPLATES[native]
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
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
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
            grad_NI, grad_IO, *_ = matmul_with_hp_or_float8_args.backward(unpacked, grad_NO)
        return grad_NI, grad_IO, None


class Fp8Linear:
    """Its `forward` stands in for one layer's, and is copied and pickled with that layer."""

    def __init__(self, layer: nn.Linear, row_multiple: int, native: bool) -> None:
        self._layer, self._row_multiple, self._native = layer, row_multiple, native

    def forward(self, input: Tensor) -> Tensor:
        weight_OI, bias_O = self._layer.weight, self._layer.bias
        rules = rules_in_force()
        if rules is None or not rules.lowering() or not _is_scalable(input, rules):
            return F.linear(input, weight_OI, bias_O)
        if not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active():
            raise _refusal("do not work under torch.func's transforms")
        x_NI = input.reshape(-1, input.shape[-1]).to(rules.compute)
        tokens = x_NI.shape[0]
        # The weight's gradient sums over tokens, so the unit needs whole tiles of them. Zeros change no scale or sum.
        if missing := -tokens % self._row_multiple:
            y_NO = _Product.apply(F.pad(x_NI, (0, 0, 0, missing)), weight_OI.t(), self._native)[:tokens]
        else:
            y_NO = _Product.apply(x_NI, weight_OI.t(), self._native)
        if bias_O is not None:
            y_NO = y_NO + bias_O.to(rules.compute)
        output: Tensor = y_NO.reshape(*input.shape[:-1], -1)
        return output


def _is_scalable(input: Tensor, rules: Rules) -> bool:
    """Whether this is a dense tensor that the rules would lower, and has a largest magnitude."""
    dense = input.layout is torch.strided and not input.is_nested
    lowered = input.dtype in (torch.float32, *HALF) and input.device.type == rules.device_type
    return dense and lowered and input.numel() > 0


def _refusal(limit: str) -> UsageError:
    return UsageError(f"fp8 layers {limit}. Prepare this model with bf16, or name these layers in keep_fp32.")
