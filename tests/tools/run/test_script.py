import sys
import zipfile
from pathlib import Path

import pytest

from mezzo.errors import UsageError
from mezzo.tools.script.running import Script, chain, exit_code

SOURCE = "import sys\nseen = __name__, __file__, sys.argv, sys.path[0]\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job").mkdir()
    yield
    sys.modules.pop("job", None)


def run(*arguments, **options):
    script = Script(*arguments, **options)
    script.check()
    with script.as_main():
        script.run()
        return sys.modules["__main__"].seen


def test_a_script_sees_what_python_would_give_it(tmp_path):
    Path("job/train.py").write_text(SOURCE)
    expected = "__main__", str(tmp_path / "job/train.py"), ["job/train.py", "-x"], str(tmp_path / "job")
    assert run("job/train.py", ["-x"]) == expected


@pytest.mark.parametrize(("name", "file"), [("job.train", "job/train.py"), ("job", "job/__main__.py")])
def test_a_module_sees_its_own_path_and_the_working_folder(name, file, tmp_path):
    Path(file).write_text(SOURCE)
    path = str(tmp_path / file)
    assert run(name, ["-x"], is_module=True) == ("__main__", path, [path, "-x"], str(tmp_path))


@pytest.mark.parametrize("target", ["job", "job.pyz"])
def test_a_folder_or_an_archive_runs_its_main_file(target, tmp_path):
    Path("job/__main__.py").write_text(SOURCE)
    with zipfile.ZipFile("job.pyz", "w") as archive:
        archive.writestr("__main__.py", SOURCE)
    assert run(target) == ("__main__", str(tmp_path / target / "__main__.py"), [target], str(tmp_path / target))


def test_a_linked_script_imports_from_the_folder_of_its_target(tmp_path):
    Path("job/train.py").write_text(SOURCE)
    Path("link.py").symlink_to("job/train.py")
    assert run("link.py") == ("__main__", str(tmp_path / "link.py"), ["link.py"], str(tmp_path / "job"))


def test_a_scripts_own_classes_can_be_pickled():
    Path("train.py").write_text("import pickle\nclass Config: ...\nseen = pickle.loads(pickle.dumps(Config()))")
    assert type(run("train.py")).__name__ == "Config"


def test_a_coding_line_is_obeyed():
    Path("train.py").write_text("# coding: latin-1\nseen = 'größe'", encoding="latin-1")
    assert run("train.py") == "größe"


def test_the_process_is_restored_after_a_crash():
    Path("train.py").write_text("import sys\nsys.path.append('extra')\nsys.argv.clear()\n1 / 0")
    before = sys.modules["__main__"], list(sys.argv), list(sys.path)
    with pytest.raises(ZeroDivisionError):
        run("train.py")
    assert (sys.modules["__main__"], sys.argv, sys.path) == before


def test_a_file_too_large_to_be_a_script_is_refused():
    with Path("weights.bin").open("wb") as file:
        file.truncate(2**26 + 1)
    with pytest.raises(UsageError, match="bytes that a script may have"):
        Script("weights.bin").check()


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        (None, 0, ""),
        (SystemExit(), 0, ""),
        (SystemExit(7), 7, ""),
        (SystemExit("No data."), 1, "No data.\n"),
        (ValueError("bad"), 1, "ValueError: bad\n"),
        (KeyboardInterrupt(), 130, "KeyboardInterrupt\n"),
    ],
)
def test_endings_are_told_as_python_tells_them(ending, code, said, capsys):
    assert (exit_code(ending), capsys.readouterr().err) == (code, said)


def test_a_chain_of_exceptions_may_be_a_ring():
    first, second = ValueError(), KeyError()
    first.__cause__, second.__context__ = second, first
    assert chain(first) == [first, second]
