"""Check a step's tensors, and send them to the CPU kernel or to the reference, compiled where the device allows."""

import functools
import importlib.util
import types
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from mezzo._torch.kernels import mark_length_dynamic
from mezzo.errors import UsageError
from mezzo.formats import Part, bf16_as_bits
from mezzo.kernels.cpu.eligibility import PLAIN_TYPES
from mezzo.kernels.reference import steps as reference
from mezzo.kernels.steps.work import Variant, Work


def run(works: Iterable[Work]) -> None:
    """Nothing is written unless every tensor passes the checks."""
    batches: defaultdict[tuple[Variant, torch.device, bool], list[Work]] = defaultdict(list)
    for work in works:
        is_plain = all(type(tensor) in PLAIN_TYPES for tensor in work.tensors)
        batches[work.variant, work.tensors[0].device, is_plain].append(work)
    for (variant, device, _), batch in batches.items():
        parts = variant.parts
        for work in batch:
            _check(work.tensors, parts, device)
    for (variant, device, is_plain), batch in batches.items():
        if is_plain and device.type == "cpu":
            from mezzo.kernels.cpu import steps as cpu_steps

            cpu_steps.run(variant, batch)
        else:
            run_reference(variant, batch, backend="inductor" if is_plain and _can_compile(device) else None)
        # Autograd and caches of weights learn of a write from the version, which the kernel does not move.
        first_target = variant.source_parts
        torch.autograd.graph.increment_version([tensor for work in batch for tensor in work.tensors[first_target:]])


def _check(tensors: Sequence[Tensor], parts: Sequence[Part], device: torch.device) -> None:
    """The kernel works on bare addresses, so a wrong tensor would not fail but overwrite stray memory."""
    size = tensors[0].numel()
    for tensor, (dtype, span, width) in zip(tensors, parts, strict=True):
        needed = -(-size // span) * width
        if not (tensor.dtype is dtype and tensor.numel() == needed and tensor.device == device):
            raise UsageError(
                f"Expected {needed} values of {dtype} on {device}, but got {tensor.numel()} of {tensor.dtype} on "
                f"{tensor.device}. A weight, its gradient and its optimiser state must match."
            )
        if not tensor.is_contiguous():
            raise UsageError(f"A tensor of shape {tuple(tensor.shape)} is not contiguous. Call `.contiguous()` on it.")


@functools.cache
def _can_compile(device: torch.device) -> bool:
    """The compiler's GPU code is Triton, which some builds of PyTorch lack and older cards cannot run."""
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return has_triton and torch.cuda.get_device_capability(device) >= (7, 0)


@torch.no_grad()
def run_reference(variant: Variant, works: Sequence[Work], backend: str | None) -> None:
    """One parameter at a time, on any device. It runs eagerly if `backend` is None."""
    device = works[0].tensors[0].device
    # As tensors, the rate and the step are inputs of the compiled graph and not constants in it.
    seeds = _upload([work.seeds for work in works], torch.int32, device)
    coefficients = _upload([work.coefficients for work in works], torch.float32, device)
    apply = reference.apply if backend is None else _compiled(variant, backend)
    parts = variant.parts
    for work, own_seeds, own_coefficients in zip(works, seeds, coefficients, strict=True):
        if work.tensors[0].numel() == 0:
            continue
        tensors = [_flatten(tensor, part.width) for tensor, part in zip(work.tensors, parts, strict=True)]
        if backend is not None:
            for tensor in tensors:
                mark_length_dynamic(tensor)
        apply(variant.rule, variant.formats, tensors, own_seeds, own_coefficients)


def _upload(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    table = torch.tensor(rows, dtype=dtype, device="cpu")
    # Only a copy from pinned memory is sure not to wait for the device.
    table = table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device)
    return [row.detach() for row in table]


def _flatten(tensor: Tensor, width: int) -> Tensor:
    flat = tensor.view(-1) if width == 1 else tensor.view(-1, width)
    # The compiler holds bf16 values in fp32 registers, where their bits are not the stored ones. It would also
    # specialise on the shape of a view's base, which `detach` hides.
    return bf16_as_bits(flat).detach()


@functools.cache
def _compiled(variant: Variant, backend: str) -> Callable[..., None]:
    # The compiler allows eight graphs to a code object, so each variant gets a copy of its own.
    code = reference.apply.__code__.replace(co_name=str(variant))
    return torch.compile(types.FunctionType(code, vars(reference)), backend=backend, fullgraph=True, dynamic=False)
