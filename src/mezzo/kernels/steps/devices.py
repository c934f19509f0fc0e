"""Run the reference on any device, one parameter at a time, compiled where the device allows."""

import functools
import importlib.util
import types
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from mezzo.kernels.reference import steps as reference
from mezzo.kernels.steps.work import Variant, Work


@functools.cache
def can_compile(device: torch.device) -> bool:
    """The compiler's GPU code is Triton, which some builds of PyTorch lack and older cards cannot run."""
    has_triton = device.type == "cuda" and importlib.util.find_spec("triton") is not None
    return has_triton and torch.cuda.get_device_capability(device) >= (7, 0)


@torch.no_grad()
def run(variant: Variant, works: Sequence[Work], backend: str | None) -> None:
    """Run eagerly if `backend` is None."""
    device = works[0].tensors[0].device
    # As tensors, the rate and the step are inputs of the compiled graph and not constants in it.
    seeds = _upload([work.seeds for work in works], torch.int32, device)
    coefficients = _upload([work.coefficients for work in works], torch.float32, device)
    apply = reference.apply if backend is None else _compiled(variant, backend)
    parts = variant.parts
    for work, own_seeds, own_coefficients in zip(works, seeds, coefficients, strict=True):
        if work.tensors[0].numel() == 0:
            continue
        tensors = [_flatten(tensor, part.is_scales) for tensor, part in zip(work.tensors, parts, strict=True)]
        if backend is not None:
            for tensor in tensors:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        apply(variant.rule, variant.formats, tensors, own_seeds, own_coefficients)


def _upload(rows: Sequence[Sequence[float]], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    table = torch.tensor(rows, dtype=dtype, device="cpu")
    # Only a copy from pinned memory is sure not to wait for the device.
    table = table.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else table.to(device)
    return [row.detach() for row in table]


def _flatten(tensor: Tensor, is_scales: bool) -> Tensor:
    flat = tensor.view(-1, 2) if is_scales else tensor.view(-1)
    # The compiler would specialise on the shape of a view's base, which `detach` hides.
    return (flat.view(torch.int16) if flat.dtype == torch.bfloat16 else flat).detach()


@functools.cache
def _compiled(variant: Variant, backend: str) -> Callable[..., None]:
    # The compiler allows eight graphs to a code object, so each variant gets a copy of its own.
    code = reference.apply.__code__.replace(co_name=variant.name)
    return torch.compile(types.FunctionType(code, vars(reference)), backend=backend, fullgraph=True, dynamic=False)
