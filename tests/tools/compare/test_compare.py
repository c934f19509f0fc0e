import json
import threading

import pytest
import torch

from mezzo import MezzoError, Policy
from mezzo.errors import UsageError
from mezzo.tools.compare import compare, processes
from mezzo.tools.compare.results import Run, Status
from tests.tools.compare.support import comparison, finished, regression


def test_presets_share_a_seed_and_fp32_runs_on_the_others(started, tmp_path):
    kept = Policy.parse("bf16").replace(keep_fp32="2")
    file = tmp_path / "kept.json"
    kept.save(file)
    result = compare(regression, ["bf16", torch.bfloat16, file, kept, "fp16-true", "32"], device="cpu")
    assert started == [("fp32", 0), ("bf16", 0), (str(kept), 0), ("fp16-true", 0), ("fp32", 1), ("fp32", 2)]
    result.save(tmp_path / "result.json")
    saved = json.loads((tmp_path / "result.json").read_text())
    finals = [run["final_loss"] for run in saved["fp32_seeds"]]
    assert (saved["version"], saved["spread"]) == (1, max(finals) - min(finals))
    rows = {row["precision"]: row for row in saved["presets"]}
    assert 0 < abs(rows["bf16"]["distance"]) < saved["spread"]
    assert [layer["name"] for layer in rows[str(file)]["layers"]] == ["0", "1", "2", "(Sequential)"]
    assert "refused: fp16-true is for inference" in str(result)


def test_a_glob_that_matches_nothing_is_told_to_the_caller(started, caplog):
    compare(regression, Policy.parse("bf16").replace(keep_fp32=("2", "haed")), seeds=2, device="cpu")
    [message] = [message for message in caplog.messages if "matches no" in message]
    assert "'haed' matches no module" in message


def test_an_error_under_fp32_stops_at_once(started):
    with pytest.raises(MezzoError, match=r"fails in fp32.*ZeroDivisionError") as caught:
        compare(lambda rt, seed: 1 / 0, seeds=10**12, device="cpu")
    assert "in <lambda>" in caught.value.__notes__[0]
    assert len(started) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": torch.nn.ReLU()}, "train is a ReLU"),
        ({"train": lambda rt: []}, "a runtime and a seed"),
        ({"train": lambda rt, seed, lock=threading.Lock(): []}, "cannot be sent"),  # noqa: B008
        ({"presets": ["bf16", "bf61"]}, "Unknown precision"),
        ({"presets": []}, "empty"),
        ({"presets": [None]}, "not None"),
        ({"seeds": 1}, "2 or more"),
        ({"seeds": 2.5}, "2 or more"),
        ({"device": "tpu"}, "device"),
    ],
)
def test_bad_input_starts_nothing(started, arguments, message):
    with pytest.raises(UsageError, match=message):
        compare(**{"train": regression} | arguments)
    assert not started


def test_a_run_cannot_start_a_comparison(started, monkeypatch):
    monkeypatch.setenv(processes.IN_CHILD, "1")
    with pytest.raises(UsageError, match="__main__"):
        compare(regression)


@pytest.mark.parametrize(
    ("runs", "choice", "reason"),
    [
        ({"bf16": (2.1, 0.5, 900), "fp16": (2.0, 0.7, 100)}, "bf16", "the fastest: 2.00 times fp32's speed"),
        ({"bf16": (2.1, 0.5, 900), "fp16": (2.0, 0.51, 600)}, "fp16", "the smallest of those"),
        ({"bf16": (2.3, 0.1, 100), "fp16": (2.0, 0.7, 900)}, "fp16", "within the 0.2"),
        ({"bf16": (1.7, 0.1, 100)}, "fp32", "No other preset"),
        ({"bf16": (2.0, 2.0, 100)}, "fp32", "is faster"),
        ({"bf16": (2.0, 0.99, 990)}, "fp32", "is faster"),
        ({}, "fp32", "Nothing else ran"),
    ],
)
def test_the_recommendation(runs, choice, reason):
    result = comparison({name: finished(*figures) for name, figures in runs.items()})
    assert result.recommended == Policy.parse(choice)
    assert reason in " ".join(str(result).split())


def test_the_reason_claims_nothing_that_was_not_measured():
    assert "too short to time" in str(comparison({"bf16": finished(2.0, None)}, finished(2.0, None)))
    assert "No other preset finished" in str(comparison({"bf16": Run(seed=0, status=Status.REFUSED)}))


def test_without_fp32_nothing_is_recommended(tmp_path):
    result = comparison({"bf16": finished(2.0)}, Run(seed=0, status=Status.OUT_OF_MEMORY), other_seeds=())
    result.save(tmp_path / "page.html")
    assert result.recommended is None
    for text in (str(result), (tmp_path / "page.html").read_text()):
        assert all(words in text for words in ("out of memory", "not judged", "No recommendation"))
