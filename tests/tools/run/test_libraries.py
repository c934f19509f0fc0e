"""Trainers that were set up for a GPU, and idioms from them and from research code."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.tools.run.support import BF16, FP16, FP32, launched

TRANSFORMERS = """
    import sys
    import torch
    from transformers import Trainer, TrainingArguments

    class Regression(torch.nn.Linear):
        def forward(self, x, labels):
            dtypes.add((y := super().forward(x)).dtype)
            return {"loss": torch.nn.functional.mse_loss(y, labels)}

    dtypes, model = set(), Regression(4, 1).cuda()
    rows = [{"x": x, "labels": x[:1]} for x in torch.randn(16, 4)]
    arguments = TrainingArguments(
        "out", max_steps=20, learning_rate=0.1, save_steps=18, report_to=[], fp16="fp16" in sys.argv
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    trainer.train(resume_from_checkpoint="out/checkpoint-18")
    print("\\n", arguments.device.type, *dtypes, trainer.evaluate()["eval_loss"] < before / 4)
"""
FABRIC = """
    import sys
    import torch
    from lightning_fabric import Fabric

    fabric = Fabric(accelerator="cuda", devices=1, precision=sys.argv[1])
    with fabric.init_module():
        layer = torch.nn.Linear(4, 1)
    dtypes, losses = set(), []
    layer.register_forward_hook(lambda layer, x, y: dtypes.add(y.dtype))
    model, optimizer = fabric.setup(layer, torch.optim.SGD(layer.parameters(), 0.2))
    for x in fabric.setup_dataloaders(torch.utils.data.DataLoader(torch.randn(16, 4).repeat(20, 1), 16)):
        optimizer.zero_grad()
        fabric.backward(loss := torch.nn.functional.mse_loss(model(x), x[:, :1]))
        optimizer.step()
        losses.append(loss.item())
    print(fabric.device.type, *dtypes, losses[-1] < losses[0] / 4)
"""


@pytest.fixture
def fresh_transformers():
    """It remembers whether there is a GPU, and must not carry one test's answer into another."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer  # noqa: F401  So that no name in it is bound to a stand-in for good.
    from transformers.utils import import_utils

    def forget():
        AcceleratorState._reset_state(reset_partial_state=True)
        for function in vars(import_utils).values():
            getattr(function, "cache_clear", lambda: None)()

    forget()
    with mock.patch.dict(os.environ):
        yield
    forget()


@pytest.mark.usefixtures("fresh_transformers")
def test_an_accelerator_takes_the_model_of_the_scripts_own_runtime(mezzo_command):
    script = """
    import accelerate, mezzo, torch
    accelerator = accelerate.Accelerator()
    model = accelerator.prepare(mezzo.Runtime("bf16-true", accelerator.device).prepare(torch.nn.Linear(2, 2)))
    print(accelerator.device.type, model.weight.dtype)
    """
    code, out, err = mezzo_command(script, "run --device cpu main.py")
    assert (code, out.split()) == (0, ["cuda", "torch.bfloat16"]), err


@pytest.mark.usefixtures("fresh_transformers")
@pytest.mark.parametrize(
    ("own", "precision", "dtype"),
    [("fp16", "fp32", FP32), ("fp16", "bf16", BF16), ("fp16", "fp16", FP16), ("none", "fp16", FP16)],
)
def test_transformers_trainer_learns_and_resumes_in_the_precision_asked_for(mezzo_command, own, precision, dtype):
    code, out, err = mezzo_command(TRANSFORMERS, f"run --device cpu --precision {precision} main.py {own}")
    assert (code, out.split()[-3:]) == (0, ["cuda", str(dtype), "True"]), err


@pytest.mark.parametrize("own", ["16-mixed", "bf16-true", "32-true"])
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", FP32), ("bf16", BF16), ("fp16", FP16)])
def test_fabric_learns_in_the_precision_asked_for(mezzo_command, own, precision, dtype):
    import lightning_fabric  # noqa: F401  So that no name in it is bound to a stand-in for good.

    code, out, err = mezzo_command(FABRIC, f"run --device cpu --precision {precision} main.py {own}")
    assert (code, out.split()) == (0, ["cuda", str(dtype), "True"]), err


def test_what_stands_in_for_a_class_is_a_class():
    classes = [name for name, value in vars(torch.cuda).items() if isinstance(value, type)]
    with launched():
        assert [name for name in classes if not isinstance(getattr(torch.cuda, name), type)] == []
        assert not isinstance(0, torch.cuda.CUDAGraph | None)


def test_a_stand_in_is_found_in_its_submodule_too():
    with launched():
        state = torch.cuda.random.get_rng_state_all()
        first = torch.rand(3, device="cuda")
        torch.cuda.random.set_rng_state_all(state)
        assert torch.equal(torch.rand(3, device="cuda"), first)
        assert torch.cuda.streams.Event is torch.cuda.Event
        assert torch.accelerator.memory.get_memory_info() == torch.cuda.memory.mem_get_info()


@pytest.mark.parametrize(("listed", "count"), [("", 1), ("3", 1), ("0,1", 2)])
def test_there_are_as_many_gpus_as_the_user_lists(monkeypatch, listed, count):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listed)
    with launched():
        assert torch.cuda.device_count() == count


def test_synchronised_batch_norm_in_a_group_of_one_is_batch_norm():
    plain, x = nn.BatchNorm1d(3), torch.randn(8, 3)
    with launched():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        try:
            synchronised = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(plain)).cuda()
            assert torch.equal(synchronised(x.cuda()), plain(x))
        finally:
            dist.destroy_process_group()
    assert torch.equal(synchronised.running_var, plain.running_var)


@pytest.mark.parametrize(
    "check",
    [
        "assert x.is_cuda and not x.requires_grad",
        "assert x.ndim != 2 and x.device.type == 'cuda'",
        "assert x.device == torch.device('cuda:0')",
        "assert x.to('cuda').device == torch.ones(1).device",
        "assert isinstance(x, torch.cuda.FloatTensor)",
        "assert not x.cpu().is_cuda",
        "if x.ndim == 2 or not x.is_cuda: raise ValueError",
        "if not x.ndim or x.cpu().is_cuda: raise ValueError",
    ],
)
def test_a_check_about_cuda_is_judged_by_its_own_clause(mezzo_command, check):
    code, _, err = mezzo_command(f"import torch\nx = torch.ones(1).cuda()\n{check}", "run --device cpu main.py")
    assert code == 0, err


class Checking(nn.Linear):
    def forward(self, x, check):
        names = {"torch": torch, "wanted": FP32, "x": x, "y": super().forward(x)}
        try:
            exec(f"assert {check}", names)  # With no source to read, as in a model that was pickled with its code.
        except AssertionError:
            return False
        return True


@pytest.mark.parametrize(
    ("check", "passes"),
    [
        ("y.dtype == wanted", True),
        ("wanted == y.dtype and y.ndim == 1", True),
        ("y is None or y.dtype == x.dtype", True),
        ("y.dtype in [torch.float16, torch.float32]", True),
        ("y.dtype not in [torch.float16, torch.float32]", True),
        ("x.to(y.dtype).dtype == y.dtype", True),
        ("y.dtype == wanted and y.ndim == 2", False),
        ("x.dtype == torch.bfloat16", False),
        ("y.dtype == torch.int64", False),
        ("y.long().dtype == wanted", False),
    ],
)
def test_a_models_assertion_of_an_overridden_dtype_is_let_pass(check, passes):
    with launched("bf16"):
        assert Checking(2, 2)(torch.ones(2), check) is passes


def test_an_assertion_of_a_dtype_stands_when_no_precision_is_asked_for():
    with launched():
        assert not Checking(2, 2)(torch.ones(2), "y.dtype == torch.float16")
