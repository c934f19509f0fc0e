"""A program is a function. A trailing `# blamed` marks the line to report, and `# shown` another that it involves."""

import contextlib
import inspect
import re
import runpy
import textwrap

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo

BF16 = torch.bfloat16
FP16 = torch.float16
FP32 = torch.float32

every_optimizer_form = pytest.mark.parametrize(
    "form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=["single", "foreach", "fused"]
)
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"])
small_and_sampled = pytest.mark.parametrize("size", [256, 2**17 + 256], ids=["whole", "sampled"])
every_context = pytest.mark.parametrize("context", ["plain", "inference_mode", "checkpoint", "reentrant_checkpoint"])


def run_in(context, function):
    """Call a function of no arguments. A checkpoint calls it again in backward."""
    if context.endswith("checkpoint"):

        def block(x):
            function()
            return x * x

        checkpoint(block, torch.ones(1, requires_grad=True), use_reentrant=context != "checkpoint").backward()
    else:
        with torch.inference_mode(context == "inference_mode"):
            function()


def examine(program, *arguments, raises=None, steps=None):
    with (
        pytest.raises(raises) if raises else contextlib.nullcontext(),
        mezzo.diagnose(quiet=True, steps=steps) as report,
    ):
        program(*arguments)
    assert "Could not examine" not in str(report), str(report)
    return report


def lines_marked(program, mark):
    lines, first = inspect.getsourcelines(program)
    return [first + offset for offset, line in enumerate(lines) if line.rstrip().endswith(f"# {mark}")]


def assert_silent(program, *arguments):
    report = examine(program, *arguments)
    assert not report.faults, str(report)
    return report


def assert_blames(report, kind, program):
    """The first fault is of this kind, on the marked line. Returns its message."""
    assert report.faults, str(report)
    first = report.faults[0]
    [line] = lines_marked(program, "blamed")
    assert (first.kind, first.file, first.line) == (kind, inspect.getsourcefile(program), line), str(report)
    for shown in lines_marked(program, "shown"):
        assert f".py:{shown}." in first.message, str(report)
    return first.message


def caught(kind, program, raises=None, severity=None):
    """`program(faulty=True)` is blamed and `program(faulty=False)` is not. Returns the message."""
    report = examine(program, True, raises=raises)
    message = assert_blames(report, kind, program)
    assert severity in (None, report.faults[0].severity)
    assert_silent(program, False)
    return message


def figure(pattern, message):
    """The number that stands where `pattern` has a #."""
    match = re.search(pattern.replace("#", r"(-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?)"), message)
    assert match, message
    return float(match[1].replace(",", ""))


def ones(size=8, dtype=FP32):
    return nn.Parameter(torch.ones(size, dtype=dtype))


def write(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip("\n"), encoding="utf-8")
    return path


def examine_file(path, raises=None):
    return examine(runpy.run_path, str(path), raises=raises)
