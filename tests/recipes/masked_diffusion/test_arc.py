"""Reading ARC tasks, training on them and solving them."""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mezzo.cli import main
from mezzo.errors import UsageError
from mezzo.recipes.masked_diffusion import arc
from mezzo.recipes.masked_diffusion.arc import read_tasks
from mezzo.recipes.masked_diffusion.data import ArcData, arc_questions
from mezzo.recipes.masked_diffusion.quizzes import LAST, OUTSIDE, Attempt
from mezzo.recipes.masked_diffusion.settings import QuizSampleSettings, QuizSettings
from mezzo.recipes.masked_diffusion.solving import describe

TINY = str(Path(__file__).with_name("tiny.toml"))


def task(number=0, examples=2, side=3):
    """Its rule mirrors a grid, and its grids are like no other task's."""
    grids = [[[number % 10, number // 10, n], *[[1, 2, 0]] * (side - 1)] for n in range(examples + 1)]
    pairs = [{"input": grid, "output": grid[::-1]} for grid in grids]
    return {"train": pairs[:-1], "test": pairs[-1:]}


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))
    return str(path)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks") / "tasks.json"


def load(file, content):
    return ArcData(read_tasks(write(file, content), 4), QuizSettings(grid_size=4, batch_size=200))


grids = st.integers(1, 4).flatmap(
    lambda width: st.lists(st.lists(st.integers(0, 9), min_size=width, max_size=width), min_size=1, max_size=4)
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 10) | st.floats() | st.text(max_size=2) | grids,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["train", "test", "input"]), inner),
    max_leaves=6,
)


@given(st.lists(grids, min_size=4, max_size=4))
def test_grids_of_any_shapes_are_padded_and_an_answer_prints_as_it_was_read(file, quiz):
    example, test = ({"input": quiz[n], "output": quiz[n + 1]} for n in (0, 2))
    (question,) = arc_questions(read_tasks(write(file, {"train": [example], "test": [test]}), 4), 4)
    for grid, padded in zip(quiz, question.quizzes_XGHW[0], strict=True):
        assert json.loads(describe(Attempt(question, padded, True)).removeprefix("tasks: right ")) == grid
        assert (padded != OUTSIDE).sum() == len(grid) * len(grid[0])


@given(anything, st.integers(0, 4))
def test_any_json_is_read_or_refused_by_name(file, junk, depth):
    pair = {"input": [[1]], "output": [[2]]}
    places = [junk, {"train": junk}, {"train": [pair], "test": junk}, {"train": [pair | {"output": junk}]}]
    try:
        tasks = read_tasks(write(file, [*places, {"train": [pair | {"input": [[junk]]}]}][depth]), 4)
    except UsageError as error:
        message = str(error)
    else:
        assert {cell for t in tasks for pair in t.solved for grid in pair for row in grid for cell in row} <= {
            *range(10)
        }
        return
    assert str(file) in message


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_files_as_people_save_them(file, encoding):
    expected = read_tasks(write(file, task()), 4)
    text = json.dumps(task() | {"name": "é"}, indent=2, sort_keys=True, ensure_ascii=False)
    file.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").replace("2", "2.0").encode(encoding))
    assert read_tasks(str(file), 4) == expected


def test_a_folder_may_hold_every_form(tmp_path, caplog):
    write(tmp_path / "ONE.JSON", task(1))
    write(tmp_path / "more" / "by id.json", {"train": task(2), "b\ud800\n": task(3)})
    write(tmp_path / "list.json", [task(4), task(5)])
    (tmp_path / "._ONE.JSON").write_bytes(b"\0\5")
    tasks = read_tasks(str(tmp_path), 4)
    names = {task.name: task.tests[0].input[0][0] for task in tasks}
    assert names == {"ONE": 1, "train": 2, "b?": 3, "list 1": 4, "list 2": 5}
    assert "._ONE.JSON" in caplog.text


def with_input(grid):
    return json.dumps({"a": task(), "b": task() | {"test": [{"input": grid}]}})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ('{"train": [],\n}', "line 2"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ('{"a": {}, "a": {}}', "the key 'a' comes twice"),
        ("{}", "holds no ARC task"),
        ('{"train": [], "test": []}', 'no list of examples under "train"'),
        ('{"train": [{"input": [[1]]}]}', 'train pair 1: "output" is missing'),
        (with_input([[1, 2], [3]]), "task 'b', test pair 1: \"input\" has 1 cells in row 2 but 2 in row 1"),
        (with_input([1, 2]), "a list of rows"),
        *((with_input([[0], [cell]]), f"has {cell!r} in row 2") for cell in (10, -1, 1.5, "1", True, None)),
    ],
)
def test_a_malformed_task_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        read_tasks(str(file), 4)


def test_paths_that_hold_no_tasks_are_refused(tmp_path, file, monkeypatch):
    monkeypatch.setattr(arc, "FILE_LIMIT", 20)
    for path, message in [(tmp_path, "no .json"), ("x" * 5000, "does not exist"), (write(file, task()), "over the 20")]:
        with pytest.raises(UsageError, match=message):
            read_tasks(str(path), 4)


def test_tasks_that_do_not_fit_get_one_notice_or_one_error(file, caplog):
    source = write(file, {"small": task(side=5), "tall": task(side=7), "taller": task(side=9)})
    assert [task.name for task in read_tasks(source, 5)] == ["small"]
    (notice,) = caplog.messages
    assert "tall, taller" in notice
    with pytest.raises(UsageError, match="'grid_size' set to 5 or more"):
        read_tasks(source, 4)
    assert len(caplog.messages) == 1


def test_whole_tasks_are_held_out_whatever_their_names_order_or_copies(file):
    tasks = [task(number) for number in range(20)]
    data = load(file, tasks)
    held_out = {tuple(question.quizzes_XGHW[0, 0, 0, :2].tolist()) for question in data.held_out}
    trained = {pair.input[0][:2] for pool in data.pools for pair in pool}
    assert (len(held_out), len(trained), held_out & trained) == (2, 18, set())
    copied = load(file, tasks[::-1] + tasks)
    assert (copied.digest, copied.pools) == (data.digest, data.pools)
    assert load(file, tasks[1:]).digest != data.digest


@pytest.mark.parametrize(("tests", "asked"), [(task(examples=3)["test"], 3), ([{"input": [[1]]}], 2), ([], 2)])
def test_a_lone_task_holds_out_its_test_or_else_its_last_example(file, tests, asked):
    data = load(file, task(examples=3) | {"test": tests})
    (question,) = data.held_out
    assert question.quizzes_XGHW[:, 0::2, 0, 2].tolist() == [[example, asked] for example in range(asked)]
    assert [pair.input[0][2] for pair in data.pools[0]] == list(range(asked))


def test_one_pair_is_too_few_to_train_on(file):
    with pytest.raises(UsageError, match="too few distinct pairs"):
        load(file, task(examples=1) | {"test": []})


def test_turning_and_recolouring_a_quiz_keep_its_two_pairs_under_one_rule(file):
    quizzes = load(file, task(examples=3)).batch(0)[..., :3, :3]
    inputs, outputs = quizzes[:, 0::2], quizzes[:, 1::2]
    by_rows, by_columns = ((inputs.flip(axis) == outputs).flatten(1).all(1) for axis in (2, 3))
    assert (by_rows | by_columns).all()
    assert 0.6 < by_rows.double().mean() < 0.9
    assert (inputs[:, 0] != inputs[:, 1]).flatten(1).any(1).all()
    assert quizzes.unique().tolist() == list(range(10))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on a lone task, which is then gone."""
    folder = tmp_path_factory.mktemp("run")
    source = write(folder / "data" / "mine.json", task())
    assert main(["train", "masked-diffusion", "--config", TINY, "--data", source, "--out", str(folder / "run")]) == 0
    shutil.rmtree(folder / "data")
    return folder / "run"


@pytest.fixture
def sample(run, capsys, tmp_path):
    def sample(*flags):
        capsys.readouterr()
        code = main(["sample", str(run), "--out", str(tmp_path / "sheet.png"), *flags])
        out, err = capsys.readouterr()
        return code, out if code == 0 else err

    return sample


def test_sampling_prints_each_answer_and_the_score(sample, file, tmp_path):
    unknown = task(2) | {"test": [{"input": [[1]]}, {"input": [[2]], "output": None}]}
    source = write(file, {"known": task(1), "open": unknown, "large": task(side=5)})
    code, text = sample("--data", source)
    *answers, last = text.splitlines()
    assert code == 0
    assert [line.rpartition(" ")[0] for line in answers] == [
        "known: wrong",
        "open, test 1: unchecked",
        "open, test 2: unchecked",
    ]
    assert last.startswith("0 of 1 right (0.0%), and 2 more with no known answer.")
    assert Image.open(tmp_path / "sheet.png").format == "PNG"
    assert sample("--prompt", source) == (0, text)
    assert len(sample("--data", source, "--count", "2")[1].splitlines()) == 3


def test_an_answer_does_not_depend_on_the_known_output(sample, file):
    other = task() | {"test": [task()["test"][0] | {"output": [[7]]}]}
    first, second = (sample("--data", write(file, each))[1].splitlines()[0] for each in (task(), other))
    assert first == second


def test_without_data_a_run_samples_its_own_held_out_tasks_or_the_prompted_rules(sample):
    assert " of 1 right" in sample()[1]
    assert " of 3 right" in sample("--prompt", "Mirror, f(A)", "--count", "3")[1]
    settings = QuizSampleSettings.for_run(QuizSettings(), {"prompt": "grow,MOVE b"})
    assert (settings.rules, settings.hidden) == (["grow", "move"], [2])
    assert QuizSampleSettings(steps=1).hidden == [LAST]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt", "recolor"], "Did you mean 'recolour'?"),
        (["--prompt", "absent.json"], "not a rule, a grid or a path that exists"),
        (["--prompt", "move", "--data", "tasks.json"], "Leave one out"),
        (["--count", "10001"], "from 1 to 10,000"),
        (["--steps", "0"], "from 1 to 1,000"),
    ],
)
def test_a_sample_that_makes_no_sense_gets_one_error(sample, flags, message):
    code, text = sample(*flags)
    assert (code, text.count("\n")) == (2, 1)
    assert message in text


def test_tasks_with_no_test_have_nothing_to_solve(sample, file):
    assert "nothing to solve" in sample("--data", write(file, {"train": task()["train"]}))[1]


@pytest.mark.parametrize(("values", "message"), [({"heads": 5}, "multiple of 'heads'"), ({"grid_size": 2}, "3 to 30")])
def test_sizes_that_cannot_work_are_refused(values, message):
    with pytest.raises(UsageError, match=message):
        QuizSettings.parse(values)
