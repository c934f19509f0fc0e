import io
import subprocess
import sys
from pathlib import Path

from mezzo import Runtime
from mezzo.cli.terminal import say

HOSTILE = "[red]\x1b[2J\x9b:smile:[/x]"
SHOWN = r"[red]\x1b[2J\x9b:smile:[/x]"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_no_help_imports_a_slow_package():
    script = """
import sys
import typer
from mezzo.cli import app, main
commands = [[name, "--help"] for name in typer.main.get_command(app).commands]
assert not any(main(arguments) for arguments in ([], ["sample", "-h"], *commands))
assert not {"torch", "numpy", "numba", "rich", "safetensors", "filelock", "charset_normalizer"} & sys.modules.keys()
"""
    assert "--resume" in subprocess.check_output([sys.executable, "-c", script], text=True)


def test_info_shows_the_hardware_and_what_auto_picks(cli):
    result = cli("info")
    assert "with native fp32" in result.out
    assert str(Runtime()) in result.out


def test_misspelt_names_get_the_nearest(cli):
    assert cli("train", "gtp").refused("Did you mean 'gpt'")
    assert cli("trian").refused("train")


def test_users_text_is_shown_and_never_obeyed(cli, train):
    assert train("--data", f"{HOSTILE}\n").refused(SHOWN + r"\n")
    Path("text.txt").write_text(HOSTILE * 9, encoding="utf-8")
    train()
    assert cli("sample", "run", "--prompt", HOSTILE, "--tokens", "1", "--out", "raw.txt").out.startswith(SHOWN)
    assert Path("raw.txt").read_text(encoding="utf-8").startswith(HOSTILE)


def test_an_ascii_terminal_gets_escapes(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n"))
    say("café")
    assert sys.stdout.buffer.getvalue() == b"caf\\xe9\n"


def test_a_terminal_gets_a_bar_and_its_cursor_back(train, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := Terminal())
        train()
    shown = terminal.getvalue()
    assert "━" in shown
    assert "val loss" in shown
    assert shown.rindex("\x1b[?25h") > shown.rindex("\x1b[?25l")
