"""What an ATen op does with its operands, worked out once from its schema and its name."""

import dataclasses
import functools
from typing import Any

import torch
from torch._C import DispatchKey

_ELEMENTWISE = "_to_copy copy fill masked_fill where rsub floor_divide log_sigmoid_forward hardtanh_ leaky_relu"
_MOVES = """
    cat stack clone repeat flip roll tril triu index _unsafe_index index_select gather take embedding masked_select
    constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d masked_scatter index_copy
    slice_scatter select_scatter index_fill diag_embed pixel_shuffle pixel_unshuffle max_pool2d_with_indices
"""
# These compute, but each result still stems from a few operand elements, or from one row.
_NEAR = "index_put _index_put_impl index_add scatter scatter_add _softmax _log_softmax amax amin max min"
_PRODUCTS = "linear mm addmm bmm baddbmm addbmm mv addmv dot convolution _convolution mkldnn_rnn_layer"
_OWN_REPEATABLE = "linear convolution convolution_backward gelu gelu_backward"
_BLANKS = "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"
_FILLS = "zeros zeros_like new_zeros ones ones_like new_ones full full_like new_full scalar_tensor eye zero fill"
_OVERWRITES = "copy zero fill uniform normal bernoulli exponential random"
# Batch norm updates these, though its schema does not say so.
_STATISTICS = ("running_mean", "running_var")


@dataclasses.dataclass(frozen=True, slots=True)
class Signature:
    name: str
    """Without its overload, `_foreach_` or the underscore of an in-place op."""
    arguments: tuple[str, ...]
    written: tuple[str, ...]
    composite: bool
    """It only calls other ops. Autograd takes such an op apart, except in inference mode."""
    view: bool
    listwise: bool
    """It does the same to each tensor of a list."""
    skips_version: bool
    """Its kernel counts its own writes, which it cannot do from under a mode."""
    refuses_numbers: bool
    elementwise: bool
    moves: bool
    """It copies values and computes none."""
    near: bool
    """An operand's error reaches the result whole, with no long sum to average it."""
    product: bool
    blank: bool
    fills: bool
    overwrites: bool
    random: bool
    repeatable: bool
    """Running it again on copies changes nothing that the script can see."""


@functools.cache
def signature_of(func: Any) -> Signature:
    schema, tags = func._schema, func.tags
    full = schema.name.partition("::")[2]
    fused = full.startswith(("_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach"))
    listwise = func.namespace == "aten" and (fused or full.startswith("_foreach_"))
    name = full.removeprefix("_foreach_").removesuffix("_")
    written = [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in name and "backward" not in name and "no_" not in name:
        written += [a.name for a in schema.arguments if a.name in _STATISTICS and a.name not in written]
    elementwise = (
        torch.Tag.pointwise in tags
        or name in _ELEMENTWISE.split()
        or (listwise and name not in ("norm", "max", "powsum"))
    )
    moves, blank, seeded = name in _MOVES.split(), name in _BLANKS.split(), torch.Tag.nondeterministic_seeded in tags
    is_known = func.namespace == "aten" or (func.namespace == "mezzo" and name in _OWN_REPEATABLE.split())
    return Signature(
        name=name,
        arguments=tuple(argument.name for argument in schema.arguments),
        written=tuple(written),
        composite=_has_kernel(func, DispatchKey.CompositeImplicitAutograd)
        and not any(_has_kernel(func, key) for key in (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.MPS)),
        view=(func.is_view or torch.Tag.inplace_view in tags or name == "_unsafe_view")
        and name not in ("lift_fresh", "set"),
        listwise=listwise,
        skips_version=listwise and not fused and full.endswith("_"),
        refuses_numbers=not elementwise and bool(schema.arguments) and str(schema.arguments[0].type) == "Tensor",
        elementwise=elementwise,
        moves=moves,
        near=elementwise or moves or name in _NEAR.split(),
        product=name in _PRODUCTS.split(),
        blank=blank,
        fills=name in _FILLS.split(),
        overwrites=name in _OVERWRITES.split() or "out" in written,
        random=seeded and "attention" not in name and "rnn" not in name,
        repeatable=is_known and not (blank or seeded or name in ("lift_fresh", "set")),
    )


def _has_kernel(func: Any, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel(func.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(
        func.name(), key
    )
