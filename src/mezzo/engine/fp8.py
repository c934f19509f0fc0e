"""Which linear layers run in fp8. Their arithmetic is in `fp8_linear`, which alone imports torchao."""

import logging
from collections.abc import Iterator

import torch
from torch import nn

from mezzo import hardware
from mezzo.engine.keep import Kept
from mezzo.engine.layers import instance_forward, own_modules, set_instance_forward
from mezzo.engine.names import plain_name
from mezzo.errors import UsageError, log
from mezzo.extras import import_extra
from mezzo.kernels.operands import HALF
from mezzo.policy import Policy

# fp8 tensor cores take matrices in tiles of this size. Emulation keeps to it too, so that a CPU run predicts a GPU run.
TILE = 16


def check_available(device: torch.device) -> None:
    if device.type == "mps":
        raise UsageError("fp8 cannot run on mps, which has no 8-bit floats. Use bf16 or fp16, or the cpu.")
    silenced = logging.root.manager.disable
    logging.disable(max(silenced, logging.WARNING))  # Its import warns about kernels and types that fp8 never uses.
    try:
        import_extra("torchao", "fp8")
    finally:
        logging.disable(silenced)


def describe_layers(policy: Policy) -> str:
    wide = f", with a harmonic mean of at least {policy.fp8_min_width}" if policy.fp8_min_width else ""
    return f"each nn.Linear whose two sizes are multiples of {TILE}{wide}"


def is_converted(module: nn.Module) -> bool:
    return type(getattr(instance_forward(module), "__self__", None)).__name__ == "Fp8Linear"


def apply(model: nn.Module, policy: Policy, kept: Kept, device: torch.device) -> None:
    """Undo any earlier conversion of `model`'s own layers, and under an fp8 policy convert those that gain from it."""
    for module in own_modules(model):
        if is_converted(module):
            set_instance_forward(module, None)
    if not policy.fp8:
        return
    from mezzo.engine.fp8_linear import Fp8Linear

    native = hardware.Format.FP8 in hardware.native_formats(device)
    layers = dict(_candidates(model, kept))
    left_out: dict[str, list[str]] = {}
    for name, layer in layers.items():
        obstacle = _obstacle(layer, policy.fp8_min_width)
        if obstacle:
            left_out.setdefault(obstacle, []).append(name)
        else:
            set_instance_forward(layer, Fp8Linear(layer, policy.fp8_rowwise, native).forward)
    if layers or set(own_modules(model)) == set(model.modules()):  # Or it only wraps a model that has had its say.
        log.warning(_summary(len(layers), left_out))


def _candidates(model: nn.Module, kept: Kept) -> Iterator[tuple[str, nn.Linear]]:
    """The layers whose matmul would run in bf16, in `nn.Linear.forward`."""
    own = set(own_modules(model)) - kept.modules
    # Attention reads this layer's weight, and never calls it.
    uncalled = {module.out_proj for module in model.modules() if _keeps_forward_of(nn.MultiheadAttention, module)}
    for name, module in model.named_modules():
        if (
            isinstance(module, nn.Linear)
            and module in own
            and module not in uncalled
            and _keeps_forward_of(nn.Linear, module)
            and kept.matrices.isdisjoint(module.parameters())
        ):
            yield plain_name(name) or type(model).__name__, module


def _keeps_forward_of(cls: type[nn.Module], module: nn.Module) -> bool:
    return type(module).forward is cls.forward and instance_forward(module) is None


def _obstacle(layer: nn.Linear, min_width: int) -> str | None:
    parameters = list(layer.parameters())
    if any(map(nn.parameter.is_lazy, parameters)):
        return "bf16, being lazy and not yet run"
    if any(type(p.data) is not torch.Tensor or p.dtype not in (torch.float32, *HALF) for p in parameters):
        return "unchanged, with quantised or float64 weights"
    if any(size == 0 or size % TILE for size in (layer.in_features, layer.out_features)):
        return f"bf16, with a size that is no multiple of {TILE}"
    # A matmul's time goes with the product of the sizes, and that of its casts with their sum.
    if 2 * layer.in_features * layer.out_features < min_width * (layer.in_features + layer.out_features):
        return f"bf16, being too small to gain, below fp8_min_width={min_width}"
    return None


def _summary(layers: int, left_out: dict[str, list[str]]) -> str:
    converted = layers - sum(map(len, left_out.values()))
    count = f"fp8: converted {converted} of {layers} linear layers"
    if not layers:
        return f"{count}. Only plain nn.Linear layers can be converted, so nothing here runs in fp8."
    reasons = (
        f"; {len(names)} stay {obstacle} ({names[0]}, ...)" if names[1:] else f"; 1 stays {obstacle} ({names[0]})"
        for obstacle, names in left_out.items()
    )
    return f"{count}{''.join(reasons)}.{'' if converted else ' So nothing here runs in fp8.'}"
