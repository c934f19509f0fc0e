import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from mezzo import MezzoError, Policy, Runtime, plan
from tests.support import cpu_runtime, pretend_native, small_network


@pytest.mark.parametrize(("native", "choice"), [((), "fp32"), (("fp16",), "fp16"), (("fp16", "bf16"), "bf16")])
def test_auto_picks_the_fastest_native_preset(monkeypatch, native, choice):
    pretend_native(monkeypatch, *native)
    rt = cpu_runtime("auto", keep_fp32=("head",))
    assert rt.policy == Policy.parse(choice).replace(keep_fp32=("head",))
    assert f"{choice} is the fastest that this device runs natively" in str(rt)


def test_an_emulated_format_is_announced_once(monkeypatch, caplog):
    pretend_native(monkeypatch)
    plan._say_once.cache_clear()
    runtimes = [cpu_runtime(name) for name in ("bf16", "bf16", "fp32")]
    assert len(caplog.messages) == 1
    assert "no native bf16" in caplog.text
    assert "no native bf16" in str(runtimes[0])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda:99"}, "not available on this machine.*cpu"),
        ({"device": "gpu"}, "Unknown device 'gpu'.*cpu"),
        ({"strategy": "singel"}, "Did you mean 'single'"),
    ],
)
def test_what_cannot_run_is_refused(settings, message):
    with pytest.raises(MezzoError, match=message):
        Runtime(**settings)


def test_several_processes_do_not_train_apart_unasked(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(MezzoError, match="Start the processes with torchrun"):
        Runtime()
    assert Runtime(device="cpu", strategy="single").device == torch.device("cpu")


def test_prepare_returns_the_same_objects_in_order():
    first, second = small_network(), small_network()
    optimizers = [torch.optim.SGD(model.parameters()) for model in (first, second)]
    rt = cpu_runtime("bf16")
    assert rt.prepare(first) is first
    assert rt.prepare(first, second, optimizers) == (first, second, optimizers)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: range(3), "got range"),
        (lambda: nn.Linear(2, 2, device="meta"), "weight is on the meta device"),
    ],
)
def test_prepare_refuses_by_name(make, message):
    with pytest.raises(MezzoError, match=message):
        cpu_runtime("bf16").prepare(make())


def test_the_mean_over_one_process_is_the_value_in_fp32():
    rt = cpu_runtime("bf16")
    for value in (torch.tensor(2.5, dtype=torch.bfloat16, requires_grad=True), 2.5):
        mean = rt.mean(value, weight=3)
        assert (mean.item(), mean.dtype, mean.requires_grad) == (2.5, torch.float32, False)


def test_a_capped_cpu_picks_fp32_and_nothing_heavy_is_imported():
    code = (
        "import sys, mezzo; assert 'torch' not in sys.modules;"
        "import torch; rt = mezzo.Runtime(device='cpu'); rt.prepare(torch.nn.Linear(2, 2))(torch.ones(2));"
        "print(rt.policy, *{'numba', 'transformers', 'diffusers', 'torch._dynamo'} & sys.modules.keys())"
    )
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    arm_unit = torch.cpu.get_capabilities().get("bf16")
    assert done.stdout.split() == ["bf16" if arm_unit else "fp32"], done.stderr
