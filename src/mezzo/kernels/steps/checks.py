"""Comparing a route with the reference on a small input. A GPU kernel must pass before it touches any weight."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from mezzo import hardware
from mezzo._torch.modes import without_modes
from mezzo.errors import MezzoError, UsageError
from mezzo.formats import BF16, BLOCK, FP32, SIGNED, SIGNED4, SPLIT, UNSIGNED, UNSIGNED4, Format, bf16_as_bits
from mezzo.kernels.reference import steps as reference
from mezzo.kernels.steps import plain
from mezzo.kernels.steps.work import Counters, Variant, Work

# One is empty, one is short of a block, and the last starts off alignment. Between them they fill and end chunks.
SIZES = (0, 5, 137 * BLOCK + 3, 9 * BLOCK)
_SETTINGS: dict[str, reference.Settings] = {
    "adam": reference.AdamSettings(0.0, 0.5, -1.0, 0.01, lr=0.01, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=0.1),
    "sgd": reference.SgdSettings(0.0, 0.5, -1.0, 0.01, lr=0.01, momentum=0.9, dampening=0.1, is_nesterov=1.0),
}
_SETTINGS["bounded_adam"] = _SETTINGS["adam"]
# Where the reference's CPU has no fused multiply-add, a last bit now and then tips a rounding the other way.
_MOST_TIPPED = 0.005
_COARSEST_GAP = 0.25
# In 4 bits, the next code may be twice the value, or a quarter of the block's maximum away from it.
_COARSEST_4BIT_GAP = 1.0


def variants() -> Iterator[Variant]:
    """All that the presets use."""
    whole = [(FP32, FP32, FP32), (SPLIT, FP32, FP32), (BF16, BF16, BF16)]
    for weight, first, second in (*whole, (BF16, SIGNED, UNSIGNED), (BF16, SIGNED4, UNSIGNED4)):
        adam = "bounded_adam" if first is SIGNED4 else "adam"
        for grad in (FP32,) if weight is FP32 else (BF16, FP32):
            yield Variant(adam, (grad, weight, first, second))
            yield Variant(adam, (grad, weight, first, second, second))
            yield Variant("sgd", (grad, weight, first))
            if first in (FP32, BF16):
                yield Variant("sgd", (grad, weight))
    for source in (FP32, SPLIT, BF16):
        yield Variant("average", (source, FP32))
    for target in (SPLIT, BF16, SIGNED, UNSIGNED, SIGNED4, UNSIGNED4):
        yield Variant("copy", (FP32, target))
        if target is not BF16:
            yield Variant("copy", (target, FP32))


def sample(variant: Variant, device: torch.device, sizes: tuple[int, ...] = SIZES, counted: bool = True) -> Work:
    """The same values on any device. If `counted`, a step's counters are on that device."""
    random = np.random.default_rng(0)
    rows = []
    for row, size in enumerate(sizes):
        tensors = []
        for place, stored in enumerate(variant.formats):
            values = random.standard_normal(size, np.float32) * np.exp2(random.integers(-6, 1, size), dtype=np.float32)
            is_square = stored in (UNSIGNED, UNSIGNED4) or place > 2
            tensors += stored_as(stored, torch.from_numpy(np.square(values) if is_square else values))
        rows.append([_shifted(tensor, device) if row == len(SIZES) - 1 else tensor.to(device) for tensor in tensors])
    seeds = random.integers(-(2**31), 2**31, (len(sizes), len(variant.formats) - 1, 2)).astype(np.int32)
    counts = [row**5 for row in range(len(sizes))]
    if variant.rule not in _SETTINGS:
        coefficients = np.tile(np.array([0.01, 2**-25], np.float32), (len(sizes), 1))
        return Work(variant, rows, seeds, coefficients[:, : reference.COEFFICIENT_COUNTS[variant.rule]])
    settings = _SETTINGS[variant.rule]
    if not counted:
        return Work(variant, rows, seeds, np.array([settings.at(count + 1) for count in counts], np.float32))
    steps = [torch.tensor(count, dtype=torch.float32, device=device) for count in counts]
    draws = [torch.tensor(3 * count, dtype=torch.int32, device=device) for count in counts if variant.is_stochastic]
    settings = settings._replace(grad_factor=torch.tensor(0.5, dtype=torch.float32, device=device))
    return Work(variant, rows, seeds, np.empty((len(sizes), 0), np.float32), Counters(settings, steps, draws))


def stored_as(stored: Format, values: Tensor) -> list[Tensor]:
    parts = [values.new_empty(part.numel(len(values)), dtype=part.dtype) for part in stored.parts]
    if len(values):
        reference.operands_of([stored], parts)[0].write(values, torch.zeros_like(values, dtype=torch.int32))
    return parts


def _shifted(tensor: Tensor, device: torch.device) -> Tensor:
    return torch.cat([tensor[:1], tensor]).to(device)[1:]


def mismatch(found: Work, expected: Work) -> str | None:
    """How two works that have run differ, beyond the last bits of fp32."""
    if found.counters is not None and expected.counters is not None:
        counts = [[count.item() for count in (*c.steps, *c.draws)] for c in (found.counters, expected.counters)]
        if counts[0] != counts[1]:
            return f"its counters are {counts[0]}, not {counts[1]}"
    for place, stored in enumerate(found.variant.formats):
        ours, theirs = (_values(work, place) for work in (found, expected))
        differing = ~torch.isclose(ours, theirs, rtol=1e-5, atol=1e-7, equal_nan=True)
        gap = _COARSEST_4BIT_GAP if stored in (SIGNED4, UNSIGNED4) else _COARSEST_GAP
        slack = _COARSEST_GAP * theirs.nan_to_num(0, 0, 0).abs().max().item() if stored is SIGNED4 else 1e-7
        is_far = ~torch.isclose(ours, theirs, rtol=gap, atol=slack, equal_nan=True)
        if is_far.any() or differing.sum() > (_MOST_TIPPED * len(ours) if stored.is_stochastic and place else 0):
            return f"{int(differing.sum())} of the {len(ours)} values of its {stored.name} operand {place} differ"
    return None


def _values(work: Work, place: int) -> Tensor:
    rows = [[bf16_as_bits(tensor).cpu() for tensor in tensors] for tensors in work.tensors]
    return torch.cat([reference.operands_of(work.variant.formats, row)[place].read() for row in rows if row[0].numel()])


def compare(run: Callable[[Work], None], variant: Variant, device: torch.device, counted: bool = True) -> str | None:
    """Run a route on the device and the reference on the CPU, and say how they differ."""
    found = sample(variant, device, counted=counted)
    expected = sample(variant, torch.device("cpu"), counted=counted)
    run(found)
    plain.run(expected)
    return mismatch(found, expected)


def compare_norm(run: Callable[[list[Tensor]], Tensor], dtype: torch.dtype, device: torch.device) -> str | None:
    values = [tensors[0] for tensors in sample(Variant("copy", (FP32, FP32)), torch.device("cpu")).tensors]
    exact = torch.cat(values).to(dtype).double().norm().item()
    tensors = [*(value.to(device, dtype) for value in values[:-1]), _shifted(values[-1].to(dtype), device)]
    found = run(tensors).item()
    if not abs(found - exact) < 1e-5 * exact:
        return f"it gives {found:.7g}, not {exact:.7g}"
    tensors[2][-1] = torch.nan
    return "it misses a NaN" if run(tensors).isfinite() else None


@functools.cache
def require(comparison: Callable[..., str | None], run: object, what: object, device: torch.device) -> None:
    """Raise unless the comparison finds no difference. One that has passed is not made again."""
    if hardware.is_capturing(device):
        raise UsageError("A kernel is checked at its first use, which a CUDA graph cannot hold. Take a step first.")
    with without_modes():
        difference = comparison(run, what, device)
    if difference is not None:
        raise MezzoError(
            f"On {device}, the Triton kernel for {what} disagrees with its reference: {difference}. It has changed "
            "nothing. Install the Triton that your PyTorch asks for, or remove Triton to run in plain PyTorch. "
            "`mezzo check` tests every kernel."
        )
