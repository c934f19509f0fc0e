"""A check that cannot fail is worthless, so most of these plant a fault and see it caught."""

import dataclasses
import json
import math
from unittest import mock

import pytest
import torch

from mezzo import hardware, policy
from mezzo.cli import main
from mezzo.engine import fp8, gradients, rules
from mezzo.engine.frozen import choosing
from mezzo.errors import MezzoError, UsageError
from mezzo.kernels import frozen, steps
from mezzo.kernels.cpu import cross_entropy, eligibility, gelu, lookups
from mezzo.kernels.cpu.matmul import operator
from mezzo.kernels.steps import batched, checks, dispatch
from mezzo.tools.check import command, presets, routes, speed
from mezzo.tools.check.model import Size
from mezzo.tools.check.rows import Status, relative_error
from tests.support import pretend_native

CPU = torch.device("cpu")
ROUTES = {route.name: route for route in routes.ROUTES}
needs_vectors = pytest.mark.skipif(not eligibility.has_vectors(), reason="the kernels need AVX2")


def spoil(monkeypatch, target, name, fault):
    """Call `fault(result, *arguments)` after each call of the function, and return what it returns."""
    original = getattr(target, name)
    monkeypatch.setattr(target, name, lambda *args, **kwargs: fault(original(*args, **kwargs), *args))


def one_wrong(tensor):
    with torch.no_grad():
        tensor[(-1,) * tensor.ndim] += tensor.abs().max() / 8


@pytest.fixture
def one_variant_of_each_rule(monkeypatch):
    """Each takes a second to compile."""
    last = {variant.rule: variant for variant in checks.variants()}
    monkeypatch.setattr(checks, "variants", last.values)


@pytest.fixture
def small(monkeypatch):
    """Leave the command two routes and the given presets, with a toy to time."""

    def keep(*names, **others):
        for name, row in others.items():
            monkeypatch.setitem(policy.PRESETS, name, row)
        monkeypatch.setattr(command, "PRESETS", {name: policy.PRESETS[name] for name in ("auto", *names, *others)})

    monkeypatch.setattr(routes, "ROUTES", (ROUTES["cross-entropy"], ROUTES["lookup"]))
    monkeypatch.setattr(speed, "size_for", lambda device: Size(64, 1, 1, 8))
    monkeypatch.setattr(speed, "_MOST_ROUNDS", 3)
    return keep


def run(tmp_path, device=CPU):
    code = main(["check", "--device", str(device), "--json", str(tmp_path / "check.json")])
    report = json.loads((tmp_path / "check.json").read_text())
    return code, report, {(row["section"], row["name"]): row for row in report["rows"]}


@pytest.mark.parametrize("name", ROUTES)
def test_each_route_passes(name, one_variant_of_each_rule):
    outcome = ROUTES[name].check(CPU)
    assert outcome.status is Status.OK, outcome.detail


@needs_vectors
@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("linear, bf16", "matmul.launch", "run"),
        ("linear, fp16", "matmul.launch", "run"),
        ("linear, few rows", "matmul.launch", "run"),
        ("matmul, few rows", "matmul.launch", "run"),
        ("convolution", "matmul.patches", "convolve"),
        ("convolution", "matmul.patches", "differentiate"),
        ("attention", "attention.launch", "run_forward"),
        ("attention", "attention.launch", "run_backward"),
        ("attention, one query", "attention.few_queries", "run"),
        ("GELU", "gelu.kernel", "run"),
    ],
)
def test_one_wrong_element_from_a_kernel_is_caught(monkeypatch, name, module, function):
    pretend_native(monkeypatch)
    without_amx = hardware.cpu_features() - {"amx_bf16"}
    monkeypatch.setattr(hardware, "cpu_features", lambda: without_amx)

    monkeypatch.setattr(operator, "_launcher", operator._launcher.__wrapped__)  # Its cache would hold the sound kernel.

    def fault(result, outputs, *others):
        one_wrong(outputs if isinstance(outputs, torch.Tensor) else outputs[-1])
        return result

    spoil(monkeypatch, pytest.importorskip(f"mezzo.kernels.cpu.{module}"), function, fault)
    outcome = ROUTES[name].check(CPU)
    assert (outcome.status, outcome.detail.partition(":")[0]) == (Status.MISMATCH, "numba kernel")


@pytest.mark.parametrize(
    ("name", "operator"),
    [("unpack", "unpack"), ("packed, few rows", "linear"), ("packed linear", "linear"), ("packed matmul", "matmul")],
)
def test_one_wrong_element_from_a_packed_matrix_is_caught(monkeypatch, device, name, operator):
    assert ROUTES[name].check(device).status is Status.OK
    spoil(monkeypatch, frozen, operator, lambda result, *_: one_wrong(result) or result)
    outcome = ROUTES[name].check(device)
    assert (outcome.status, outcome.figures) == (Status.MISMATCH, {"compared": 6, "differing": 6})


def test_one_wrong_code_is_caught(monkeypatch, device):
    assert ROUTES["pack"].check(device).status is Status.OK

    def fault(parts, *_):
        parts[0][-1, 0] ^= 0x44
        return parts

    spoil(monkeypatch, frozen, "pack", fault)
    outcome = ROUTES["pack"].check(device)
    assert (outcome.status, outcome.figures) == (Status.MISMATCH, {"compared": 6, "differing": 6})


def test_a_cross_entropy_in_16_bits_is_caught(monkeypatch):
    spoil(monkeypatch, cross_entropy, "log_softmax_into", lambda result, logs, *_: logs.copy_(logs.bfloat16()))
    assert ROUTES["cross-entropy"].check(CPU).status is Status.MISMATCH


def test_a_tables_gradient_summed_in_16_bits_is_caught(monkeypatch):
    monkeypatch.setattr(lookups, "_embed", torch.ops.aten.embedding.default)
    assert ROUTES["lookup"].check(CPU).status is Status.MISMATCH


def test_a_norm_that_misses_a_nan_is_caught(monkeypatch, device):
    assert ROUTES["gradient norm"].check(device).status is Status.OK
    spoil(monkeypatch, gradients, "total_norm", lambda norm, *_: norm.nan_to_num())
    outcome = ROUTES["gradient norm"].check(device)
    assert outcome.status is Status.MISMATCH
    assert "misses a NaN" in outcome.detail


@pytest.mark.parametrize("name", ["Adam step", "4-bit Adam step", "SGD step", "moving average", "conversions"])
def test_a_step_kernel_that_misses_a_tensors_end_is_caught(monkeypatch, one_variant_of_each_rule, device, name):
    assert ROUTES[name].check(device).status is Status.OK

    def fault(result, works):
        works[0].tensors[2][works[0].variant.source_parts][-3:] = 7

    spoil(monkeypatch, dispatch, "run", fault)
    outcome = ROUTES[name].check(device)
    assert (outcome.status, outcome.figures) == (Status.MISMATCH, {"compared": 1, "differing": 1})


def test_without_triton_the_row_names_the_fallback_and_tests_it(monkeypatch, one_variant_of_each_rule, cuda):
    monkeypatch.setattr(routes.triton, "why_unusable", lambda device: "no C compiler")
    assert ROUTES["Adam step"].check(cuda).detail.startswith("plain PyTorch, as Triton cannot run (no C compiler)")
    monkeypatch.setattr(batched, "run", lambda work: None)
    assert ROUTES["Adam step"].check(cuda).status is Status.MISMATCH


def test_a_triton_kernel_that_writes_nothing_is_named_and_caught(monkeypatch, one_variant_of_each_rule, cuda):
    kernels = pytest.importorskip("mezzo.kernels.triton.steps")
    monkeypatch.setattr(routes.triton, "why_unusable", lambda device: None)
    monkeypatch.setattr(kernels, "apply", mock.MagicMock())
    monkeypatch.setattr(checks, "require", checks.require.__wrapped__)  # As at the kernel's first use.
    with pytest.raises(MezzoError, match="disagrees with its reference"):
        ROUTES["moving average"].check(cuda)
    monkeypatch.setattr(checks, "require", lambda *arguments: None)
    outcome = ROUTES["moving average"].check(cuda)
    assert (outcome.status, outcome.detail.partition(":")[0]) == (Status.MISMATCH, "Triton kernel")


def test_a_row_says_why_a_kernel_does_not_apply(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", frozenset)
    outcome = ROUTES["GELU"].check(CPU)
    assert outcome.status is Status.OK
    assert outcome.detail.startswith("PyTorch's kernel, as mezzo's needs AVX2")


@needs_vectors
def test_a_kernel_that_should_run_and_does_not_is_no_pass(monkeypatch):
    monkeypatch.setattr(gelu, "MIN_ELEMENTS", math.inf)
    assert ROUTES["GELU"].check(CPU).status is Status.ERROR


def test_a_nan_is_no_small_error():
    assert relative_error(torch.tensor([1, math.nan]), torch.ones(2).double()) == math.inf


@pytest.mark.parametrize("name", [name for name, row in policy.PRESETS.items() if not (row.candidates or row.fp8)])
def test_each_preset_passes(name, device):
    outcome = presets.check(policy.PRESETS[name], device)
    assert outcome.status is Status.OK, outcome.detail


@pytest.mark.parametrize("name", [name for name, row in policy.PRESETS.items() if row.fp8])
def test_an_fp8_preset_passes_unless_it_converts_nothing(monkeypatch, name, device):
    pytest.importorskip("torchao")
    narrow = policy.PRESETS[name].replace(fp8_min_width=512)
    outcome = presets.check(narrow, device)
    assert outcome.status is Status.OK, outcome.detail
    monkeypatch.setattr(fp8, "apply", lambda *arguments: None)
    outcome = presets.check(narrow, device)
    assert outcome.status is Status.MISMATCH
    assert "too exact to have been computed in fp8" in outcome.detail


@pytest.mark.parametrize("name", ["int8", "int4"])
@pytest.mark.parametrize(
    ("target", "function", "fault", "message"),
    [
        (choosing, "choose", lambda *_: {}, "its frozen matrices are not packed"),
        (frozen, "pack", lambda parts, *_: (parts[0], parts[1] * 1.25), "the tolerance for the packing"),
        (frozen, "matmul", lambda result, *_: result * 1.05, "the tolerance for the gradient"),
    ],
    ids=["nothing packed", "scales", "backward"],
)
def test_a_preset_that_packs_wrongly_is_caught(monkeypatch, name, target, function, fault, message):
    spoil(monkeypatch, target, function, fault)
    outcome = presets.check(policy.PRESETS[name], CPU)
    assert outcome.status is Status.MISMATCH
    assert message in outcome.detail


def test_a_preset_that_packs_is_timed_on_packed_weights(small, monkeypatch, device):
    backward = mock.Mock(wraps=frozen.matmul)
    monkeypatch.setattr(frozen, "matmul", backward)
    outcomes = dict(speed.measure([policy.PRESETS["int4"], policy.PRESETS["bf16"]], device))
    assert [outcome.detail.partition(" ms a ")[2] for outcome in outcomes.values()] == [
        "step with frozen matrices",
        "step",
    ]
    assert backward.called


def test_a_preset_with_wrong_matmuls_is_caught(monkeypatch):
    spoil(monkeypatch, rules.Rules, "_multiply", lambda result, *_: result * 1.05)
    assert "the tolerance for the output" in presets.check(policy.PRESETS["bf16"], CPU).detail


def test_a_preset_with_wrong_gradients_is_caught(monkeypatch):
    spoil(monkeypatch, rules.Rules, "_multiply", lambda result, *_: result + (result - result.detach()) / 8)
    outcome = presets.check(policy.PRESETS["bf16"], CPU)
    assert (outcome.status, outcome.detail.split("; ")[1:]) == (
        Status.MISMATCH,
        ["the tolerance for the gradient is 2.3e-02"],
    )


@pytest.mark.parametrize("name", ["bf16-split", "bf16-true", "bf16-compact", "bf16-minimal"])
def test_a_preset_with_short_steps_is_caught(monkeypatch, name):
    adam = steps.adam
    monkeypatch.setattr(steps, "adam", lambda slots, lr, **settings: adam(slots, lr=0.7 * lr, **settings))
    outcome = presets.check(policy.PRESETS[name], CPU)
    assert outcome.status is Status.MISMATCH
    assert "the tolerance for the step" in outcome.detail


def test_a_preset_that_steps_on_a_nan_is_caught(monkeypatch):
    spoil(monkeypatch, gradients, "total_norm", lambda norm, *_: norm.nan_to_num())
    outcome = presets.check(policy.PRESETS["bf16"], CPU)
    assert outcome.status is Status.MISMATCH
    assert "a step on a NaN changed the weights" in outcome.detail


def test_a_new_preset_is_tested_and_timed(small, tmp_path, capsys, device):
    small("fp16-true", new=dataclasses.replace(policy.PRESETS["bf16"], name="new"))
    code, report, rows = run(tmp_path, device)
    assert (code, report["version"], report["complete"], report["device"]) == (0, 1, True, str(device))
    assert {name for section, name in rows if section != "route"} == {"new", "fp16-true"}
    assert rows["route", "lookup"]["status"] == ("ok" if device == CPU else "skipped")
    assert 0 < rows["preset", "new"]["figures"]["gradient"] < 0.03
    assert rows["speed", "new"]["figures"]["rounds"] == 3
    assert "a forward pass" in rows["speed", "fp16-true"]["detail"]
    assert capsys.readouterr().out.endswith("none failed.\n")


def test_a_mismatch_exits_with_1(small, monkeypatch, tmp_path, capsys):
    small()
    monkeypatch.setattr(lookups, "_embed", torch.ops.aten.embedding.default)
    assert run(tmp_path)[0] == 1
    assert "1 FAILED: lookup (route)." in capsys.readouterr().out


def test_a_row_that_raises_stops_no_other(small, monkeypatch, tmp_path):
    small("bf16-true", "fp32", "fp8")

    def fail(*args, **kwargs):
        raise RuntimeError("planted")

    def refuse(device):
        raise UsageError("fp8 needs torchao")

    monkeypatch.setattr(cross_entropy, "log_softmax_into", fail)
    monkeypatch.setattr(steps, "adam", fail)
    monkeypatch.setattr(fp8, "check_available", refuse)
    code, _, rows = run(tmp_path)
    assert code == 1
    assert [row["status"] for row in rows.values()] == ["error", "ok", *["error", "ok", "skipped"] * 2]
    assert rows["speed", "bf16-true"]["detail"] == "RuntimeError: planted"
    assert rows["preset", "fp8"]["detail"] == "fp8 needs torchao"


def test_rows_are_shown_and_written_before_a_crash(small, monkeypatch, tmp_path, capsys):
    small("fp32")

    def crash(*args):
        raise SystemExit

    monkeypatch.setattr(presets, "check", crash)
    with pytest.raises(SystemExit):
        run(tmp_path)
    report = json.loads((tmp_path / "check.json").read_text())
    assert (report["complete"], len(report["rows"])) == (False, 2)
    assert "lookup" in capsys.readouterr().out


def test_a_slow_autocast_gets_few_turns_and_loses(monkeypatch):
    clock = [0.0]
    turns = []

    def work(name, seconds):
        def step():
            clock[0] += seconds
            turns.append(name)
            return torch.ones(())

        return step

    monkeypatch.setattr(speed, "time", type("Clock", (), {"perf_counter": lambda: clock[0]}))
    monkeypatch.setattr(speed, "_with_autocast", lambda *_: work("autocast", 5.0))
    monkeypatch.setattr(speed, "_with_mezzo", lambda preset, _: work(preset.name, 0.25))
    outcomes = dict(speed.measure([policy.PRESETS["fp32"], policy.PRESETS["bf16"]], CPU))
    assert [outcome.figures["speed"] for outcome in outcomes.values()] == [20, 20]
    assert [set(turns[first : first + 3]) for first in range(0, len(turns), 3)] == [{"autocast", "fp32", "bf16"}] * 4


@pytest.mark.parametrize("flags", [["--device", "cdua"], ["--json", "."], ["--json", "train.py"]])
def test_wrong_usage_exits_with_2(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["check", *flags]) == 2
    assert (capsys.readouterr().out, list(tmp_path.iterdir())) == ("", [])
