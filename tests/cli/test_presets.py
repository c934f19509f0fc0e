from pathlib import Path

import pytest

from tests.cli.inspection import metrics, snapshot, summary
from tests.support import LEAN_PRESETS


@pytest.mark.parametrize("precision", [*LEAN_PRESETS, "fp8"])
@pytest.mark.usefixtures("fp8_at_any_width")
def test_a_preset_learns_samples_and_hands_over_to_fp32(cli, train, resume, precision):
    assert train("--precision", precision).code == 0
    assert summary("run")["precision"] == precision
    assert summary("run")["val_loss"] < 0.8 * metrics("run")[0]["train_loss"]
    for flags in ((), ("--precision", "fp16-true")):
        result = cli("sample", "run", "--prompt", "12 green", "--tokens", "5", *flags)
        assert (result.code, len(result.out)) == (0, 8 + 5 + 1)
    assert resume("--precision", "fp32", "--steps", "13").code == 0


def test_the_inference_preset_is_refused_and_changes_nothing(train, resume):
    def is_refused(result):
        return result.code == 2 and "fp16-true is for inference" in result.err.splitlines()[-1]

    assert is_refused(train("--precision", "fp16-true"))
    assert not Path("run").exists()
    train()
    before = snapshot("run")
    assert is_refused(resume("--precision", "fp16-true", "--steps", "13"))
    assert snapshot("run") == before
