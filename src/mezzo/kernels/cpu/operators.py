"""Making a kernel a PyTorch operator, which autograd, dispatch modes and `torch.compile` then see as one op."""

from collections.abc import Callable

import torch

from mezzo.kernels.operands import Op

# `torch.library.custom_op` would be shorter, but its operators import the compiler when first called.
_library = torch.library.Library("mezzo", "FRAGMENT")


def define(
    schema: str, run: Op, empty: Op, derivative: tuple[Callable[..., None], Op] | None = None, key: str = "CPU"
) -> None:
    """`empty` makes results with `run`'s layout and no values. `derivative` is `setup_context` and `backward`."""
    name = schema.partition("(")[0]
    _library.define(schema, tags=torch.Tag.needs_exact_strides)
    _library.impl(name, run, key)
    torch.library.register_fake(f"mezzo::{name}", empty, lib=_library)
    if derivative is not None:
        torch.library.register_autograd(f"mezzo::{name}", derivative[1], setup_context=derivative[0], lib=_library)
