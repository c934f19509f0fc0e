"""Each preset's speed against hand-written autocast. They take turns, so that a machine's drift falls on both."""

import gc
import logging
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mezzo import hardware
from mezzo.errors import is_out_of_memory, log
from mezzo.policy import Policy
from mezzo.runtime import Runtime
from mezzo.tools.check.model import Size, freeze_matrices, loss_of, random_tokens, transformer
from mezzo.tools.check.presets import why_unavailable
from mezzo.tools.check.rows import Outcome, Status, failure

Work = Callable[[], Tensor]

_SMALL = Size(width=384, layers=2, batch=2, tokens=256)
# For a GPU with at least so many multiprocessors and bytes. Only the first is wide enough for fp8, which
# compiles its casts anew for each shape of layer. So that one's layers are all square.
_GPU_SIZES = (
    (64, 20 * 2**30, Size(width=4096, layers=2, batch=4, tokens=2048, mlp_ratio=1)),
    (8, 3 * 2**30, Size(width=1024, layers=2, batch=4, tokens=1024)),
)
# Rounds go on until each preset has had this share of the time, which a slow autocast uses up in the fewest.
_SECONDS_PER_PRESET = 1.5
_FEWEST_ROUNDS = 3
_MOST_ROUNDS = 15
_BASELINE = ""


class _Job(NamedTuple):
    trains: bool
    is_frozen: bool

    @classmethod
    def of(cls, policy: Policy) -> "_Job":
        return cls(policy.trains, policy.frozen is not None)

    def __str__(self) -> str:
        return ("step" if self.trains else "forward pass") + (" with frozen matrices" if self.is_frozen else "")


def size_for(device: torch.device) -> Size:
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        for multiprocessors, memory, size in _GPU_SIZES:
            if gpu.multi_processor_count >= multiprocessors and gpu.total_memory >= memory:
                return size
    return _SMALL


def autocast_dtype(device: torch.device) -> torch.dtype:
    is_usual = device.type == "cpu" or hardware.Format.BF16 in hardware.native_formats(device)
    return torch.bfloat16 if is_usual else torch.float16


def measure(policies: Sequence[Policy], device: torch.device) -> Iterator[tuple[str, Outcome]]:
    """A GPU has room for one preset beside autocast. On a CPU they share its turns, which may be 20 times as long."""
    if device.type == "cpu":
        jobs = dict.fromkeys(map(_Job.of, policies))
        groups = [[policy for policy in policies if _Job.of(policy) == job] for job in jobs]
    else:
        groups = [[policy] for policy in policies]
    for group in groups:
        gc.collect()  # The last group's models are in reference cycles.
        outcomes = _measure_together(group, device)
        yield from ((policy.name, outcomes[policy.name]) for policy in group)


def _measure_together(policies: Sequence[Policy], device: torch.device) -> dict[str, Outcome]:
    job = _Job.of(policies[0])
    outcomes = {}
    notes: dict[str, list[str]] = {}
    works = {}
    for policy in policies:
        if reason := why_unavailable(policy, device):
            outcomes[policy.name] = Outcome(Status.SKIPPED, reason)
            continue
        with _recording_failure(outcomes, policy.name), _noting(notes.setdefault(policy.name, [])):
            works[policy.name] = _with_mezzo(policy, device)
    with _recording_failure(outcomes, _BASELINE):
        works[_BASELINE] = _with_autocast(job, device)

    seconds = _take_turns(works, outcomes, _SECONDS_PER_PRESET * len(policies))
    for name in [policy.name for policy in policies if policy.name not in outcomes]:
        if _BASELINE in outcomes:
            outcomes[name] = Outcome(Status.SKIPPED, f"autocast itself failed: {outcomes[_BASELINE].detail}")
        else:
            outcomes[name] = _compared(seconds[name], seconds[_BASELINE], job, notes[name])
    return outcomes


def _take_turns(works: dict[str, Work], outcomes: dict[str, Outcome], budget: float) -> dict[str, list[float]]:
    """Seconds in each round, after one that loads the kernels. A work that fails gets an outcome, and drops out."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    order = random.Random(0)
    for finished in range(_MOST_ROUNDS + 1):
        if finished > _FEWEST_ROUNDS and sum(sum(times[1:]) for times in seconds.values()) > budget:
            break
        for name in order.sample(list(works), len(works)):
            if name not in outcomes and _BASELINE not in outcomes:
                with _recording_failure(outcomes, name):
                    start = time.perf_counter()
                    loss = works[name]().cpu()  # The copy waits for all that the device has been given.
                    seconds[name].append(time.perf_counter() - start)
                    if not loss.isfinite():  # Its steps are skipped, which would flatter the time.
                        outcomes[name] = Outcome(Status.MISMATCH, "its loss is not finite")
    return {name: times[1:] for name, times in seconds.items()}


def _compared(ours: Sequence[float], theirs: Sequence[float], job: _Job, notes: Sequence[str]) -> Outcome:
    ratios = [their / our for our, their in zip(ours, theirs, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    median = statistics.median(ours)
    detail = f"{middle:.2f}x ({low:.2f} to {high:.2f}), {1e3 * median:.1f} ms a {job}"
    figures = {"speed": middle, "seconds": median, "autocast_seconds": statistics.median(theirs), "rounds": len(ours)}
    return Outcome(Status.OK, ". ".join([detail, *notes]), figures)


def _model_and_batch(job: _Job, device: torch.device) -> tuple[nn.Module, Tensor, Tensor]:
    size = size_for(device)
    torch.manual_seed(0)
    with device:
        model = transformer(size)
        return freeze_matrices(model) if job.is_frozen else model, random_tokens(size), random_tokens(size)


def _with_mezzo(policy: Policy, device: torch.device) -> Work:
    rt = Runtime(policy, device, "single")
    model, tokens, targets = _model_and_batch(_Job.of(policy), device)
    rt.prepare(model)

    def forward() -> Tensor:
        return loss_of(model(tokens), targets)

    if not policy.trains:
        return torch.no_grad()(forward)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    rt.prepare(optimizer)

    def step() -> Tensor:
        loss = forward()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def _with_autocast(job: _Job, device: torch.device) -> Work:
    model, tokens, targets = _model_and_batch(job, device)
    dtype = autocast_dtype(device)
    for layer in model.modules():
        if job.is_frozen and isinstance(layer, nn.Linear):  # Or autocast would cast it again in each step.
            layer.weight.data = layer.weight.data.to(dtype)

    def forward() -> Tensor:
        with torch.autocast(device.type, dtype):
            return loss_of(model(tokens), targets)

    if not job.trains:
        return torch.no_grad()(forward)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype is torch.float16)

    def step() -> Tensor:
        loss = forward()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return loss.detach()

    return step


@contextmanager
def _recording_failure(outcomes: dict[str, Outcome], name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_too_large = is_out_of_memory(error)
        outcomes[name] = (
            Outcome(Status.SKIPPED, "the device has too little free memory") if is_too_large else failure(error)
        )


@contextmanager
def _noting(notes: list[str]) -> Iterator[None]:
    """Keep mezzo's notices for the row, such as how many layers fp8 has converted."""

    def keep(record: logging.LogRecord) -> bool:
        notes.append(record.getMessage())
        return False

    was_disabled = log.disabled
    log.disabled = False
    log.addFilter(keep)
    try:
        yield
    finally:
        log.removeFilter(keep)
        log.disabled = was_disabled
