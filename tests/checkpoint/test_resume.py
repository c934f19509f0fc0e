"""Whole runs, through the public API."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.checkpoint import sample_run
from tests.checkpoint.support import fingerprint, states


def snapshot(run):
    return states(run["model"], run["optimizer"], run["update"]), fingerprint(run["draws"].get_state())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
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


def test_the_committed_version_1_checkpoint_opens_whole():
    runtime, run = sample_run.build(seed=1)
    values = runtime.load(Path(__file__).parent / "version-1", **run)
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


def test_importing_loads_neither_the_compiler_nor_distributed_checkpoint():
    heavy = {"torch._dynamo", "torch.distributed.checkpoint"}
    code = f"import sys, mezzo.checkpoint; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
