import contextlib
import dataclasses
import json
from pathlib import Path

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from mezzo import MezzoError, Policy, Runtime
from tests.checkpoint.mutation import edit

FIXTURE = Path(__file__).parent / "fixtures" / "policy-v1.json"
TUNED = FIXTURE.with_name("policy-v2.json")
IN_FIXTURE = Policy.parse("fp16").replace(keep_fp32=("lm_head", "blocks.*.mlp.down"))


@pytest.mark.parametrize(
    ("name", "spellings"),
    [
        ("fp32", ["float32", "32", "32-true", "no", " FP32 ", torch.float32, 32]),
        ("bf16", ["bfloat16", "bf16-mixed", "BF16_Mixed", "torch.bfloat16", torch.bfloat16]),
        ("fp16", ["float16", "half", "16", "16-mixed", "torch.half", torch.float16, 16]),
        ("fp16-true", ["16-true", "FP16_TRUE"]),
        ("fp8", ["float8", torch.float8_e4m3fn]),
    ],
)
def test_spellings_name_one_preset(name, spellings):
    assert {Runtime(spelling, "cpu").policy for spelling in spellings} == {Policy.parse(name)}


@pytest.mark.parametrize(("text", "hint"), [("bf61", "bf16"), ("", "fp32"), (torch.float64, "fp32"), (None, "fp32")])
def test_an_unknown_precision_lists_the_choices(text, hint):
    with pytest.raises(MezzoError, match=f"Unknown precision.*{hint}"):
        Runtime(text)


def test_a_policy_is_a_frozen_value():
    policy = Policy.parse("bf16")
    kept = policy.replace(keep_fp32=["head"])
    assert (policy.keep_fp32, kept.keep_fp32) == ((), ("head",))
    assert {kept, policy.replace(keep_fp32="head"), eval(repr(kept))} == {kept}
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.keep_fp32 = ("head",)
    with pytest.raises(MezzoError, match="name globs"):
        policy.replace(keep_fp32=[torch.nn.Linear])


def test_version_3_opens_and_is_what_save_writes(tmp_path):
    fixture = FIXTURE.with_name("policy-v3.json")
    policy = Policy.parse(fixture)
    assert policy == Policy.parse("fp8-rowwise").replace(keep_fp32="lm_head").replace(fp8_min_width=512)
    assert (str(policy), eval(repr(policy))) == ("fp8-rowwise from width 512 with lm_head in fp32", policy)
    policy.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == fixture.read_text()


@pytest.mark.parametrize(("preset", "width"), [("bf16", 0), ("fp8", -1), ("fp8", "512"), ("fp8", None)])
def test_a_width_that_means_nothing_is_refused(preset, width):
    with pytest.raises(MezzoError, match="fp8_min_width is"):
        Policy.parse(preset).replace(fp8_min_width=width)


def test_activations_are_printed_saved_and_kept_by_auto(tmp_path):
    policy = Policy.parse("bf16-true").replace(activations="int8")
    assert (str(policy), eval(repr(policy))) == ("bf16-true, int8 activations", policy)
    policy.save(tmp_path / "policy.json")
    assert Policy.parse(tmp_path / "policy.json") == policy != Policy.parse("bf16-true")
    assert policy.replace(activations=None) == Policy.parse("bf16-true")
    assert Runtime(Policy.parse("auto").replace(activations="int8"), "cpu").policy.activations == "int8"


@pytest.mark.parametrize(("preset", "activations"), [("bf16", "int4"), ("bf16", True), ("fp16-true", "int8")])
def test_activations_that_mean_nothing_are_refused(preset, activations):
    with pytest.raises(MezzoError, match="activations"):
        Policy.parse(preset).replace(activations=activations)


def test_version_2_opens_and_is_what_save_writes(tmp_path):
    policy = Policy.parse(TUNED)
    assert policy == Policy.parse("fp16-true").replace(keep_fp32="block.[267].layer.1.DenseReluDense.wo")
    assert "past the format's 65504" in str(policy)
    policy.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == TUNED.read_text()


def test_version_1_opens_and_is_what_save_writes(tmp_path):
    assert Policy.parse(str(FIXTURE)) == Runtime(FIXTURE, "cpu").policy == IN_FIXTURE
    IN_FIXTURE.save(tmp_path / "new" / "policy")
    assert json.loads((tmp_path / "new" / "policy").read_text()) == json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    path = tmp_path / "POLICY.JSON"
    path.write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode(encoding))
    assert Policy.parse(str(path)) == IN_FIXTURE


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"preset": "bf16", "keep_fp23": []}', "Did you mean 'keep_fp32'"),
        (b'{"version": 4, "preset": "bf16"}', "Upgrade mezzo"),
        (b'{"version": "1", "preset": "bf16"}', "with no quotes"),
        (b'{"preset": "bf16", "keep_fp32": ["head"], "keep_fp32": []}', "'keep_fp32' comes twice"),
        (b'{"preset": "bf16"', "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"\x80\x81", "not UTF-8"),
        (b" " * 2**21, "over the 1,048,576 bytes"),
        (None, "No such file"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    path = tmp_path / "mine.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(MezzoError, match=message) as caught:
        Policy.parse(path)
    assert "mine.json" in str(caught.value)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("bf16"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.fixed_dictionaries({}, optional={"version": JSON, "preset": JSON | st.just("bf16"), "keep_fp32": JSON}))
def test_any_file_round_trips_or_is_refused(tmp_path_factory, fields):
    path = tmp_path_factory.mktemp("policy") / "policy.json"
    path.write_text(json.dumps(fields))
    with contextlib.suppress(MezzoError):
        policy = Policy.parse(path)
        policy.save(path)
        assert Policy.parse(path) == policy


@given(st.randoms(use_true_random=True), st.integers(1, 3))
def test_any_edit_of_a_tuned_policy_prints_and_round_trips_or_is_refused(tmp_path_factory, rng, edits):
    path, fields = tmp_path_factory.getbasetemp() / "edited.json", json.loads(TUNED.read_text())
    for _ in range(edits):
        edit(fields, rng)
    path.write_text(json.dumps(fields))
    with contextlib.suppress(MezzoError):
        policy = Policy.parse(path)
        assert str(policy).startswith(policy.name)
        policy.save(path)
        assert Policy.parse(path) == policy


@example("no\0such.json")
@example("\ud800.json")
@given(st.text())
def test_any_text_is_a_preset_or_is_refused(text):
    with contextlib.suppress(MezzoError):
        assert Policy.parse(text).keep_fp32 == ()
