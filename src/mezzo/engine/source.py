"""The syntax of a user's function, for what has to be known before it runs."""

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any


@functools.lru_cache(maxsize=1024)
def definition_of(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """None if its source cannot be read."""
    try:
        source = inspect.getsource(function)
        # Removing a method's indent would fail on a string that spans lines.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
