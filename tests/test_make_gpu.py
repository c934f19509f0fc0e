"""The runner behind `make gpu`, its plug-in for missing packages, and its benchmarks at toy sizes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import __main__ as runner
from benchmarks.gpu import common, counts, frozen, step, training
from mezzo.policy import PRESETS
from tests import pretend_cuda

ROOT = Path(__file__).parent.parent


def stage(name, program, seconds=60, needs=()):
    return runner.Stage(name, seconds, ["-S", "-c", program], needs)


def is_running(process):
    status = Path(f"/proc/{process}/status")
    return status.exists() and "zombie" not in status.read_text()


def test_a_stage_that_fails_or_hangs_stops_no_other(tmp_path, capsys):
    hanging = "import os, time; child = os.fork(); child and print('child', child); time.sleep(60)"
    stages = [
        stage("fails", "print('half'); raise SystemExit(3)"),
        stage("hangs", hanging, seconds=1.5),
        stage("skips", f"print('no torchao'); raise SystemExit({common.SKIPPED})"),
        stage("lacks", "", needs=("no_such_package",)),
        stage("last", f"print(open({str(tmp_path / 'summary.txt')!r}).read().count('\\n'), 'results so far')"),
    ]
    assert runner.run(stages, tmp_path, 100, "A rehearsal\n") == 1
    summary = [" ".join(line.split()) for line in (tmp_path / "summary.txt").read_text().splitlines()[1:]]
    starts = ["fails FAILED (3)", "hangs TIMED OUT", "skips skipped", "lacks skipped", "last passed"]
    assert [line[: len(start)] for line, start in zip(summary, starts, strict=True)] == starts
    assert [line.partition(" s ")[2] for line in summary[2:]] == [
        "no torchao",
        "it needs no_such_package",
        "5 results so far",
    ]
    assert all(file.read_text().startswith("A rehearsal\n") for file in tmp_path.iterdir())
    shown = capsys.readouterr().out
    assert "half\n" in shown
    assert "Failed: fails, hangs." in shown
    time.sleep(0.1)
    assert not is_running((tmp_path / "hangs.txt").read_text().partition("\nchild ")[2].split()[0])


def test_skips_are_no_failure_but_running_out_of_time_is(tmp_path):
    assert runner.run([stage("passes", ""), stage("skips", f"raise SystemExit({common.SKIPPED})")], tmp_path, 100) == 0
    assert runner.run([stage("late", "")], tmp_path, 0) == 1
    assert "no time was left" in (tmp_path / "summary.txt").read_text()


def test_only_a_missing_package_skips_a_test(tmp_path):
    (tmp_path / "test_file.py").write_text("import no_such_package.part")
    (tmp_path / "test_typo.py").write_text("import json.no_such_module")
    (tmp_path / "test_tests.py").write_text(
        "def test_lacks(): import nor_this_one\ndef test_fails(): assert 0\ndef test_passes(): pass\n"
    )
    flags = ["-p", "tests.missing_packages", "--continue-on-collection-errors", "-rs"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", *flags]
    shown = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed, 2 skipped, 1 error" in shown
    assert "needs no_such_package" in shown
    assert "needs nor_this_one" in shown


@pytest.mark.parametrize(
    ("script", "flags", "row"),
    [(step, [], "bf16-compact"), (training, ["1b"], "bf16-true"), (frozen, [], "int4")],
    ids=["step", "training", "frozen"],
)
def test_a_benchmark_rehearses(script, flags, row, cuda, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["benchmark", "--rehearse", "--rounds", "2", *flags])
    script.main()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == common.REHEARSAL
    assert any(line.startswith(row) and "x (" in line for line in lines)


def test_the_step_is_timed_on_the_parameters_of_the_1b_llama():
    shapes = [parameter.numel() for parameter in training.llama(training.WORKLOADS["1b"], "meta").parameters()]
    assert sorted(shapes) == sorted(torch.Size(shape).numel() for shape in step.llama_shapes(2048, 16))


def test_the_counts_agree_with_the_bytes_that_a_step_must_move(cuda):
    if not pretend_cuda.is_active():
        pytest.skip("only the pretend CUDA device counts kernels")
    size = sum(parameter.numel() for parameter in counts.network(2).parameters())
    traffic = counts.Traffic()
    with counts.standing_in_for_triton(traffic):
        few, many = (counts.counts_for("bf16-compact", layers, traffic)[0] for layers in (1, 2))
    assert list(few[:2]) == list(many[:2])
    assert many[2] / size == pytest.approx(step.bytes_per_parameter(PRESETS["bf16-compact"]), rel=0.01)
    assert counts.counts_of_pytorch(2)[0][2] / size == pytest.approx(28, rel=0.01)
