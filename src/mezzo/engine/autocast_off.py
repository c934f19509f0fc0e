"""The weights that a module uses where its code turns autocast off, found by reading that code.

A preset with 16-bit weights rounds them before the first call, so a call would show them too late to keep their bits.
"""

import ast
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from mezzo._torch.hooks import asks_for_16_bits
from mezzo._torch.modules import child_table, parameter_table
from mezzo.engine.op_table import RULES, Rule
from mezzo.engine.source import definition_of


def weights_used_in_fp32(module: nn.Module) -> set[nn.Parameter]:
    """Its own and its submodules', by the regions in the methods of its class."""
    reader = _Reader(module)
    kind: type = type(module)
    for method in _methods_with_regions(kind):
        reader.read(method, is_off=False)
    return reader.weights


@functools.lru_cache(maxsize=1024)
def _methods_with_regions(kind: type) -> list[FunctionType]:
    """A first sieve by the names in their code, since parsing every method of a large class takes a second."""
    owners = [owner for owner in kind.__mro__ if not owner.__module__.startswith("torch.")]
    methods = [member for owner in owners for member in vars(owner).values() if inspect.isfunction(member)]

    def is_or_calls_one(method: FunctionType) -> bool:
        inner = inspect.unwrap(method)
        names = inner.__code__.co_names if inspect.isfunction(inner) else ()
        named = (inner.__globals__.get(name) or inspect.getattr_static(kind, name, None) for name in names)
        return any(map(_may_hold_region, [method, *named]))

    return list(filter(is_or_calls_one, methods))


def _may_hold_region(value: object) -> bool:
    if not inspect.isfunction(value):
        return isinstance(value, torch.autocast)
    names = value.__code__.co_names + value.__code__.co_freevars
    return any("autocast" in name.lower() for name in names) or _may_hold_region(getattr(value, "__wrapped__", None))


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self.weights: set[nn.Parameter] = set()
        self._module = module
        self._read: set[tuple[FunctionType, bool]] = set()

    def read(self, method: FunctionType, is_off: bool) -> None:
        """With `is_off`, its caller has turned autocast off."""
        definition = definition_of(method)
        if definition is None or (method, is_off) in self._read:
            return
        self._read.add((method, is_off))
        code = _Code(method, definition, self._module)
        if is_off or any(map(code.turns_off, definition.decorator_list)):
            self._keep(code, definition.body, is_inside=True)
            return
        for node in ast.walk(definition):
            if isinstance(node, ast.With) and any(code.turns_off(item.context_expr) for item in node.items):
                self._keep(code, node.body, is_inside=True)
            elif isinstance(node, ast.Call) and code.calls_a_region(node):
                self._keep(code, [*node.args, *node.keywords], is_inside=False)

    def _keep(self, code: "_Code", nodes: list[Any], is_inside: bool) -> None:
        """Outside the region, they are what is handed to it. A layer that is called for that runs as usual."""
        waiting = [(node, is_inside) for node in nodes]
        followed = set()
        while waiting:
            node, is_inside = waiting.pop()
            if _reads_no_values(node) or (not is_inside and code.is_layers_work(node)):
                continue
            values = [value for value in code.values_of(node) if value is not self._module]
            for value in values:
                if isinstance(value, nn.Module):
                    self.weights.update(value.parameters())
                elif isinstance(value, nn.Parameter):
                    self.weights.add(value)
            if isinstance(node, ast.Attribute) and code.is_self(node.value):
                self._call(node.attr, is_inherited=isinstance(node.value, ast.Call))
            elif isinstance(node, ast.Name) and not values and node.id not in followed:
                followed.add(node.id)
                waiting.extend((source, False) for source in code.assigned.get(node.id, ()))
            elif not values or any(map(inspect.isroutine, values)):
                waiting.extend((child, is_inside) for child in ast.iter_child_nodes(node))

    def _call(self, name: str, is_inherited: bool) -> None:
        members = [vars(owner)[name] for owner in type(self._module).__mro__ if name in vars(owner)]
        for member in members if is_inherited else members[:1]:
            method = member.fget if isinstance(member, property) else member
            if inspect.isfunction(method):
                self.read(method, is_off=True)


class _Code:
    """One method of one module. None of its code is run to tell what a name in it stands for."""

    def __init__(self, method: FunctionType, definition: ast.FunctionDef, module: nn.Module) -> None:
        self._module = module
        self._globals = getattr(inspect.unwrap(method), "__globals__", {})
        self._self = next((argument.arg for argument in [*definition.args.posonlyargs, *definition.args.args]), None)
        self.assigned: dict[str, list[ast.expr]] = {}
        for name, source in _assignments(definition):
            self.assigned.setdefault(name, []).append(source)

    def is_self(self, node: ast.AST) -> bool:
        is_super = isinstance(node, ast.Call) and ast.unparse(node.func) == "super"
        return is_super or (isinstance(node, ast.Name) and node.id == self._self)

    def values_of(self, node: ast.AST, followed: tuple[str, ...] = ()) -> list[Any]:
        """All that it may stand for, as far as that can be told."""
        match node:
            case ast.Constant(value):
                return [value]
            case ast.UnaryOp(ast.Not(), operand):
                return [not value for value in self.values_of(operand, followed) if isinstance(value, bool)]
            case ast.Name(name) if name == self._self:
                return [self._module]
            case ast.Name(name) if name in self.assigned:
                sources = [] if name in followed else self.assigned[name]
                return [value for source in sources for value in self.values_of(source, (*followed, name))]
            case ast.Name(name) if name in self._globals:
                return [self._globals[name]]
            case ast.Attribute(owner, name):
                return [member for value in self.values_of(owner, followed) for member in _members(value, name)]
            case ast.Subscript(owner, key):
                return [item for value in self.values_of(owner, followed) for item in _items(value, key)]
        return []

    def is_layers_work(self, node: ast.AST) -> bool:
        """A matmul, or a call of a layer or of the user's code. `weight.float()` and `torch.exp(weight)` are not."""
        match node:
            case ast.Call(ast.Attribute(owner, name)):
                is_matmul = RULES.get(name) is Rule.MATMUL
                is_layer = any(isinstance(value, nn.Module) for value in self.values_of(owner))
                return is_matmul or is_layer or self.is_self(owner)
            case ast.Call() | ast.BinOp(op=ast.MatMult()):
                return True
        return False

    def turns_off(self, context: ast.expr) -> bool:
        """Of a decorator, or of what follows `with`."""
        sources = self.assigned.get(context.id, []) if isinstance(context, ast.Name) else []
        for node in (node for root in (context, *sources) for node in ast.walk(root)):
            if any(isinstance(value, torch.autocast) and not asks_for_16_bits(value) for value in self.values_of(node)):
                return True
            if isinstance(node, ast.Call) and (self._is_off(node) or self.calls_a_region(node)):
                return True
        return False

    def calls_a_region(self, call: ast.Call) -> bool:
        for function in filter(inspect.isfunction, self.values_of(call.func)):
            definition = definition_of(function) if _may_hold_region(function) else None
            if definition is not None:
                code = _Code(function, definition, self._module)
                if any(isinstance(node, ast.Call) and code._is_off(node) for node in ast.walk(definition)):
                    return True
        return False

    def _is_off(self, call: ast.Call) -> bool:
        if "autocast" not in ast.unparse(call.func).lower():
            return False
        arguments = [*call.args, *(keyword.value for keyword in call.keywords if keyword.arg in ("enabled", "dtype"))]
        return any(value is False or value is torch.float32 for node in arguments for value in self.values_of(node))


def _reads_no_values(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(_, "dtype" | "device" | "shape" | "ndim" | "size" | "training"):
            return True
        case ast.Call(ast.Name("len" | "isinstance" | "hasattr")) | ast.Compare(_, [ast.Is() | ast.IsNot()]):
            return True
    return False


def _members(owner: object, name: str) -> list[Any]:
    if isinstance(owner, torch.Tensor):
        return []
    tables = [parameter_table(owner), child_table(owner)] if isinstance(owner, nn.Module) else []
    for table in tables:
        if name in table:
            return [table[name]]
    try:
        return [inspect.getattr_static(owner, name)]
    except AttributeError:
        return []


def _items(container: object, key: ast.expr) -> list[Any]:
    if not isinstance(container, nn.Module) or isinstance(key, ast.Slice):
        return [container] if isinstance(container, nn.Module) else []
    items = [*parameter_table(container).items(), *child_table(container).items()]
    match key:
        case ast.Constant(name) if str(name) in dict(items):
            return [dict(items)[str(name)]]
        case ast.UnaryOp(ast.USub(), ast.Constant(int(place))) if 0 < place <= len(items):
            return [items[-place][1]]
    return [item for _, item in items]


def _assignments(definition: ast.FunctionDef) -> Iterator[tuple[str, ast.expr]]:
    for node in ast.walk(definition):
        if isinstance(node, ast.Assign):
            for target in node.targets:
                yield from _pairs(target, node.value)
        elif isinstance(node, ast.For | ast.comprehension):
            yield from _pairs(node.target, _any_item(node.iter))


def _any_item(iterable: ast.expr) -> ast.expr:
    match iterable:
        case ast.Call(ast.Name("enumerate"), [inner, *_]):
            return ast.Tuple([ast.Constant(0), _any_item(inner)])
        case ast.Call(ast.Name("zip"), inners):
            return ast.Tuple([_any_item(inner) for inner in inners])
    return ast.Subscript(iterable, ast.Constant(...))


def _pairs(target: ast.expr, source: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(target, ast.Name):
        yield target.id, source
    elif isinstance(target, ast.Tuple):
        sources = source.elts if isinstance(source, ast.Tuple) else [source] * len(target.elts)
        for inner, inner_source in zip(target.elts, sources, strict=False):
            yield from _pairs(inner, inner_source)
