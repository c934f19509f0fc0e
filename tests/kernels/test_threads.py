import gc
import importlib.util
import multiprocessing
import sys
import weakref

import numba
import numpy as np
import pytest
import torch
from numba.extending import overload

from mezzo.kernels.cpu import simd, threads

SLOTS = 100


@threads.Kernel
def record(job, task, scratch):
    log = numba.carray(job, (2, SLOTS), np.int64)
    log[0, task] += 1
    log[1, task] = scratch


def assert_each_task_runs_once(tasks):
    log = np.zeros((2, SLOTS), np.int64)
    record.run(log, tasks, scratch_bytes=100)
    assert log[0].tolist() == [1] * tasks + [0] * (SLOTS - tasks)
    scratches = np.unique(log[1, :tasks])
    assert len(scratches) <= torch.get_num_threads()
    assert (np.diff(scratches) >= 100).all()
    assert not (scratches % simd.CACHE_LINE).any()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("tasks", [0, 1, 2, 97])
@pytest.mark.parametrize("has_openmp", [True, False])
def test_each_task_runs_once(monkeypatch, set_threads, count, tasks, has_openmp):
    if not has_openmp:
        monkeypatch.setattr(threads, "_openmp_parallel", None)
    set_threads(count)
    assert_each_task_runs_once(tasks)
    assert torch.get_num_threads() == count


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
def test_a_forked_child_does_not_wait_for_its_parents_threads(set_threads):
    set_threads(2)
    assert_each_task_runs_once(50)
    child = multiprocessing.get_context("fork").Process(target=assert_each_task_runs_once, args=(50,))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def overloaded(task):
    """numba passes over its first overload, as it does that of sets when a kernel subtracts vectors."""


@overload(overloaded)
def _refuse(task):
    raise numba.TypingError("Not for this type.")


@overload(overloaded)
def _accept(task):
    return lambda task: task


def test_compiling_keeps_no_tensor_of_the_callers(monkeypatch, tmp_path):
    def count(job, task, scratch):
        numba.carray(job, 1, np.int64)[0] = overloaded(task)

    def forward():
        activations = torch.ones(1)
        threads.Kernel(count).run(np.zeros(1, np.int64), tasks=1)
        return weakref.ref(activations)

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


class TestCache:
    @pytest.fixture
    def answer(self, tmp_path, monkeypatch):
        """Import a kernel afresh, as a new process would, and return what it writes."""
        monkeypatch.setattr(numba.config, "CACHE_DIR", "")
        (tmp_path / "number.txt").write_text("1")
        (tmp_path / "kernel.py").write_text(
            "import pathlib, numba, numpy\n"
            "NUMBER = int(pathlib.Path(__file__).with_name('number.txt').read_text())\n"
            "def write(job, task, scratch):\n"
            "    numba.carray(job, 1, numpy.int64)[0] = NUMBER\n"
        )

        def run():
            spec = importlib.util.spec_from_file_location("cached_kernel", tmp_path / "kernel.py")
            module = importlib.util.module_from_spec(spec)
            monkeypatch.setitem(sys.modules, spec.name, module)
            spec.loader.exec_module(module)
            result = np.zeros(1, np.int64)
            threads.Kernel(module.write).run(result, tasks=1)
            return result[0]

        return run

    def test_is_used_until_a_neighbouring_source_changes(self, answer, tmp_path):
        assert answer() == 1
        (tmp_path / "number.txt").write_text("2")
        assert answer() == 1
        (tmp_path / "neighbour.py").write_text("CHANGED = True\n")
        assert answer() == 2

    def test_may_be_damaged(self, answer, tmp_path):
        answer()
        (index,) = tmp_path.glob("__pycache__/*.nbi")
        index.write_bytes(b"damaged")
        assert answer() == 1

    def test_may_be_unwritable(self, answer, tmp_path, monkeypatch):
        # A file in the folder's place stops even the superuser, whom permissions do not.
        (tmp_path / "__pycache__").touch()
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "__pycache__"))
        assert answer() == 1
