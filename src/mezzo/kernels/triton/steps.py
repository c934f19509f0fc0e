"""The rules of `kernels.reference.steps` on many parameters, in one pass over their memory.

With counters on the device, a first small kernel moves them, and writes each row's coefficients and seeds. A step that
is skipped ends there, and the host learns of none of it.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from mezzo.formats import UNSIGNED
from mezzo.kernels.operands import upload
from mezzo.kernels.reference.steps import TINY
from mezzo.kernels.steps.work import Counters, Variant, Work
from mezzo.kernels.triton.formats import INFINITY, NAN, read, scramble, write
from mezzo.kernels.triton.table import (
    ALIGNMENT,
    BLOCK,
    HEAD,
    OPTIONS,
    TILE,
    TILE_BLOCKS,
    WARPS,
    find_chunk,
    launching_on,
    number_chunks,
)

# A source and up to four targets, each in up to two tensors.
_MOST_OPERANDS = 5
_MOST_SETTINGS = 10
_ALL_REGISTERS = 255
_ROW: Any = np.dtype(
    [
        *HEAD,
        ("addresses", np.int64, (2 * _MOST_OPERANDS,)),
        ("step", np.int64),
        ("draws", np.int64),
        ("is_skipped", np.int64),
        ("seeds", np.int32, (_MOST_OPERANDS - 1, 2)),
        ("coefficients", np.float32, (_MOST_SETTINGS,)),
    ]
)
_WORDS = tl.constexpr(_ROW.itemsize // 8)
_ADDRESSES, _STEP, _DRAWS, _IS_SKIPPED, _SEEDS, _COEFFICIENTS = (
    tl.constexpr(_ROW.fields[name][1] // 8) for name in _ROW.names[len(HEAD) :]
)
_SETTING_ADDRESSES = tl.constexpr(_MOST_SETTINGS)
_TINY = tl.constexpr(TINY)
_ROWS_AT_ONCE = tl.constexpr(32)


def run(work: Work) -> None:
    variant = work.variant
    count = len(work.tensors)
    device = work.tensors[0][0].device
    table = np.zeros(count + 1, _ROW)  # The last row is for the settings.
    rows = table[:count]
    rows["size"] = [tensors[variant.full_part].numel() for tensors in work.tensors]
    columns = [2 * place + part for place, stored in enumerate(variant.formats) for part in range(len(stored.parts))]
    addresses = [tensor.data_ptr() for tensors in work.tensors for tensor in tensors]
    rows["addresses"][:, columns] = np.array(addresses).reshape(count, -1)
    rows["seeds"][:, : work.seeds.shape[1]] = work.seeds
    chunks = number_chunks(rows)
    if work.counters is None:
        rows["coefficients"][:, : work.coefficients.shape[1]] = work.coefficients
    else:
        rows["step"] = list(map(Tensor.data_ptr, work.counters.steps))
        rows["draws"] = list(map(Tensor.data_ptr, work.counters.draws)) or 0
        _describe_settings(work.counters, table[count:].view(np.int64))
    with launching_on(device):
        on_device = upload(table.view(np.int64), device)
        if work.counters is not None:
            grid = (-(-count // _ROWS_AT_ONCE.value),)
            advance[grid](on_device, count, variant.rule, bool(work.counters.draws), num_warps=1, **OPTIONS)
        # With three packed moments, the assembler's own bound on registers would spill some.
        bound = {"maxnreg": _ALL_REGISTERS} if variant.formats.count(UNSIGNED) > 1 else {}
        apply[(chunks,)](on_device, count, *_constants(variant), num_warps=WARPS, **OPTIONS, **bound)


def _constants(variant: Variant) -> list[str]:
    """Those of `apply`."""
    names = [stored.name for stored in variant.formats]
    return [variant.rule, *names, *[""] * (_MOST_OPERANDS - len(names))]


def _describe_settings(counters: Counters, words: NDArray[np.int64]) -> None:
    """Each is a float64, or else the address of an fp32 number on the device."""
    for place, setting in enumerate(counters.settings):
        if isinstance(setting, Tensor):
            words[_MOST_SETTINGS + place] = setting.data_ptr()
        else:
            words.view(np.float64)[place] = setting


@triton.jit(do_not_specialize=["count"])
def advance(table: tl.tensor, count: tl.tensor, RULE: tl.constexpr, HAS_DRAWS: tl.constexpr) -> None:
    indices = tl.program_id(0) * _ROWS_AT_ONCE + tl.arange(0, _ROWS_AT_ONCE)
    rows = table + indices * _WORDS
    exists = indices < count
    settings = table + count * _WORDS
    is_skipped = _setting(settings, 0) != 0
    tl.store(rows + _IS_SKIPPED, is_skipped.to(tl.int64), exists)
    if not is_skipped:
        step = _count_one_more(rows + _STEP, exists, tl.float32)
        coefficients = (rows + _COEFFICIENTS).to(tl.pointer_type(tl.float32))
        if RULE != "sgd":  # noqa: SIM108
            values = _adam_coefficients(settings, step.to(tl.int32))
        else:
            values = _sgd_coefficients(settings, step)
        for place in tl.static_range(len(values)):
            tl.store(coefficients + place, values[place].to(tl.float32), exists)
        if HAS_DRAWS:
            draws = _count_one_more(rows + _DRAWS, exists, tl.int32)
            seeds = (rows + _SEEDS).to(tl.pointer_type(tl.int32))
            for stream in tl.static_range(4):
                first = tl.load(seeds + 2 * stream, exists)
                second = tl.load(seeds + 2 * stream + 1, exists)
                tl.store(seeds + 2 * stream, scramble(draws, first, second), exists)
                tl.store(seeds + 2 * stream + 1, scramble(draws, second, first), exists)


@triton.jit
def _setting(settings: tl.tensor, place: tl.tensor) -> tl.tensor:
    address = tl.load(settings + _SETTING_ADDRESSES + place)
    on_device = tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, other=0)
    return tl.where(address != 0, on_device.to(tl.float64), tl.load(settings + place).to(tl.float64, bitcast=True))


@triton.jit
def _count_one_more(addresses: tl.tensor, exists: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    counters = tl.load(addresses, exists, other=0).to(tl.pointer_type(DTYPE))
    counts = tl.load(counters, exists, other=0) + 1
    tl.store(counters, counts, exists)
    return counts


@triton.jit
def _power(base: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    """By squaring, in float64. In fp32, one minus 0.999 has only four digits."""
    result = tl.full(exponents.shape, 1, tl.float64)
    for bit in tl.static_range(31):
        result = tl.where((exponents >> bit) & 1 == 1, result * base, result)
        base *= base
    return result


@triton.jit
def _adam_coefficients(settings: tl.tensor, step: tl.tensor) -> tl.tuple:
    lr = _setting(settings, 4)
    beta1 = _setting(settings, 5)
    beta2 = _setting(settings, 6)
    margin = 1 - beta1 * beta1 / (beta2 + _TINY)
    return (
        _setting(settings, 1) * _setting(settings, 2),
        _setting(settings, 3),
        1 - lr * _setting(settings, 8),
        1 - beta1,
        beta2,
        1 - beta2,
        tl.sqrt(1 - _power(beta2, step)),
        _setting(settings, 7),
        lr / (1 - _power(beta1, step)),
        (1 - beta1) / tl.sqrt((1 - beta2) * tl.maximum(margin, 0) + _TINY),
    )


@triton.jit
def _sgd_coefficients(settings: tl.tensor, step: tl.tensor) -> tl.tuple:
    return (
        _setting(settings, 1) * _setting(settings, 2),
        _setting(settings, 3),
        _setting(settings, 5),
        1 - _setting(settings, 6),
        step == 1,
        _setting(settings, 7),
        _setting(settings, 4),
    )


@triton.jit(do_not_specialize=["count"])
def apply(
    table: tl.tensor,
    count: tl.tensor,
    RULE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
) -> None:
    """The last five are formats: of a step, those of the gradient, the weight and the moments."""
    row, start, size = find_chunk(table, count, _WORDS)
    if tl.load(row + _IS_SKIPPED) == 0:
        parts = _read_row(row + _ADDRESSES, 10)
        seeds = _read_row((row + _SEEDS).to(tl.pointer_type(tl.int32)), 8)
        coefficients = _read_row((row + _COEFFICIENTS).to(tl.pointer_type(tl.float32)), 10)
        combined = parts[0]
        for place in tl.static_range(1, 10):
            combined |= parts[place]
        whole = tl.where(combined % ALIGNMENT == 0, size - size % TILE, 0)
        operands = parts, seeds, coefficients
        places = tl.arange(0, TILE_BLOCKS)[:, None] * BLOCK + tl.arange(0, BLOCK)
        offset = 0
        while offset < whole:
            _apply_to_tile(operands, start + offset, places, None, RULE, SOURCE, TARGET, FIRST, SECOND, THIRD)
            offset += TILE
        # The end of a tensor, and all of a view that starts anywhere. Short tiles keep this loop from setting the
        # number of registers.
        few = tl.arange(0, 2)[:, None] * BLOCK + tl.arange(0, BLOCK)
        while offset < size:
            mask = few < size - offset
            _apply_to_tile(operands, start + offset, few, mask, RULE, SOURCE, TARGET, FIRST, SECOND, THIRD)
            offset += 2 * BLOCK


@triton.jit
def _read_row(first: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    values = ()
    for place in tl.static_range(COUNT):
        values = values + (tl.load(first + place),)  # type: ignore[assignment]  # noqa: RUF005
    return values


@triton.jit
def _apply_to_tile(
    operands: tl.tuple,
    start: tl.tensor,
    places: tl.tensor,
    mask: tl.tensor | None,
    RULE: tl.constexpr,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
) -> None:
    parts, seeds, coefficients = operands
    source = read(parts[0:2], start, places, mask, SOURCE)
    target = read(parts[2:4], start, places, mask, TARGET)
    first = read(parts[4:6], start, places, mask, FIRST)
    second = read(parts[6:8], start, places, mask, SECOND)
    third = read(parts[8:10], start, places, mask, THIRD)
    if RULE == "adam" or RULE == "bounded_adam":
        target, first, second, third = _adam(
            coefficients, source, target, first, second, third, THIRD != "", RULE == "bounded_adam"
        )
    elif RULE == "sgd":
        target, first = _sgd(coefficients, source, target, first, FIRST != "")
    elif RULE == "average":
        target = _average(coefficients, source, target)
    else:
        bits = source.to(tl.int32, bitcast=True)
        target = tl.where(source != source, NAN, bits).to(tl.float32, bitcast=True)
    write(parts[2:4], seeds[0:2], start, places, mask, target, TARGET)
    write(parts[4:6], seeds[2:4], start, places, mask, first, FIRST)
    write(parts[6:8], seeds[4:6], start, places, mask, second, SECOND)
    write(parts[8:10], seeds[6:8], start, places, mask, third, THIRD)


@triton.jit
def _adam(
    coefficients: tl.tuple,
    grad: tl.tensor,
    weight: tl.tensor,
    exp_avg: tl.tensor,
    exp_avg_sq: tl.tensor,
    peak: tl.tensor,
    IS_AMSGRAD: tl.constexpr,
    IS_BOUNDED: tl.constexpr,
) -> tl.tuple:
    grad_factor, l2_penalty, weight_factor, fraction, beta2, one_minus_beta2, root, eps, step_size = coefficients[0:9]
    grad = _penalized(grad * grad_factor, weight, l2_penalty)
    is_near_start = fraction < 0.5
    nearer = tl.where(is_near_start, exp_avg, grad)
    exp_avg = tl.fma(tl.where(is_near_start, fraction, fraction - 1), grad - exp_avg, nearer)
    exp_avg_sq = tl.fma(one_minus_beta2 * grad, grad, exp_avg_sq * beta2)
    peak = tl.maximum(peak, exp_avg_sq, tl.PropagateNan.ALL) if IS_AMSGRAD else exp_avg_sq
    scale = tl.sqrt_rn(peak)
    if IS_BOUNDED:
        bound = scale * coefficients[9]
        exp_avg = tl.where(exp_avg > bound, bound, tl.where(exp_avg < -bound, -bound, exp_avg))
    denominator = tl.div_rn(scale, root) + eps
    return weight * weight_factor - tl.div_rn(step_size * exp_avg, denominator), exp_avg, exp_avg_sq, peak


@triton.jit
def _sgd(
    coefficients: tl.tuple, grad: tl.tensor, weight: tl.tensor, buffer: tl.tensor, HAS_BUFFER: tl.constexpr
) -> tl.tuple:
    grad_factor, l2_penalty, momentum, one_minus_dampening, is_first, is_nesterov, lr = coefficients[0:7]
    grad = _penalized(grad * grad_factor, weight, l2_penalty)
    if HAS_BUFFER:
        buffer = tl.where(is_first > 0, grad, tl.fma(one_minus_dampening, grad, buffer * momentum))
        grad = tl.where(is_nesterov > 0, tl.fma(buffer, momentum, grad), buffer)
    return tl.fma(grad, -lr, weight), buffer


@triton.jit
def _penalized(grad: tl.tensor, weight: tl.tensor, l2_penalty: tl.tensor) -> tl.tensor:
    return tl.where(l2_penalty > 0, tl.fma(weight, l2_penalty, grad), grad)


@triton.jit
def _average(coefficients: tl.tuple, weight: tl.tensor, mean: tl.tensor) -> tl.tensor:
    share, dither = coefficients[0:2]
    exponent = mean.to(tl.int32, bitcast=True) & INFINITY
    move = tl.fma(exponent.to(tl.float32, bitcast=True), dither, (weight - mean) * share)
    return mean + tl.where(exponent < INFINITY, move, 0)
