from pathlib import Path

import pytest

from mezzo.engine.frozen import packing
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


@pytest.mark.parametrize("ema_decay", [0, 0.5])
def test_a_run_is_sampled_and_tuned_with_packed_weights(cli, train, configure, monkeypatch, ema_decay):
    configure(width=64, learning_rate=0.005, steps=60, eval_every=60, checkpoint_every=60, ema_decay=ema_decay)
    train()
    bits = []
    store = packing.store
    monkeypatch.setattr(packing, "store", lambda *args: bits.append(args[1].bits) or store(*args))
    flags = ("sample", "run", "--prompt", "12 green", "--tokens", "8", "--temperature", "0", "--precision")
    assert cli(*flags, "int8").out == cli(*flags, "fp32").out
    assert set(bits) == {8}
    assert cli(*flags, "int4").code == 0
    assert set(bits) == {8, 4}
    tuned = cli("tune", "run", "--precision", "int4", "--tolerance", "0.5")
    assert (tuned.code, "100.0% of the weights are packed" in tuned.out) == (0, True)
    assert cli(*flags, "policy.json").out == cli(*flags, "int4").out


@pytest.mark.parametrize(("preset", "cause"), [("fp16-true", "is for inference"), ("int4", "packs frozen layers")])
def test_a_preset_that_cannot_train_it_is_refused_and_changes_nothing(train, resume, preset, cause):
    def is_refused(result):
        return result.code == 2 and f"{preset} {cause}" in result.err.splitlines()[-1]

    assert is_refused(train("--precision", preset))
    assert not Path("run").exists()
    train()
    before = snapshot("run")
    assert is_refused(resume("--precision", preset, "--steps", "13"))
    assert snapshot("run") == before
