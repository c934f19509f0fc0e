from pathlib import Path

import pytest
import torch

from mezzo.tools.doctor import command
from tests.tools.doctor.support import FP16, examine


@pytest.fixture
def finish(tmp_path, monkeypatch):
    """End one of two ranks, which has squared `value`, in the environment that torchrun gives."""
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(command, "_GRACE_SECONDS", 0)

    def finish(rank, value, failed=False):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", str(tmp_path / str(rank) / "error.json"))
        return command.merge_ranks(examine(lambda: torch.full((4,), value, dtype=FP16).square()), failed)

    return finish


def test_the_last_rank_to_end_reports_a_shared_fault_once(finish):
    assert finish(1, 300.0) is None
    report = finish(0, 400.0)
    assert [finding.kind for finding in report.findings] == ["overflow"]
    assert "on rank" not in str(report)
    assert "covers 2 of this machine's 2 ranks" in str(report)


def test_a_rank_that_fails_reports_without_the_others(finish):
    text = str(finish(1, 300.0, failed=True))
    assert "on rank 1" in text
    assert "covers 1 of this machine's 2 ranks" in text
    assert finish(0, 3.0, failed=True) is None


def test_a_later_rank_reports_again_if_it_has_found_more(finish):
    assert not finish(1, 3.0, failed=True).findings
    assert "on rank 0" in str(finish(0, 300.0, failed=True))


@pytest.mark.parametrize(("machine", "name"), [("0", "report.json"), ("2", "report-machine2.json")])
def test_each_machine_writes_a_file_of_its_own(machine, name, monkeypatch):
    monkeypatch.setenv("GROUP_RANK", machine)
    assert command.json_path(Path("report.json")) == Path(name)
