import re
import sys
from pathlib import Path

import pytest

from tests.tools.doctor.support import write

CUDA_ONLY = """
    import torch
    assert torch.cuda.is_available()
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 4)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, capturable=True)
    for _ in range(3):
        x = torch.randn(32, 8, device="cuda")
        y = model(x)
        (torch.nn.functional.mse_loss(y.float(), x[:, :4]) * 1e-3).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print((x @ model[0].weight.T).dtype)
"""


@pytest.fixture
def run(mezzo_command):
    return lambda source, line="main.py": mezzo_command(source, f"run --device cpu {line}")


def summary(err):
    return err[err.index("mezzo run:") :].splitlines()


def test_everything_after_the_scripts_name_is_the_scripts(run):
    arguments = "main.py --device tpu --precision=3 -m --help -- x"
    code, out, err = run("import sys\nprint(__name__, *sys.argv)", f"--precision fp32 {arguments}")
    assert (code, out) == (0, f"__main__ {arguments}\n")
    assert err == "mezzo run: fp32 on cpu, with nothing to redirect or override.\n"


@pytest.mark.parametrize("target", ["job/train.py", "-m job.train"])
def test_a_script_or_module_imports_its_neighbours(run, target):
    importing = "from . import job_layers" if "-m" in target else "import job_layers"
    write(Path("job/train.py"), f"import sys\n{importing}\nprint(__name__, job_layers.x.dtype, *sys.argv[1:])")
    write(Path("job/job_layers.py"), "import torch\nx = torch.ones(1).cuda().half()")
    try:
        code, out, err = run("", f"--precision fp32 {target} --device 0")
    finally:
        for name in ("job", "job_layers", "job.job_layers"):
            sys.modules.pop(name, None)
    assert (code, out) == (0, "__main__ torch.float32 --device 0\n")
    assert f"cuda became cpu, at {Path('job/job_layers.py')}:2\n" in err


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("sys.exit(7)", 7), ("sys.exit('no')", 1), ("1 / 0", 1)])
def test_the_exit_code_is_the_scripts_and_the_summary_comes_last(run, ending, code):
    result = run(f"import sys, torch\ntorch.ones(1).cuda()\n{ending}")
    assert result.code == code
    assert summary(result.err) == ["mezzo run: the precision of the script on cpu.", "  cuda became cpu, at main.py:2"]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_traceback_shows_the_scripts_frames_and_not_mezzos(run, precision):
    source = """
        import torch
        class Net(torch.nn.Module):
            def forward(self, x):
                return torch.nn.functional.linear(x, x[:, :2].cuda())
        Net()(torch.ones(2, 3))
    """
    code, _, err = run(source, f"--precision {precision} main.py")
    frames = [line for line in err.splitlines() if line.startswith("  File ")]
    assert (code, err.count("Traceback")) == (1, 1)
    assert frames[0].endswith('main.py", line 5, in <module>')
    assert frames[-1].endswith('main.py", line 4, in forward')
    assert all("main.py" in frame or "torch" in Path(frame.split('"')[1]).parts for frame in frames)


def test_the_summary_names_each_change_and_its_lines(run):
    source = """
        import torch
        x = torch.ones(2, 2).cuda()
        scaler = torch.amp.GradScaler()
        for _ in range(3):
            with torch.autocast("cuda"):
                x.half()
            with torch.autocast("cuda", enabled=False):
                x.to("cuda")
    """
    assert summary(run(source, "--precision bf16 main.py").err) == [
        "mezzo run: bf16 on cpu.",
        "  cuda became cpu, at main.py:2, 8",
        "  the GradScaler was turned off, as bf16 needs none, at main.py:3",
        "  autocast to fp16 became bf16, at main.py:5",
        "  casts to fp16 became bf16, at main.py:6",
        "  autocast was off, so the region stayed in fp32, at main.py:7",
    ]


def test_the_summary_stays_short(run):
    err = run("import torch\n" + "torch.ones(1).cuda()\n" * 30).err
    assert summary(err)[1:] == ["  cuda became cpu, at main.py:2, 3, 4, 5 and 26 more"]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--precision bf61 main.py", "Unknown precision 'bf61'"),
        ("--device gpu7 main.py", "gpu7"),
        ("missing.py", "There is no script missing.py"),
        ("-m no_such_module", "Cannot run no_such_module"),
    ],
)
def test_wrong_usage_is_refused_before_the_script_starts(run, line, said):
    assert run("print('started')", line).refused(said)


@pytest.mark.parametrize(
    ("use", "named"),
    [
        ("torch.cuda.CUDAGraph()", "A CUDA graph"),
        ("import fused_scan_cuda", "The CUDA extension 'fused_scan_cuda'"),
        (
            "from torch.utils.cpp_extension import load; load('scan', ['scan.cu'], build_directory='.')",
            "The custom CUDA extension 'scan'",
        ),
    ],
    ids=["graph", "built", "source"],
)
def test_what_cannot_be_redirected_is_named(run, use, named):
    Path("scan.cu").touch()
    result = run(f"import torch\n{use}")
    result = result._replace(err=re.sub(r".*No CUDA runtime is found.*\n", "", result.err))  # A CUDA build logs that.
    assert result.refused(f"{named}, at main.py:2, cannot be redirected to cpu", code=1), result


def test_a_scripts_own_fallback_and_its_own_missing_imports_are_left_to_it(run):
    source = """
        import torch
        try:
            torch.cuda.CUDAGraph()
        except RuntimeError:
            print("eager")
        import no_such_module
    """
    code, out, err = run(source)
    assert (code, out) == (1, "eager\n")
    assert "ModuleNotFoundError: No module named 'no_such_module'" in err


def test_an_error_in_the_scripts_fallback_is_not_blamed_on_cuda(run):
    source = """
        try:
            import fused_scan_cuda
        except ImportError:
            open("weights.pt")
    """
    assert "FileNotFoundError" in run(source).err


def test_a_preset_that_cannot_train_is_refused(run):
    code, out, err = run(CUDA_ONLY, "--precision fp16-true main.py")
    assert (code != 0, out) == (True, "")
    assert "fp16-true" in err.splitlines()[-1]
    assert "Traceback" not in err


@pytest.mark.parametrize(
    ("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16"), ("bf16-true", "bfloat16")]
)
def test_the_doctor_finds_no_fault_in_a_healthy_cuda_only_script(mezzo_command, precision, dtype):
    code, out, err = mezzo_command(CUDA_ONLY, f"doctor --device cpu --precision {precision} main.py")
    assert (code, out) == (0, f"torch.{dtype}\n"), err
    assert "found no fault" in err
    assert "Could not examine" not in err


def test_the_doctor_raises_no_alarm_while_the_hidden_scale_settles(mezzo_command):
    code, _, err = mezzo_command(CUDA_ONLY.replace("1e-3", "20"), "doctor --device cpu --precision fp16 main.py")
    assert code == 0, err


@pytest.mark.parametrize(("flags", "code"), [("", 1), ("--precision fp16", 1), ("--precision fp32", 0)])
def test_the_doctor_examines_the_precision_that_is_asked_for(mezzo_command, flags, code):
    source = "import torch\nx = torch.full((4,), 300.0).cuda().half()\nx * x"
    result = mezzo_command(source, f"doctor --device cpu {flags} main.py")
    assert (result.code, "overflow at main.py:3" in result.err) == (code, bool(code)), result.err
