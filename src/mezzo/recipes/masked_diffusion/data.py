"""Where quizzes come from, the embedded rules or a user's ARC tasks, and which of them are held out."""

import hashlib
import itertools
import json
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mezzo.errors import UsageError
from mezzo.recipes.data import batch_indices, generator_for
from mezzo.recipes.masked_diffusion.arc import ArcTask, Pair, read_tasks
from mezzo.recipes.masked_diffusion.quizzes import GRIDS, LAST, OUTSIDE, RULES, Question, draw_quizzes
from mezzo.recipes.masked_diffusion.settings import QuizSettings

# B batch, G the four grids, H rows, W columns.

DRAWN_AT_ONCE = 50
HELD_OUT_ONE_TASK_IN = 10
MOST_EXAMPLES = 8


class Embedded:
    """Fresh quizzes for every batch."""

    def __init__(self, settings: QuizSettings) -> None:
        self.settings = settings
        self.held_out = embedded_questions(settings.eval_quizzes, settings.grid_size, seed=0)
        self.digest = _digest([question.quizzes_XGHW.tolist() for question in self.held_out])

    def batch(self, number: int) -> Tensor:
        settings = self.settings
        names = list(RULES)
        rules = [names[place] for place in batch_indices(len(names), settings.batch_size, settings.seed, number)]
        return draw_quizzes(rules, settings.grid_size, generator_for(settings.seed, "quizzes", number), held_out=False)


def embedded_questions(
    count: int, size: int, seed: int, rules: Sequence[str] = tuple(RULES), hidden: Sequence[int] = (LAST,)
) -> list[Question]:
    """Held-out quizzes that take `rules` in turn, and after each round of them hide the next of `hidden`."""
    generator = generator_for(seed, "held-out quizzes")
    names = list(itertools.islice(itertools.cycle(rules), count))
    parts = (names[start : start + DRAWN_AT_ONCE] for start in range(0, count, DRAWN_AT_ONCE))
    quizzes = torch.cat([draw_quizzes(part, size, generator, held_out=True) for part in parts])
    return [
        Question(name, quizzes[place, None], hidden[place // len(rules) % len(hidden)])
        for place, name in enumerate(names)
    ]


class ArcData:
    """Quizzes made of two pairs of one task."""

    def __init__(self, tasks: Sequence[ArcTask], settings: QuizSettings) -> None:
        self.settings = settings
        # In order of content, so that neither names nor copies of a task change the split.
        distinct = {_digest(sorted(task.solved)): task for task in tasks}
        tasks = [distinct[key] for key in sorted(distinct)]
        self.digest = _digest([(task.examples, task.tests) for task in tasks])

        exams = [_as_exam(task) for task in tasks if len(task.solved) > 1]
        exams = exams[: max(1, len(tasks) // HELD_OUT_ONE_TASK_IN)]
        # A lone task has to lend its examples to training.
        unseen = {pair for exam in exams for pair in (exam.solved if len(tasks) > 1 else exam.tests)}
        pools = ([pair for pair in task.solved if pair not in unseen] for task in tasks)
        self.pools = [pool for pool in pools if pool]
        if not (exams and self.pools):
            raise UsageError(
                f"{settings.data} has too few distinct pairs with an output to train on some and hold out others. "
                "Give a task two or more of its own."
            )
        self.held_out = arc_questions(exams, settings.grid_size)[: settings.eval_quizzes]

    def batch(self, number: int) -> Tensor:
        settings = self.settings
        generator = generator_for(settings.seed, "quizzes", number)
        places = batch_indices(len(self.pools), settings.batch_size, settings.seed, number)
        return torch.stack([self._draw(self.pools[place], generator) for place in places])

    def _draw(self, pool: Sequence[Pair], generator: torch.Generator) -> Tensor:
        first, second = torch.randperm(len(pool), generator=generator)[[0, -1]].tolist()
        grids = [np.array(grid) for grid in (*pool[first], *pool[second])]
        # A few tasks are soon learned by heart, so half the time all four grids are turned and recoloured alike.
        varied, flipped, *turns = torch.randint(2, (4,), generator=generator).tolist()
        if varied:
            palette = np.array([0, *(1 + torch.randperm(OUTSIDE - 1, generator=generator)).tolist()])
            grids = [palette[np.rot90(grid.T if flipped else grid, 2 * turns[0] + turns[1])] for grid in grids]
        return _pad(grids, self.settings.grid_size)


def load_data(settings: QuizSettings) -> Embedded | ArcData:
    """Either has `held_out` questions, a `digest`, and a `batch` of training quizzes in the shape BGHW."""
    return ArcData(read_tasks(settings.data, settings.grid_size), settings) if settings.data else Embedded(settings)


def _as_exam(task: ArcTask) -> ArcTask:
    """The task with only those tests that are new and can be checked, or else with its last example as the test."""
    examples = set(task.examples)
    tests = tuple(pair for pair in task.solved if pair not in examples)
    if tests:
        return ArcTask(task.name, task.examples, tests)
    return ArcTask(task.name, task.solved[:-1], task.solved[-1:])


def arc_questions(tasks: Sequence[ArcTask], size: int) -> list[Question]:
    """A question for each test of each task."""
    questions = []
    for task in tasks:
        for number, test in enumerate(task.tests, 1):
            quizzes = [_pad([*map(np.array, example + test)], size) for example in task.examples[:MOST_EXAMPLES]]
            name = f"{task.name}, test {number}" if len(task.tests) > 1 else task.name
            questions.append(Question(name, torch.stack(quizzes), answer_is_known=bool(test.output)))
    return questions


def _pad(grids: Sequence[np.ndarray], size: int) -> Tensor:
    quiz_GHW = np.full((len(GRIDS), size, size), OUTSIDE, np.int64)
    for canvas_HW, grid in zip(quiz_GHW, map(np.atleast_2d, grids), strict=True):
        canvas_HW[: grid.shape[0], : grid.shape[1]] = grid
    return torch.from_numpy(quiz_GHW)


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
