import inspect
import subprocess
import sys
import threading

import pytest
import torch
from torch.optim import optimizer

from mezzo.tools.run.table import Launch
from tests.support import small_network
from tests.tools.run.support import FP16, FP32, launched, matmul_dtype, train


def attributes(table):
    return [type(patch.owner) if patch.name == "__class__" else vars(patch.owner).get(patch.name) for patch in table]


def switches():
    return {
        "autocast": [(torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in ("cpu", "cuda")],
        "cache": torch.is_autocast_cache_enabled(),
        "modes": torch._C._len_torch_function_stack(),
        "hooks": (len(optimizer._global_optimizer_pre_hooks), len(optimizer._global_optimizer_post_hooks)),
        "matmul": (torch.backends.mkldnn.matmul.fp32_precision, torch.backends.cuda.matmul.fp32_precision),
        "cuda": torch.cuda.is_available(),
    }


@pytest.mark.parametrize("precision", [None, "tf32", "fp16", "bf16-true"])
def test_every_patch_is_undone_after_a_crash(precision):
    launch = Launch("cpu", precision)
    table = launch.table()
    before = attributes(table), switches()

    def script():
        assert all(now is not then for now, then in zip(attributes(table), before[0], strict=True))
        model = small_network().cuda()
        train(model, torch.optim.AdamW(model.parameters()), [0])
        torch.autocast("cuda", torch.bfloat16).__enter__()  # Scripts enter one at the top, and never leave it.
        raise KeyError

    try:
        with pytest.raises(KeyError), launch.applied():
            script()
    finally:
        torch.autocast_decrement_nesting()
    assert (attributes(table), switches()) == before
    assert (matmul_dtype(), torch.ones(1).half().dtype) == (FP32, FP16)


def test_importing_mezzo_and_making_a_launch_patch_nothing():
    for patch in Launch("cpu", "fp16").table():
        value = getattr(patch.owner, patch.name)
        file = value.__code__.co_filename if inspect.isfunction(value) else ""
        assert not file.endswith("patches.py"), patch
        assert not type(value).__module__.startswith("mezzo.tools"), patch
    assert torch._C._len_torch_function_stack() == 0
    assert type(torch.cuda) is type(inspect)


def test_a_thread_that_outlives_the_run_is_no_longer_overridden():
    ended, seen = threading.Event(), []
    with launched("fp32"):
        thread = threading.Thread(target=lambda: seen.append(ended.wait(10) and torch.ones(1).half().dtype))
        thread.start()
    ended.set()
    thread.join()
    assert seen == [FP16]


def test_a_python_script_that_is_started_runs_under_mezzo_and_no_other_program_does(monkeypatch):
    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda process, args: started.append(args))
    with launched("bf16"):
        subprocess.Popen([sys.executable, "-u", "rank.py", "--device", "1"])
        subprocess.Popen(["git", "log", "rank.py"])
    flags = ["-m", "mezzo", "run", "--device=cpu", "--precision=bf16"]
    assert started == [[sys.executable, "-u", *flags, "rank.py", "--device", "1"], ["git", "log", "rank.py"]]
