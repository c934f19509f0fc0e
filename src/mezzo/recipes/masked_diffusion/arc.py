"""Reading tasks in the JSON form of the Abstraction and Reasoning Corpus (Chollet, 2019)."""

import os
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from mezzo import files
from mezzo.errors import UsageError, log
from mezzo.recipes.data import list_files, name_some
from mezzo.recipes.masked_diffusion.quizzes import LARGEST_SIZE, OUTSIDE

FILE_LIMIT = 2**26
FORM = '{"train": [{"input": GRID, "output": GRID}, ...], "test": [{"input": GRID}, ...]}'

Grid = tuple[tuple[int, ...], ...]


class Pair(NamedTuple):
    input: Grid
    output: Grid
    """Empty if it is not known."""


@dataclass(frozen=True)
class ArcTask:
    name: str
    examples: tuple[Pair, ...]
    tests: tuple[Pair, ...]

    @property
    def solved(self) -> tuple[Pair, ...]:
        """The distinct pairs whose output is known."""
        return tuple(dict.fromkeys(pair for pair in self.examples + self.tests if pair.output))

    @property
    def size(self) -> int:
        """The longest side of any grid."""
        return max(max(len(grid), len(grid[0])) for pair in self.examples + self.tests for grid in pair if grid)


def read_tasks(source: str, grid_size: int) -> list[ArcTask]:
    """The tasks in a file or folder that fit `grid_size`. One notice names the others."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111  (Path's raises on "~nobody")
    tasks = [task for file, name in _find_files(path) for task in _read_file(file, name)]
    needed = min(task.size for task in tasks)
    if needed > grid_size:
        fix = f"Train a new run with 'grid_size' set to {needed} or more"
        if needed > LARGEST_SIZE:
            fix = f"'grid_size' goes up to {LARGEST_SIZE}, so use smaller grids"
        raise UsageError(
            f"No task in {path} fits {grid_size} by {grid_size} cells: the smallest has a side of {needed}. {fix}."
        )
    too_large = [task.name for task in tasks if task.size > grid_size]
    if too_large:
        log.warning(
            "Leaving out %d of %d tasks, whose grids do not fit the 'grid_size' of %d: %s.",
            *(len(too_large), len(tasks), grid_size, name_some(too_large)),
        )
    return [task for task in tasks if task.size <= grid_size]


def _find_files(path: Path) -> list[tuple[Path, str]]:
    """Each file, with the name that a lone task in it takes."""
    if os.path.isfile(path):  # noqa: PTH113  (Path's raises on a name that is too long)
        return [(path, path.stem)]
    if not os.path.isdir(path):  # noqa: PTH112
        problem = "is not a regular file or a folder" if os.path.lexists(path) else "does not exist"
        raise UsageError(f"The data {path} {problem}. Give --data a JSON file of ARC tasks, or a folder of them.")
    found = list_files(path, (".json",))
    if not found:
        raise UsageError(f"{path} holds no .json files. Give --data a JSON file of ARC tasks, or a folder of them.")
    return [(file, file.relative_to(path).with_suffix("").as_posix()) for file in found]


def _read_file(path: Path, name: str) -> Iterator[ArcTask]:
    content = files.read_json(path, "task file", f"A task has the form {FORM}.", FILE_LIMIT)
    if isinstance(content, list):
        content = {f"{name} {number}": task for number, task in enumerate(content, 1)}
    if not (isinstance(content, dict) and content):
        raise UsageError(f"{path} holds no ARC task. A task has the form {FORM}.")
    # "train" and "test" may also be the names of tasks, which are objects.
    if any(not isinstance(content.get(part, {}), dict) for part in ("train", "test")):
        yield _parse_task(content, name, str(path))
    else:
        yield from (_parse_task(task, key, f"{path}, task {reprlib.repr(key)}") for key, task in content.items())


def _parse_task(task: Any, name: str, where: str) -> ArcTask:
    if not (isinstance(task, dict) and isinstance(task.get("train"), list) and task["train"]):
        raise UsageError(f'{where} has no list of examples under "train". A task has the form {FORM}.')
    tests = task.get("test") or []
    if not isinstance(tests, list):
        raise UsageError(f'{where} has no list under "test". A task has the form {FORM}.')
    return ArcTask(
        " ".join(name.encode(errors="replace").decode().split()),
        tuple(_parse_pair(pair, f"{where}, train pair {n}", solved=True) for n, pair in enumerate(task["train"], 1)),
        tuple(_parse_pair(pair, f"{where}, test pair {n}", solved=False) for n, pair in enumerate(tests, 1)),
    )


def _parse_pair(pair: Any, where: str, solved: bool) -> Pair:
    if not isinstance(pair, dict):
        raise UsageError(f'{where} is {reprlib.repr(pair)}. Write it as {{"input": GRID, "output": GRID}}.')
    given = _parse_grid(pair.get("input"), f'{where}: "input"')
    if not solved and pair.get("output") in (None, [], [[]]):
        return Pair(given, ())
    return Pair(given, _parse_grid(pair.get("output"), f'{where}: "output"'))


def _parse_grid(rows: Any, where: str) -> Grid:
    if not (isinstance(rows, list) and rows and all(isinstance(row, list) and row for row in rows)):
        problem = "is missing" if rows is None else f"is {reprlib.repr(rows)}"
        raise UsageError(f"{where} {problem}. Write a grid as a list of rows, like [[0, 1], [2, 0]].")
    for number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise UsageError(f"{where} has {len(row)} cells in row {number} but {len(rows[0])} in row 1. Even them.")
        for cell in row:
            if type(cell) not in (int, float) or cell not in range(OUTSIDE):
                raise UsageError(f"{where} has {reprlib.repr(cell)} in row {number}. Use the numbers 0 to 9, unquoted.")
    return tuple(tuple(map(int, row)) for row in rows)
