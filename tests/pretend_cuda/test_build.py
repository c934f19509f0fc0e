import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.pretend_cuda import LIBRARY_VARIABLE, build

ROOT = Path(__file__).parents[2]
can_build = pytest.mark.skipif(
    sys.platform != "linux" or torch.__version__ != "2.13.0+cpu" or shutil.which("g++") is None,
    reason="the pretend device is known to build only on Linux, with g++ and the CPU build of torch 2.13.0",
)


@can_build
def test_it_builds_once_for_the_tested_release():
    """Without this, a mistake in the C++ would only make every GPU test skip."""
    built = build.library().stat()
    again = build.library().stat()
    assert (again.st_ino, again.st_mtime_ns) == (built.st_ino, built.st_mtime_ns)


@can_build
@pytest.mark.parametrize(
    ("source", "reason"), [("#error other headers", "not compile.*other headers"), ("", "not run.*undefined symbol")]
)
def test_a_failed_build_gives_its_reason_and_is_not_kept(tmp_path, monkeypatch, source, reason):
    monkeypatch.setattr(build, "SOURCES", tmp_path / "native")
    monkeypatch.setattr(build, "CACHE", tmp_path / "cache")
    build.SOURCES.mkdir()
    (build.SOURCES / "kernels.cpp").write_text(source)
    with pytest.raises(build.UnavailableError, match=reason):
        build.library()
    assert not list(build.CACHE.glob("*.so"))


@can_build
def test_with_no_compiler_the_tests_skip_and_say_why(tmp_path, monkeypatch):
    monkeypatch.delenv(LIBRARY_VARIABLE, raising=False)
    command = ["pytest", "-rs", "tests/pretend_cuda/test_device.py::test_kernels_are_counted"]
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.pretend_cuda", *command],
        cwd=ROOT,
        env=os.environ | {"PATH": str(tmp_path)},
        text=True,
    )
    assert "no GPU, and no pretend one: it needs g++" in output
