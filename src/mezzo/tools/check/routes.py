"""The fast routes, each against its reference. A new route is one entry of `ROUTES`.

A route is reached as a model reaches it, and the functions that ran show which one was taken.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mezzo import hardware
from mezzo.engine import gradients
from mezzo.engine.linear_loss import linear_cross_entropy
from mezzo.kernels import int8, steps, triton
from mezzo.kernels.cpu import attention, eligibility, norms
from mezzo.kernels.steps import checks, dispatch
from mezzo.runtime import Runtime
from mezzo.tools.check import packed
from mezzo.tools.check.rows import Outcome, Status, functions_called, relative_error, worst

Shape = tuple[int, ...]
Obstacle = Callable[[torch.device], str | None]

# Sums of thousands of fp32 terms are this far from exact, whatever their order.
_LEAST_TOLERANCE = 1e-5


class Comparison(NamedTuple):
    is_close: bool
    summary: str
    figures: Mapping[str, float] = {}


class Kernel(NamedTuple):
    title: str
    function: str
    """The start of the name, below `mezzo.kernels`, of a function that only this kernel calls."""
    why_not: Obstacle


@dataclasses.dataclass(frozen=True)
class Route:
    name: str
    compare: Callable[[torch.device], Comparison]
    kernels: Mapping[str, Kernel]
    """By the type of device."""
    fallback: str = "PyTorch's kernel"
    is_cpu_only: bool = True

    def check(self, device: torch.device) -> Outcome:
        if self.is_cpu_only and device.type != "cpu":
            return Outcome(Status.SKIPPED, "a route for the CPU, which `mezzo check --device cpu` tests")
        comparison = self.compare(device)
        called = functions_called(lambda: self.compare(device))
        kernel = self.kernels.get(device.type)
        if kernel and any(name.startswith(f"mezzo.kernels.{kernel.function}") for name in called):
            ran = kernel.title
        elif why_not := kernel.why_not(device) if kernel else f"mezzo has no kernel for {device.type}":
            ran = f"{self.fallback}, as {why_not}"
        elif comparison.is_close:
            return Outcome(Status.ERROR, "its kernel suits this machine but did not run, and so is untested")
        else:
            ran = "not its kernel"
        status = Status.OK if comparison.is_close else Status.MISMATCH
        return Outcome(status, f"{ran}: {comparison.summary}", dict(comparison.figures))


def _op(
    op: Callable[..., Tensor], *shapes: Shape, dtype: torch.dtype = torch.bfloat16, backward: bool = True, gaps: int = 1
) -> Callable[[torch.device], Comparison]:
    """Compare `op` of random operands, and its gradients, with float64. It may be `gaps` times epsilon off."""

    def results_of(call: Callable[..., Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        with torch.set_grad_enabled(backward):
            output = call(*[operand.requires_grad_(backward) for operand in operands])
        if not backward:
            return [output]
        # With a mean above zero, a sum that is kept in 16 bits stops growing.
        grad = (_random(output.shape, seed=len(shapes)) + 0.5).to(dtype).to(output)
        return [output, *torch.autograd.grad(output, operands, grad)]

    def compare(device: torch.device) -> Comparison:
        operands = [_random(shape, seed).to(dtype) for seed, shape in enumerate(shapes)]
        exact = results_of(op, [operand.double() for operand in operands])
        found = results_of(Runtime(dtype, device, "single").autocast()(op), [x.to(device) for x in operands])
        errors = list(map(relative_error, found, exact))
        limits = [max(gaps * torch.finfo(result.dtype).eps, _LEAST_TOLERANCE) for result in found]
        share = worst(error / limit for error, limit in zip(errors, limits, strict=True))
        summary = f"error {worst(errors):.1e}, {share:.0%} of the tolerance"
        return Comparison(share <= 1, summary, {"error": worst(errors), "share_of_tolerance": share})

    return compare


def _random(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def _indices(count: int, high: int) -> Tensor:
    return torch.randint(high, (count,), generator=torch.Generator().manual_seed(0))


def _head_loss(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    targets = _indices(len(hidden), len(weight)).to(hidden.device)
    if hidden.dtype is torch.float64:
        return F.cross_entropy(F.linear(hidden, weight, bias) / 8, targets)
    # The logits are rounded to the operands' dtype, which therefore sets the tolerance.
    return linear_cross_entropy(hidden, weight, targets, bias=bias, logit_scale=1 / 8).to(hidden.dtype)


def _rule(rule: str) -> Callable[[torch.device], Comparison]:
    """Compare each variant of a rule of `kernels.steps` with the reference."""

    def compare(device: torch.device) -> Comparison:
        variants = [variant for variant in checks.variants() if variant.rule == rule]
        counted = steps.counts_on_device(device)
        differences = {
            str(variant): checks.compare(lambda work: dispatch.run([work]), variant, device, counted)
            for variant in variants
        }
        return _agreement(differences, "variants")

    return compare


def _norm(device: torch.device) -> Comparison:
    def norm(tensors: list[Tensor]) -> Tensor:
        if device.type == "cpu":  # Its kernel takes no empty tensor, and no short list. Zeros leave the norm as it is.
            tensors = [*filter(Tensor.numel, tensors), tensors[0].new_zeros(norms.MIN_ELEMENTS)]
        return gradients.total_norm(tensors, device)

    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    return _agreement({str(dtype): checks.compare_norm(norm, dtype, device) for dtype in dtypes}, "dtypes")


def _int8(device: torch.device) -> Comparison:
    dtypes = (torch.bfloat16, torch.float16, torch.float32)
    return _agreement({str(dtype): int8.compare_route(dtype, device) for dtype in dtypes}, "dtypes")


def _packed(name: str, differences: Callable[[torch.device], packed.Differences], kernels: dict[str, Kernel]) -> Route:
    return Route(name, lambda device: _agreement(differences(device), "variants"), kernels, "plain PyTorch", False)


def _agreement(differences: Mapping[str, str | None], what: str) -> Comparison:
    wrong = [f"{name}, where {difference}" for name, difference in differences.items() if difference]
    summary = f"{len(differences) - len(wrong)} of {len(differences)} {what} agree"
    if wrong:
        summary += f". The first that does not is {wrong[0]}"
    return Comparison(not wrong, summary, {"compared": len(differences), "differing": len(wrong)})


def _never(device: torch.device) -> None:
    return None


def _no_vectors(device: torch.device) -> str | None:
    return None if eligibility.has_vectors() else "mezzo's needs AVX2, and numba set to compile for this CPU"


def _has_native(dtype: torch.dtype, device: torch.device) -> str | None:
    wanted = hardware.Format.of(dtype)
    return f"this CPU has native {wanted}" if wanted in hardware.native_formats(device) else None


def _no_gain(dtype: torch.dtype, device: torch.device) -> str | None:
    return _has_native(dtype, device) or _no_vectors(device)


def _no_bf16_linear(device: torch.device) -> str | None:
    return None if eligibility.multiplies_pairs() else _no_gain(torch.bfloat16, device)


def _no_attention(device: torch.device) -> str | None:
    return _no_vectors(device) or (None if attention.supported() else "this CPU has AMX")


def _no_decoding(device: torch.device) -> str | None:
    return _no_attention(device) and _no_gain(torch.bfloat16, device)


def _on_cpu(function: str, why_not: Obstacle = _no_vectors, title: str = "numba kernel") -> dict[str, Kernel]:
    return {"cpu": Kernel(title, function, why_not)}


def _in_triton(function: str, title: str = "Triton kernel") -> dict[str, Kernel]:
    def why_not(device: torch.device) -> str | None:
        reason = triton.why_unusable(device)
        return reason and f"Triton cannot run ({reason})"

    return {"cuda": Kernel(title, function, why_not)}


_no_bf16_gain = functools.partial(_no_gain, torch.bfloat16)
_attend = F.scaled_dot_product_attention
_MATMUL = "cpu.matmul.launch"
_STEPS = _on_cpu("cpu.steps", _never) | _in_triton("triton.steps")
_PACKED_MATMUL = _on_cpu("cpu.frozen.launch.multiply")
_UNPACKED_MATMUL = _PACKED_MATMUL | _in_triton("triton.frozen.unpack", "Triton kernel, then cuBLAS")
# Sizes are large enough for the kernel to be chosen, and where it allows, no multiple of its tiles.
_LINEAR = (531, 523), (517, 523), (517,)

ROUTES = (
    Route("linear, bf16", _op(F.linear, *_LINEAR), _on_cpu(_MATMUL, _no_bf16_linear)),
    Route(
        "linear, fp16",
        _op(F.linear, *_LINEAR, dtype=torch.float16),
        _on_cpu(_MATMUL, functools.partial(_no_gain, torch.float16)),
    ),
    Route("linear, few rows", _op(F.linear, (3, 523), (517, 523), (517,), backward=False), _on_cpu(_MATMUL)),
    Route("matmul, few rows", _op(torch.mm, (3, 523), (523, 517), backward=False), _on_cpu(_MATMUL)),
    Route(
        "batched matmul",
        _op(torch.bmm, (3, 67, 45), (3, 45, 51)),
        _on_cpu("reference.widened", functools.partial(_has_native, torch.bfloat16), "widened to fp32"),
    ),
    Route(
        "convolution",
        _op(functools.partial(F.conv2d, padding=1), (2, 123, 9, 7), (131, 123, 3, 3), (131,)),
        _on_cpu("cpu.matmul.patches", _no_bf16_gain),
    ),
    Route(
        "attention",
        # The weights are rounded to bf16 before they multiply the values.
        _op(functools.partial(_attend, is_causal=True), *[(2, 3, 133, 64)] * 3, gaps=2),
        _on_cpu("cpu.attention.launch", _no_attention),
    ),
    Route(
        "attention, one query",
        _op(_attend, (2, 3, 1, 64), *[(2, 3, 133, 64)] * 2, backward=False, gaps=2),
        _on_cpu("cpu.attention.few_queries", _no_decoding),
    ),
    Route("GELU", _op(F.gelu, (259, 263)), _on_cpu("cpu.gelu.kernel")),
    Route(
        "cross-entropy",
        _op(lambda logits: F.cross_entropy(logits, _indices(131, 8209), reduction="none"), (131, 8209)),
        _on_cpu("cpu.cross_entropy._Losses", _never, "in chunks of rows"),
    ),
    Route(
        "linear cross-entropy",
        _op(_head_loss, (531, 67), (8209, 67), (8209,), gaps=2),
        _on_cpu("linear_cross_entropy.chunks", _never, "in chunks of tokens") | _in_triton("triton.cross_entropy"),
        "in chunks of tokens, in plain PyTorch",
        is_cpu_only=False,
    ),
    Route(
        "lookup",
        _op(lambda table: F.embedding(_indices(4099, 5) * 1021, table), (8209, 131)),
        _on_cpu("cpu.lookups._Rows", _never, "summed in fp32"),
    ),
    Route("gradient norm", _norm, _on_cpu("cpu.norms.kernel") | _in_triton("triton.norms"), is_cpu_only=False),
    Route("Adam step", _rule("adam"), _STEPS, "plain PyTorch", is_cpu_only=False),
    Route("4-bit Adam step", _rule("bounded_adam"), _STEPS, "plain PyTorch", is_cpu_only=False),
    Route("SGD step", _rule("sgd"), _STEPS, "plain PyTorch", is_cpu_only=False),
    Route("moving average", _rule("average"), _STEPS, "plain PyTorch", is_cpu_only=False),
    Route("int8 blocks", _int8, _on_cpu("cpu.int8") | _in_triton("triton.int8"), "plain PyTorch", is_cpu_only=False),
    _packed("pack", packed.pack, _on_cpu("cpu.frozen.search", _never)),
    _packed("unpack", packed.unpack, _on_cpu("cpu.frozen.launch.unpack") | _in_triton("triton.frozen.unpack")),
    _packed(
        "packed, few rows", functools.partial(packed.linear, 3), _PACKED_MATMUL | _in_triton("triton.frozen.linear")
    ),
    _packed("packed linear", functools.partial(packed.linear, 131), _UNPACKED_MATMUL),
    _packed("packed matmul", functools.partial(packed.matmul, 131), _UNPACKED_MATMUL),
    Route("conversions", _rule("copy"), _STEPS, "plain PyTorch", is_cpu_only=False),
)
