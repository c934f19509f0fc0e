"""Whole runs, through the public API."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint import narrowed_run, sample_run
from tests.checkpoint.support import fingerprint, states
from tests.support import TRAINING_PRESETS, cpu_runtime, flat, relative_error


def snapshot(run):
    return states(run["model"], run["optimizer"], run["update"]), fingerprint(run["draws"].get_state())


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_run_resumes_bit_for_bit_inside_a_group(tmp_path, precision):
    runtime, run = sample_run.save(tmp_path, precision)
    sample_run.advance(runtime, 4, **run)
    undisturbed = snapshot(run)

    runtime, run = sample_run.build(precision, seed=1)
    runtime.load(tmp_path, **run)
    sample_run.advance(runtime, 4, **run)
    assert snapshot(run) == undisturbed


def test_a_run_goes_on_under_another_precision(tmp_path, caplog):
    runtime, run = sample_run.save(tmp_path, "fp16")
    run["update"].flush()
    expected = run["optimizer"].state[run["model"][0].weight]["exp_avg"]

    runtime, run = sample_run.build("fp32", seed=1)
    caplog.clear()
    runtime.load(tmp_path, **run)
    assert caplog.messages == [f"{tmp_path} was saved under fp16, and is loaded under fp32."]
    run["update"].flush()
    # Loss scales are powers of two, so the half-finished group loses nothing.
    torch.testing.assert_close(run["optimizer"].state[run["model"][0].weight]["exp_avg"], expected, rtol=1e-6, atol=0)


class OwnLoop:
    """Under fp16 its loss is large enough for the first scale to overflow, and its third step is skipped."""

    def __init__(self, precision, prepares_optimizer, seed):
        torch.manual_seed(seed)
        self.runtime = cpu_runtime(precision)
        layers = torch.nn.Linear(16, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)
        self.model = self.runtime.prepare(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        if prepares_optimizer:
            self.runtime.prepare(self.optimizer)
        self.parts = {"model": self.model, "optimizer": self.optimizer}

    def backward(self, step):
        self.optimizer.zero_grad()
        x = torch.randn(16, 16, generator=torch.Generator().manual_seed(step))
        # The last is so small that its gradient's bits depend on the scale.
        size = {0: 1e3, 2: 1e9, 5: 1e-4}.get(step, 1)
        (self.model(x).square().mean() * size).backward()

    def train(self, steps):
        for step in steps:
            self.backward(step)
            self.optimizer.step()
        return fingerprint(self.runtime.full_state_dict(self.model)), states(self.optimizer)


@pytest.mark.parametrize("prepares_optimizer", [True, False])
@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_loop_with_no_updater_resumes_bit_for_bit(tmp_path, precision, prepares_optimizer):
    first = OwnLoop(precision, prepares_optimizer, seed=0)
    first.train(range(4))
    first.runtime.save(tmp_path, **first.parts)
    second = OwnLoop(precision, prepares_optimizer, seed=1)
    second.runtime.load(tmp_path, **second.parts)
    assert second.train(range(4, 7)) == first.train(range(4, 7))


def test_the_overflow_of_a_gradient_that_was_not_saved_skips_no_step(tmp_path):
    loop = OwnLoop("fp16", prepares_optimizer=True, seed=0)
    loop.train(range(2))
    loop.backward(2)
    loop.runtime.save(tmp_path, **loop.parts)
    loop.runtime.load(tmp_path, **loop.parts)
    loop.train([3])
    assert {state["step"].item() for state in loop.optimizer.state.values()} == {3}


def test_an_overflow_inside_a_group_still_lowers_the_scale_after_a_load(tmp_path):
    runtime, run = sample_run.build()
    sample_run.advance(runtime, 2, **run)
    run["update"](run["model"](torch.arange(4)).square().mean() * 1e6)
    runtime.save(tmp_path, **run)
    runtime, run = sample_run.build(seed=1)
    runtime.load(tmp_path, **run)
    assert run["update"].flush().skipped
    assert run["update"].state_dict()["loss_scale"]["value"] == 2**15


@pytest.mark.parametrize("precision", narrowed_run.PRESETS)
def test_a_version_1_run_loads_exactly_and_goes_on_as_it_did_but_for_rounding_noise(precision):
    def error_of_going_on(forgets_moments):
        runtime, run = narrowed_run.build(precision)
        values = runtime.load(Path(__file__).parent / "version-1-narrowed" / precision, **run)
        start = values["weights"]
        torch.testing.assert_close(runtime.full_state_dict(run["model"]), start, rtol=0, atol=0, check_dtype=False)
        if forgets_moments:
            run["optimizer"].state.clear()
        narrowed_run.advance(9, **run)
        ends = runtime.full_state_dict(run["model"]), values["later"]
        return relative_error(*(flat(end[name].float() - start[name].float() for name in start) for end in ends))

    # Five steps of 0.01 move a weight near 1 by only a few gaps between bf16 numbers.
    assert error_of_going_on(forgets_moments=False) < 0.25
    assert error_of_going_on(forgets_moments=True) > 0.5


@pytest.mark.parametrize("folder", ["version-1", "version-2", "version-3"])
def test_the_committed_checkpoint_of_each_version_opens_whole(folder):
    runtime, run = sample_run.build("bf16-minimal" if folder == "version-3" else "fp16", seed=1)
    values = runtime.load(Path(__file__).parent / folder, **run)
    assert values["epoch"] == 3
    assert fingerprint(values["notes"]) == fingerprint(sample_run.NOTES)
    assert fingerprint(runtime.full_state_dict(run["model"])) == fingerprint(values["weights"])
    assert [state["step"] for state in run["optimizer"].state.values()] == [2] * 4
    assert run["optimizer"].param_groups[0]["lr"] == 0.05

    # The random state is that of the run which saved, as are the half-finished group and the schedule.
    draws = torch.rand(4), torch.rand(4, generator=run["draws"])
    assert run["update"].flush().stepped
    assert run["optimizer"].param_groups[0]["lr"] == 0.025
    runtime, twin = sample_run.build()
    sample_run.advance(runtime, sample_run.SAVED_AFTER, **twin)
    assert fingerprint(draws) == fingerprint((torch.rand(4), torch.rand(4, generator=twin["draws"])))


def test_the_committed_4_bit_moments_are_those_of_the_run_that_saved_them():
    runtime, run = sample_run.build("fp32", seed=1)
    runtime.load(Path(__file__).parent / "version-3", **run)
    runtime, exact = sample_run.build("fp32")
    sample_run.advance(runtime, sample_run.SAVED_AFTER, **exact)
    for name in ("exp_avg", "exp_avg_sq"):
        found = [flat(state[name] for state in each["optimizer"].state.values()) for each in (run, exact)]
        assert relative_error(*found) < 0.4


def test_importing_loads_neither_the_compiler_nor_distributed_checkpoint():
    heavy = {"torch._dynamo", "torch.distributed.checkpoint"}
    code = f"import sys, mezzo.checkpoint; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
