"""Running a model under a policy, on a copy, and measuring how far it lands from fp32."""

import copy
import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mezzo._torch.modules import drop_parameters
from mezzo.engine.keep import find_kept
from mezzo.engine.layers import disown_parts
from mezzo.engine.names import plain_name
from mezzo.engine.optim import weights
from mezzo.errors import UsageError, first_line, is_out_of_memory, muted
from mezzo.kernels.cpu.attention import dropout_as_in_fp32
from mezzo.kernels.operands import tensors_in
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.training import random_state

Run = Callable[[Any], Any]
Measure = Callable[[Any, Any], Any]

_TABLES = (nn.Embedding, nn.EmbeddingBag)


@dataclasses.dataclass(frozen=True)
class _Outcome:
    output: Any
    gradients: list[Tensor]
    seconds: float


class Trials:
    def __init__(self, model: nn.Module, runs: Sequence[Run], gradients: bool, measure: Measure | None) -> None:
        self._model = model
        self._runs = runs
        self._gradients = gradients
        self._measure = measure
        self.device = next(model.parameters()).device
        self._references: list[_Outcome] = []
        self._errors: dict[tuple[Policy, int], float] = {}
        self._order = list(range(len(runs)))
        self.peaks: dict[str, float] = {}
        """The largest finite magnitude that each module took or gave in fp32."""
        self.count = 0
        self.after_run: Callable[[], None] = lambda: None

    @property
    def batches(self) -> int:
        return len(self._runs)

    def take_references(self) -> None:
        for run in self._runs:
            outcome = self._run(Policy.parse("fp32"), run, watch=True)
            self._references.append(outcome)
            if self._measure is None and not isinstance(outcome.output, Tensor):
                raise UsageError(
                    f"run(model) returned a {type(outcome.output).__name__}. Return one tensor, such as the logits, "
                    "or give error= a function that compares two such results."
                )
            if not math.isfinite(self._distance(outcome, outcome)):
                raise UsageError(
                    "Even in fp32, run(model) gives NaN, or nothing but zeros, so no error can be measured against "
                    "it. Check the model and the batch."
                )

    def screen(self, policy: Policy) -> float:
        """The error on the batch that last failed."""
        return self._error(policy, self._order[0])

    def judge(self, policy: Policy, tolerance: float) -> float:
        """The worst error over all batches, or the first that is above `tolerance`."""
        for batch in list(self._order):
            error = self._error(policy, batch)
            if error > tolerance:
                self._order.sort(key=lambda other: other != batch)
                return error
        return max(self._error(policy, batch) for batch in self._order)

    def seconds(self, policy: Policy) -> float:
        try:
            return self._run(policy, self._runs[0]).seconds
        except Exception:
            return math.nan

    def share_in_16_bits(self, policy: Policy) -> float:
        """Of all weights if the policy narrows or packs them, and otherwise of the matrices that matmuls read."""
        with _quietly():
            kept = find_kept(self._model, policy).parameters
        counted = [weight for weight in self._model.parameters() if weight.is_floating_point()]
        if policy.weights is torch.float32 and not policy.frozen:
            layers = (module for module in self._model.modules() if not isinstance(module, _TABLES))
            matrices = {weight for layer in layers for weight in layer.parameters(recurse=False) if weight.ndim > 1}
            counted = list(matrices) or counted
        return sum(weight.numel() for weight in counted if weight not in kept) / sum(map(Tensor.numel, counted))

    def _error(self, policy: Policy, batch: int) -> float:
        if (policy, batch) not in self._errors:
            try:
                outcome = self._run(policy, self._runs[batch])
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                # It ran in fp32, so this is what 16 bits did: a NaN in a draw, say.
                self._errors[policy, batch] = math.inf
            else:
                self._errors[policy, batch] = self._distance(outcome, self._references[batch])
        return self._errors[policy, batch]

    def _distance(self, outcome: _Outcome, reference: _Outcome) -> float:
        if self._measure is None:
            errors = [relative_error([outcome.output], [reference.output])]
        else:
            errors = [_as_number(self._measure(outcome.output, reference.output))]
        if self._gradients:
            errors.append(relative_error(outcome.gradients, reference.gradients))
        return math.inf if any(map(math.isnan, errors)) else max(errors)

    def _run(self, policy: Policy, run: Run, watch: bool = False) -> _Outcome:
        """Every run starts from the same weights, buffers and random state, and changes none of the caller's."""
        self.count += 1
        with _quietly(), random_state.preserved(self.device), dropout_as_in_fp32(), torch.inference_mode(False):
            rt = Runtime(policy, self.device, "single")
            model = rt.prepare(_working_copy(self._model))
            if watch:
                self._watch(model)
            start = self._now()
            # As each is used: a training loop puts its loss under the policy too, and inference only calls the model.
            with (
                rt.autocast() if self._gradients else nullcontext(),
                torch.set_grad_enabled(self._gradients),
                _refusing_calls(self._model) if watch else nullcontext(),
            ):
                output = run(model)
            gradients = _gradients(output, model) if self._gradients else []
            output = output.detach().clone() if isinstance(output, Tensor) else output
            outcome = _Outcome(output, gradients, self._now() - start)
        for module in model.modules():  # A prepared model is a cycle, which would hold its weights until a collection.
            drop_parameters(module)
        self.after_run()
        return outcome

    def _watch(self, model: nn.Module) -> None:
        def record(name: str, module: nn.Module, args: Any, output: Any) -> None:
            for tensor in tensors_in((args[:1], output), {}):
                if tensor.is_floating_point() and tensor.numel() and tensor.layout is torch.strided:
                    peak = tensor.detach().abs().nan_to_num_(0.0, 0.0).max().item()
                    self.peaks[name] = max(self.peaks.get(name, 0.0), peak)

        for name, module in model.named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                module.register_forward_hook(functools.partial(record, plain_name(name)))

    def _now(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        return time.perf_counter()


def relative_error(values: Sequence[Any], references: Sequence[Tensor]) -> float:
    """In the L2 norm, over all the tensors. An infinity that fp32 has too, as in masked logits, is no error."""
    wrong = size = 0.0
    for value, reference in zip(values, references, strict=True):
        if not isinstance(value, Tensor) or value.shape != reference.shape:
            return math.inf
        kind = torch.complex64 if reference.is_complex() else torch.float32
        value = value.to(kind)
        reference = reference.to(kind)
        is_masked = reference.isinf() & (value == reference)
        wrong += _squared_norm((value - reference).masked_fill_(is_masked, 0))
        size += _squared_norm(reference.masked_fill(reference.isinf(), 0))
    return math.sqrt(wrong / size) if size else math.nan


def _squared_norm(tensor: Tensor) -> float:
    return sum(float(chunk.abs().cpu().double().square().sum()) for chunk in tensor.reshape(-1).split(2**22))


def _gradients(loss: Any, model: nn.Module) -> list[Tensor]:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise UsageError(
            "With gradients=True, run(model) must return a loss: one number that depends on the model's trainable "
            "weights. Use the model that run is given, and no torch.no_grad()."
        )
    model.zero_grad()
    loss.float().backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in trained]


def _working_copy(model: nn.Module) -> nn.Module:
    """With memory of its own, since some layers write to their weights in forward."""
    memo: dict[int, Any] = {}
    for weight in model.parameters():
        if type(weight) is nn.Parameter:
            memo[id(weight)] = nn.Parameter(weights.best(weight).clone(), weight.requires_grad)
    for module in model.modules():  # Such as the weight that a hook computes, which PyTorch refuses to copy.
        memo |= {id(v): v.detach() for v in vars(module).values() if isinstance(v, Tensor) and not v.is_leaf}
    try:
        duplicate = copy.deepcopy(model, memo)
        disown_parts(duplicate)
    except (TypeError, RuntimeError) as error:
        reason = first_line(error)
        raise UsageError(
            f"tune works on copies, but this model cannot be copied: {reason}. Remove that part."
        ) from None
    return duplicate


@contextmanager
def _refusing_calls(original: nn.Module) -> Iterator[None]:
    def refuse(*_: Any) -> None:
        raise UsageError(
            "run called the original model, and not the copy that it was given. Write it as "
            "`lambda model: model(batch)`, and remove any wrapper of `forward` that refers to the original."
        )

    with ExitStack() as hooks:
        for module in original.modules():
            if next(module.parameters(recurse=False), None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(refuse))
        yield


def _as_number(error: Any) -> float:
    try:
        return float(error)
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"error(output, reference) must return one number, not {error!r:.60}.") from None


@contextmanager
def _quietly() -> Iterator[None]:
    """Preparing says the same things at every trial."""
    with muted(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "keep_fp32")
        yield
