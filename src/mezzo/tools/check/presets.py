"""Each preset against float64: a model's output and gradients, AdamW's steps, and a step that must be skipped.

Tolerances follow from the policy's fields, so a new preset needs no entry here.
"""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from mezzo import hardware
from mezzo.engine.frozen.derived import unpacked
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.check.model import Size, freeze_matrices, loss_of, random_tokens, transformer
from mezzo.tools.check.rows import Outcome, Status, worst

_SIZE = Size(width=256, layers=1, batch=2, tokens=128)
_FP8_ROWS = 32
# The second step reads the moments that the first has stored.
_STEPS = 2
_MOST_OVERFLOWS = 16
# Large beside the gaps between bf16 weights, so that rounding is a small part of a step.
_LEARNING_RATE = 2**-5
# fp32's own error, over a model.
_LEAST_TOLERANCE = 2e-5
# An output whose error is below this share of the format's epsilon was computed in a wider one.
_LEAST_ERROR = 1 / 16


def why_unavailable(policy: Policy, device: torch.device) -> str | None:
    try:
        Runtime(policy, device, "single")
    except UsageError as error:
        return str(error)
    return None


def check(policy: Policy, device: torch.device) -> Outcome:
    if reason := why_unavailable(policy, device):
        return Outcome(Status.SKIPPED, reason)
    rt = Runtime(policy, device, "single")
    exact, inputs, targets = _problem(policy)
    model = rt.prepare(copy.deepcopy(exact))
    if policy._frozen_bits and not _is_packed(model, policy._frozen_bits):
        return Outcome(Status.MISMATCH, f"its frozen matrices are not packed in {policy.frozen}")
    errors = {"packing": _packing_error(model, exact)} if policy.frozen else {}
    exact.double().load_state_dict(rt.full_state_dict(model, torch.float32))
    exact_output = exact(inputs.double() if inputs.is_floating_point() else inputs)
    inputs = inputs.to(device)
    with torch.set_grad_enabled(policy.trains):
        errors["output"] = _error([model(inputs)], [exact_output])

    faults = []
    if policy.trains:
        loss_of(exact_output, targets).backward()
        training = _Training(rt, model, exact, inputs, targets.to(device))
        errors |= training.errors()
        if not training.skips_a_bad_step():
            faults.append("a step on a NaN changed the weights")
    tolerances = _tolerances(policy)
    for name, error in errors.items():
        if error > tolerances[name]:
            faults.append(f"the tolerance for the {name} is {tolerances[name]:.1e}")
    is_native = _format(policy) in hardware.native_formats(device)
    route = f"{'native' if is_native else 'emulated'} {_format(policy)}"
    if _format(policy) is not hardware.Format.FP32 and errors["output"] < _LEAST_ERROR * _epsilon(policy):
        if policy.tf32 and is_native:  # PyTorch's switch only allows it, and NVIDIA_TF32_OVERRIDE=0 overrules that.
            route = "fp32, as the device did not use the TF32 that it was allowed"
        else:
            faults.append(f"the output is too exact to have been computed in {_format(policy)}")

    figures = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    detail = "; ".join([f"{route}: error of the {figures}", *faults])
    return Outcome(Status.MISMATCH if faults else Status.OK, detail, errors)


def _problem(policy: Policy) -> tuple[nn.Module, Tensor, Tensor]:
    """A model on the CPU, its inputs and their targets."""
    torch.manual_seed(0)
    if policy.fp8:
        width = max(policy.fp8_min_width, _SIZE.width)  # A narrower layer would stay in bf16.
        layer = nn.Sequential(nn.Linear(width, width))
        return layer, torch.randn(1, _FP8_ROWS, width), torch.randint(width, (1, _FP8_ROWS))
    model = transformer(_SIZE)
    return freeze_matrices(model) if policy.frozen else model, random_tokens(_SIZE), random_tokens(_SIZE)


def _is_packed(model: nn.Module, bits: int) -> bool:
    """The table and the head stay in 8 bits."""
    widths = {p.bits if isinstance(p, PackedWeight) else None for p in model.parameters() if not p.requires_grad}
    return widths == {bits, 8}


def _packing_error(model: nn.Module, original: nn.Module) -> float:
    """The other errors are measured from the packed values, so they would not show this one."""
    frozen = [[unpacked(p) for p in each.parameters() if not p.requires_grad] for each in (model, original)]
    return _error(*frozen)


class _Training:
    def __init__(self, rt: Runtime, model: nn.Module, exact: nn.Module, inputs: Tensor, targets: Tensor) -> None:
        """`exact` has the same weights in float64, and their gradients."""
        self._rt = rt
        self._model = model
        self._exact = exact
        self._inputs = inputs
        self._targets = targets
        self._optimizer = torch.optim.AdamW(_trained(model), _LEARNING_RATE)
        rt.prepare(self._optimizer)

    def _backward(self, factor: float = 1.0) -> list[Tensor]:
        self._optimizer.zero_grad()
        (loss_of(self._model(self._inputs), self._targets) * factor).backward()
        return _gradients(self._model)

    def _finite_gradients(self) -> list[Tensor]:
        """fp16's loss scale may have to fall first, by steps that are skipped."""
        for _ in range(_MOST_OVERFLOWS if self._rt.policy.scale_loss else 0):
            gradients = self._backward()
            if all(gradient.isfinite().all() for gradient in gradients):
                return gradients
            self._optimizer.step()
        return self._backward()

    def _weights(self) -> list[Tensor]:
        state = self._rt.full_state_dict(self._model, torch.float32)
        return [state[name].clone() for name, weight in self._model.named_parameters() if weight.requires_grad]

    def errors(self) -> dict[str, float]:
        """The exact optimiser is given the preset's gradients. Adam would magnify an error in one near zero."""
        start = self._weights()
        parameters = _trained(self._exact)
        exact_optimizer = torch.optim.AdamW(parameters, _LEARNING_RATE, fused=True)
        errors = {}
        for step in range(_STEPS):
            gradients = self._finite_gradients()
            if step == 0:
                errors["gradient"] = _error(gradients, _gradients(self._exact))
            for parameter, gradient in zip(parameters, gradients, strict=True):
                parameter.grad = gradient.cpu().double()
            self._optimizer.step()
            exact_optimizer.step()
        moves = [[now - then for now, then in zip(end, start, strict=True)] for end in (self._weights(), parameters)]
        return errors | {"step": _error(*moves)}

    def skips_a_bad_step(self) -> bool:
        before = self._weights()
        self._backward(torch.nan)
        self._optimizer.step()
        return all(map(torch.equal, before, self._weights()))


def _trained(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _gradients(model: nn.Module) -> list[Tensor]:
    return [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in _trained(model)]


def _error(found: Iterable[Tensor], exact: Iterable[Tensor]) -> float:
    """The largest relative error of any one tensor, so that a small one's counts."""
    pairs = [(ours.detach().cpu(), theirs.detach()) for ours, theirs in zip(found, exact, strict=True)]
    return worst(((ours - theirs).norm() / theirs.norm()).item() for ours, theirs in pairs)


def _format(policy: Policy) -> hardware.Format:
    return hardware.Format.FP8 if policy.fp8 else hardware.Format.of(policy.compute, policy.tf32)


def _epsilon(policy: Policy) -> float:
    # TF32 has as many fraction bits as fp16.
    return torch.finfo(torch.float8_e4m3fn if policy.fp8 else torch.float16 if policy.tf32 else policy.compute).eps


def _tolerances(policy: Policy) -> dict[str, float]:
    # A model's rounding errors add up to about one epsilon. fp8's are those of one layer.
    matmuls = max((1 if policy.fp8 else 3) * _epsilon(policy), _LEAST_TOLERANCE)
    # Each step rounds weights of about one by up to their epsilon. Moments in codes keep a few bits each.
    weights = torch.finfo(torch.float32 if policy.remainder else policy.weights).eps / _LEARNING_RATE
    moments = torch.finfo(policy.moments).eps if policy.moments.is_floating_point else 2**-3
    step = max(weights / 2 + moments, 5 * _LEAST_TOLERANCE)
    # Codes span about five standard deviations, and rounding is off by 0.3 of the gap between two.
    packing = 2 / 2**policy._frozen_bits if policy._frozen_bits else 0
    return {"packing": packing, "output": matmuls, "gradient": matmuls, "step": step}
