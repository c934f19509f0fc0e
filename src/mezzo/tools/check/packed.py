"""The operators on packed matrices against their reference, in both widths. Each says how its variants differ."""

import functools
import itertools

import torch
from torch import Tensor

from mezzo.kernels import frozen
from mezzo.kernels.reference import frozen as reference
from mezzo.tools.check.rows import relative_error

Differences = dict[str, str | None]

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_VARIANTS = {
    f"int{bits} in {dtype}": (bits, dtype) for bits, dtype in itertools.product(reference.CODE_DTYPES, _DTYPES)
}
# No multiple of a kernel's tiles or of a block, and longer than a Triton program's step.
_ROWS = 67
_COLUMNS = 2117
# Sums of thousands of fp32 terms are this far from exact, whatever their order.
_LEAST_TOLERANCE = 1e-5
# A device's last bit may decide between two scales that are as good as each other.
_PACKING_SLACK = 1.02


def pack(device: torch.device) -> Differences:
    """Each block must keep its values as well as the reference's does."""
    differences: Differences = {}
    for name, (bits, dtype) in _VARIANTS.items():
        matrix = _matrix().to(dtype)
        codes, scales = frozen.pack(matrix.to(device), bits)
        found = _block_errors(matrix, codes.cpu(), scales.cpu())
        is_sound = found <= _PACKING_SLACK * _block_errors(matrix, *reference.pack(matrix, bits))
        differences[name] = _count_wrong(is_sound, "blocks lose more than the reference's")
    return differences


def unpack(device: torch.device) -> Differences:
    differences: Differences = {}
    for name, (bits, dtype) in _VARIANTS.items():
        codes, scales = _parts(bits)
        found = frozen.unpack(codes.to(device), scales.to(device), _COLUMNS, dtype)
        differences[name] = _count_wrong(found.cpu() == reference.unpack(codes, scales, _COLUMNS, dtype), "differ")
    return differences


def linear(count: int, device: torch.device) -> Differences:
    """On `count` rows of inputs."""
    differences: Differences = {}
    for name, (bits, dtype) in _VARIANTS.items():
        codes, scales = _parts(bits)
        inputs = _random(count, _COLUMNS).to(dtype)
        bias = _random(_ROWS).to(dtype)
        found = frozen.linear(*(operand.to(device) for operand in (inputs, codes, scales, bias)))
        exact = inputs.double() @ reference.unpack(codes, scales, _COLUMNS, torch.float64).T + bias
        differences[name] = _beyond_epsilon(found, exact)
    return differences


def matmul(count: int, device: torch.device) -> Differences:
    differences: Differences = {}
    for name, (bits, dtype) in _VARIANTS.items():
        codes, scales = _parts(bits)
        inputs = _random(count, _ROWS).to(dtype)
        found = frozen.matmul(inputs.to(device), codes.to(device), scales.to(device), _COLUMNS)
        exact = inputs.double() @ reference.unpack(codes, scales, _COLUMNS, torch.float64)
        differences[name] = _beyond_epsilon(found, exact)
    return differences


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def _matrix() -> Tensor:
    """Its blocks have many magnitudes, and its first row is zeros."""
    matrix = _random(_ROWS, _COLUMNS) * _random(_COLUMNS).exp2() / 64
    matrix[0] = 0
    return matrix


@functools.cache
def _parts(bits: int) -> tuple[Tensor, Tensor]:
    return reference.pack(_matrix(), bits)


def _block_errors(matrix: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    errors = reference.unpack(codes, scales, _COLUMNS, torch.float64) - matrix
    return torch.stack([block.norm(dim=1) for block in errors.split(reference.BLOCK, 1)])


def _count_wrong(is_right: Tensor, what: str) -> str | None:
    return None if is_right.all() else f"{int((~is_right).sum())} of {is_right.numel()} {what}"


def _beyond_epsilon(found: Tensor, exact: Tensor) -> str | None:
    error = relative_error(found, exact)
    tolerance = max(torch.finfo(found.dtype).eps, _LEAST_TOLERANCE)
    return None if error <= tolerance else f"the error is {error:.1e}, and the tolerance {tolerance:.1e}"
