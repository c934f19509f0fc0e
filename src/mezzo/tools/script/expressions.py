"""The expression that stands at a place in a script: its syntax, its text, and the objects that it names."""

import ast
import functools
import inspect
import linecache
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from mezzo._torch.modules import MODULE_TABLES
from mezzo.tools.script.places import Place

Located = ast.expr | ast.stmt


def node_at(place: Place) -> Located | None:
    """A call that spans lines is placed at its method's name, so only a node's end is sure to match."""
    if place.span is None:
        return None
    last, start, end = place.span
    candidates = _nodes_by_end("".join(linecache.getlines(place.file))).get((last, end), [])
    exact = [node for node in candidates if (node.lineno, node.col_offset) == (place.line, start)]
    calls = [node for node in candidates if isinstance(node, ast.Call)]
    return next(reversed(exact or calls), None)


@functools.lru_cache(maxsize=8)
def _nodes_by_end(source: str) -> dict[tuple[int | None, int | None], list[Located]]:
    nodes: dict[tuple[int | None, int | None], list[Located]] = {}
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return nodes
    for node in ast.walk(tree):
        if isinstance(node, Located):
            nodes.setdefault((node.end_lineno, node.end_col_offset), []).append(node)
    return nodes


def statement_at(place: Place) -> ast.stmt | None:
    """The statement that starts on the place's line."""
    nodes = (node for nodes in _nodes_by_end("".join(linecache.getlines(place.file))).values() for node in nodes)
    return next((node for node in nodes if isinstance(node, ast.stmt) and node.lineno == place.line), None)


def text_of(place: Place, node: Located) -> str:
    return ast.get_source_segment("".join(linecache.getlines(place.file)), node) or ast.unparse(node)


def rewritten(place: Place, changes: Mapping[Located, str]) -> str:
    """The whole lines that hold these nodes, with each node's text replaced, and without their indent."""
    first = min(node.lineno for node in changes)
    last = max(node.end_lineno or first for node in changes)
    lines = [line.encode() for line in linecache.getlines(place.file)[first - 1 : last]]
    text = b"".join(lines)

    def offset(line: int | None, column: int | None) -> int:
        return sum(map(len, lines[: (line or first) - first])) + (column or 0)

    for node in sorted(changes, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        start = offset(node.lineno, node.col_offset)
        end = offset(node.end_lineno, node.end_col_offset)
        text = text[:start] + changes[node].encode() + text[end:]
    indent = lines[0].decode().removesuffix(lines[0].decode().lstrip())
    return "\n".join(line.removeprefix(indent) for line in text.decode().rstrip().split("\n"))


def first_argument(frame: FrameType) -> Any:
    """The first argument of the call that a frame is making, if `value_of` can tell it."""
    node = node_at(Place.at(frame.f_code, frame.f_lasti))
    if not (isinstance(node, ast.Call) and node.args):
        raise LookupError
    return value_of(node.args[0], frame)


def objects_named(node: ast.AST, frame: FrameType) -> Iterator[Any]:
    """What the names and attributes within an expression refer to."""
    try:
        yield value_of(node, frame)
    except LookupError:
        for child in ast.iter_child_nodes(node):
            yield from objects_named(child, frame)


def value_of(node: ast.AST, frame: FrameType) -> Any:
    """The value of literals, names and plain attributes. It runs none of the script's code, so it changes nothing."""
    match node:
        case ast.Constant(value):
            return value
        case ast.List(items) | ast.Tuple(items):
            return [value_of(item, frame) for item in items]
        case ast.BinOp(ast.List() as items, ast.Mult(), count):
            times = value_of(count, frame)
            if type(times) is int:
                return value_of(items, frame) * times
        case ast.Name(name):
            return frame.f_locals[name] if name in frame.f_locals else frame.f_globals[name]
        case ast.Attribute(owner, name):
            value = value_of(owner, frame)
            members = inspect.getattr_static(value, "__dict__", None) and vars(value)
            for table in (members, *((members or {}).get(key) for key in MODULE_TABLES)):
                if table and name in table:
                    return table[name]
    raise LookupError
