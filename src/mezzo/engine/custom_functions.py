"""Which custom functions get their gradients in fp32 and in true units under fp16.

One that clips a gradient, records it or makes up its own is wrong in scaled units. One that recomputes, multiplies
matrices or calls a kernel needs them, or it would underflow. Its code tells which. In doubt it keeps the scale.
"""

import ast
import builtins
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mezzo.engine.op_table import RULES, Rule
from mezzo.engine.source import definition_of

_MAY_NARROW = ("to", "type", "type_as", "half", "bfloat16", "copy_", "backward", "ops", "autograd")


@functools.lru_cache(maxsize=1024)
def takes_true_units(backward: Callable[..., Any]) -> bool:
    """Whether it calls only PyTorch's ops, none of which could put a gradient in 16 bits."""
    definition = None if backward.__module__.partition(".")[0] in ("torch", "mezzo") else definition_of(backward)
    if definition is None:
        return False
    gradients = [argument.arg for argument in definition.args.args[1:]]
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    constants = {part for node in nodes if _is_constant(node) for part in (node.func, *node.keywords)}  # type: ignore[attr-defined]
    return all(node in constants or _keeps_fp32(node, gradients) for node in nodes)


def _is_constant(node: ast.AST) -> bool:
    """A gradient that is made up, as an auxiliary loss's is. Whatever its dtype, it holds no scale."""
    name = getattr(getattr(node, "func", None), "attr", "")
    return name.removeprefix("new_").removesuffix("_like") in ("ones", "zeros", "full", "tensor")


def _keeps_fp32(node: ast.AST, gradients: list[str]) -> bool:
    match node:
        case ast.MatMult() | ast.keyword("out" | "dtype"):
            return False
        case ast.Attribute(_, name) if name in _MAY_NARROW or name.startswith("new_") or name.endswith("_like"):
            return False
        case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
            return ast.unparse(target) in gradients
        case ast.Call(ast.Attribute(owner, name)):
            is_known = any(hasattr(space, name) for space in (Tensor, torch, torch.linalg, torch.nn.functional))
            is_op = is_known and RULES.get(name) is not Rule.MATMUL
            return name == "append" or (is_op and (not name.endswith("_") or ast.unparse(owner) in gradients))
        case ast.Call(function):
            return isinstance(function, ast.Name) and hasattr(builtins, function.id)
    return True
