import re
import runpy
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from mezzo.cli import main
from tests.integrations import tiny_trainers
from tests.integrations.accelerate_loop import isolated

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def code_on(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE))


def run(code, page):
    names = {"__name__": "__main__"}
    exec(compile(code, page, "exec"), names)
    return names


def run_code(page):
    return run(code_on(page), page)


@pytest.mark.parametrize("page", ["README.md", "docs/guide.md", "docs/checkpoints.md", "docs/ranks.md"])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_code(page)
    assert list(tmp_path.glob("runs/*/mezzo-manifest.json"))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split", "bf16-true", "bf16-compact", "bf16-minimal"])
def test_the_readmes_loop_moves_the_weights_as_fp32_does(precision, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = code_on("README.md")

    def weights_after(code):
        torch.manual_seed(0)
        return parameters_to_vector(run(code, "README.md")["model"].parameters()).detach().cpu().double()

    start = weights_after(code.partition("rt = ")[0])
    exact, low = (weights_after(code.replace('Runtime("bf16")', f"Runtime({name!r})")) for name in ("fp32", precision))
    # The largest weights lie 2**-10 apart in bf16, which is a whole step, so rounding is much of ten steps' travel.
    assert 0 < (low - exact).norm() / (exact - start).norm() < (0.35 if precision == "bf16-minimal" else 0.25)


def test_the_code_on_the_loss_page_runs():
    names = run_code("docs/loss.md")
    assert names["hidden"].grad.any()
    assert names["model"].lm_head.weight.grad.any()


def test_the_code_on_the_frozen_page_runs(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    first_sections = (ROOT / "docs/frozen.md").read_text().partition("## Loading and saving")[0]
    names = run("\n".join(re.findall(r"^```python\n(.*?)^```", first_sections, re.DOTALL | re.MULTILINE)), "frozen.md")
    assert type(names["merged"][0].weight) is torch.nn.Parameter


def test_the_code_on_the_trainers_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_trainers.llama(tiny_trainers.save_models(tmp_path), torch.float32)
    with isolated():
        exec(code_on("docs/trainer.md"), {"model": model, "dataset": tiny_trainers.rows()})
    assert model.dtype is torch.bfloat16
    assert (tmp_path / "runs/tuned/checkpoint-4/optimizer.pt").exists()


def test_the_code_on_the_lightning_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code("docs/lightning.md")["trainer"].model.net[0].weight.dtype is torch.bfloat16
    assert (tmp_path / "last.ckpt").exists()


def test_the_code_on_the_sampling_page_runs():
    assert run_code("docs/sampling.md")["latents"].isfinite().all()


def test_the_code_on_the_tuning_page_keeps_the_layer_that_overflows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code("docs/tune.md")["policy"].keep_fp32 == ("2",)


def test_the_code_on_the_doctors_page_finds_its_fault():
    assert [finding.kind for finding in run_code("docs/doctor.md")["report"].faults] == ["lossy-accumulation"]


@pytest.mark.parametrize("page", ["README.md", "docs/doctor.md"])
def test_the_report_on_a_page_is_what_the_doctor_says(page, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    assert main(["doctor", "--steps", "20", "examples/silent_faults.py"]) == 1
    shown = re.search(r"^```text\n(1\. warning.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)[1]
    # The figures depend on the number of steps, and on the CPU.
    quoted = [line for line in shown.splitlines() if re.match(r"\d\. |.* \| |       \w", line)]
    assert len(quoted) > 4
    assert set(quoted) <= set(capsys.readouterr().err.splitlines())


def test_the_computed_table_is_what_its_script_prints():
    table = runpy.run_path(ROOT / "benchmarks/ranks/table.py")["table"]()
    assert "\n".join(table) in (ROOT / "docs/ranks.md").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    text = page.read_text()
    links = [page.parent / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    paths = [ROOT / path for path in re.findall(r"\b((?:src|tests|benchmarks|examples)/[\w./-]*\w)", text)]
    assert [str(path) for path in links + paths if not path.exists()] == []


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_to_a_section_name_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)\)", page.read_text())
    assert [(to, anchor) for to, anchor in links if anchor not in anchors_of(page.parent / (to or page.name))] == []
