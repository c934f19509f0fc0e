"""The doctor on each device. On CUDA, autocast has other rules, and backward runs on autograd's own thread."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime
from tests.support import Call, flat, small_network
from tests.tools.doctor.support import (
    BF16,
    FP16,
    FP32,
    assert_blames,
    assert_silent,
    both_checkpoints,
    caught,
    every_context,
    every_optimizer_form,
    examine,
    write,
)


def run_on(device, context, function):
    """Call a function of no arguments. A checkpoint calls it again in backward, on the device's thread."""

    def block(x):
        function()
        return x * x

    if context.endswith("checkpoint"):
        x = torch.ones(1, device=device, requires_grad=True)
        checkpoint(block, x, use_reentrant=context != "checkpoint").backward()
    else:
        with torch.inference_mode(context == "inference_mode"):
            function()


# Faults in forward


@every_context
def test_overflow(device, context):
    def program(faulty):
        x = torch.tensor([300.0, 400.0, 1.0], device=device).to(FP16 if faulty else FP32)
        squares = x * x  # blamed
        return x * squares.mean().rsqrt()

    assert_blames(examine(run_on, device, context, lambda: program(True)), "overflow", program)
    assert_silent(run_on, device, context, lambda: program(False))


def test_overflow_of_a_matmul_under_autocast(device):
    def program(faulty):
        x = torch.full((4, 8), 100.0, device=device)
        with torch.autocast(device.type, FP16 if faulty else BF16):
            return x @ x.T  # blamed

    caught("overflow", program)


def test_underflow(device):
    def program(faulty):
        x = torch.full((16,), 2.0**-14, dtype=FP16 if faulty else BF16, device=device)
        return x * x  # blamed

    caught("underflow", program)


def test_cancellation(device):
    x = 30 + torch.randn(64, 32, device=device)

    def program(faulty):
        y = x.to(BF16 if faulty else FP32)
        square = (y * y).mean(-1)
        mean = y.mean(-1)
        return square - mean * mean  # blamed

    caught("cancellation", program)


def test_a_dtype_mismatch_that_began_on_the_host(device):
    def program(faulty):
        layer = nn.Linear(4, 4).to(device, BF16)
        state = torch.zeros(2, 4, dtype=FP32 if faulty else BF16)  # blamed
        return layer(state.to(device).tanh())  # shown

    caught("dtype-mismatch", program, RuntimeError)


@pytest.mark.parametrize("size", [1000, 2**17 + 256], ids=["whole", "sampled"])
def test_positions_that_were_rounded_on_the_host(device, size):
    def program(faulty):
        positions = torch.arange(size).to(BF16 if faulty else FP32)  # blamed
        return positions.to(device).float().sin()  # shown

    caught("lossy-index", program)


def test_lossy_accumulation(device):
    def program(faulty):
        total = torch.zeros((), dtype=BF16 if faulty else FP32, device=device)  # shown
        for _ in range(400):
            total += 1  # blamed

    caught("lossy-accumulation", program)


def test_lossy_sampling(device):
    def program(faulty):
        draws = torch.rand(50_000, dtype=BF16 if faulty else FP32, device=device)  # blamed
        return draws < 1e-4  # shown

    caught("lossy-sampling", program)


def test_a_region_for_the_wrong_device(cuda):
    def program(faulty):
        x = torch.ones(4, 4, device=cuda)
        with torch.autocast("cpu" if faulty else "cuda", BF16):  # blamed
            return x @ x  # shown

    caught("autocast-misuse", program)


# Faults in backward


def test_a_gradient_is_blamed_on_its_forward_line(device):
    def program(faulty):
        x = torch.full((4,), 2.0**-10, dtype=FP16 if faulty else BF16, device=device, requires_grad=True)
        y = x * 512  # blamed
        (y * 256).sum().backward()

    assert caught("overflow", program).startswith("In backward")


CHECKPOINTED = """
    import sys
    import torch
    from torch.utils.checkpoint import checkpoint

    def block(x):
        y = x * 512  # blamed
        return y * 256

    x = torch.full((4,), 2.0**-10, dtype=torch.float16, device=sys.argv[1], requires_grad=True)
    for _ in range(4):
        x = x + 0
    checkpoint(block, x, use_reentrant=sys.argv[2] == "True").sum().backward()
"""


@both_checkpoints
def test_the_command_blames_a_gradient_inside_a_checkpoint(device, reentrant, tmp_path):
    """In a new process, where each thread numbers its autograd nodes from zero, so that the numbers collide."""
    script = write(tmp_path / "train.py", CHECKPOINTED)
    command = ["doctor", "--json", "report.json", script, str(device), str(reentrant)]
    done = subprocess.run([sys.executable, "-m", "mezzo", *command], cwd=tmp_path, capture_output=True, text=True)
    first = json.loads((tmp_path / "report.json").read_text())["findings"][0]
    assert (done.returncode, first["kind"]) == (1, "overflow"), done.stderr
    assert script.read_text().splitlines()[first["line"] - 1].endswith("# blamed"), done.stderr


def test_backward_inside_a_region(device):
    def program(faulty):
        x = torch.randn(4, 4, device=device, requires_grad=True)
        loss = (x @ x).sum()  # shown
        with torch.autocast(device.type, BF16, enabled=faulty):
            loss.backward()  # blamed

    caught("autocast-misuse", program)


def test_a_custom_backward_that_loses_autocast(device):
    def program(faulty):
        class Linear(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weight):
                ctx.save_for_backward(weight)
                return x @ weight

            @staticmethod
            def backward(ctx, grad):
                with contextlib.nullcontext() if faulty else torch.autocast(device.type, BF16):
                    return grad @ ctx.saved_tensors[0].T, None  # blamed

        x = torch.randn(4, 4, device=device, requires_grad=True)
        with torch.autocast(device.type, BF16):
            y = Linear.apply(x, torch.randn(4, 4, device=device))
        y.float().sum().backward()

    caught("autocast-misuse", program, RuntimeError)


# Faults in the optimiser


@every_optimizer_form
def test_lost_updates(device, form):
    def program(faulty):
        weights = [nn.Parameter(torch.ones(8, dtype=BF16 if faulty else FP32, device=device)) for _ in range(2)]
        optimizer = torch.optim.AdamW(weights, lr=1e-4, weight_decay=0, **form)
        for _ in range(8):
            for weight in weights:
                weight.grad = torch.ones_like(weight)
            optimizer.step()  # blamed

    caught("lost-update", program)


def scaled_gradient(device, **form):
    """An optimiser whose one weight holds a scaled gradient, and its scaler."""
    weight = nn.Parameter(torch.ones(8, device=device))
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    scaler.scale(weight.half().float().square().sum()).backward()
    return torch.optim.SGD([weight], lr=0.01, **form), scaler


@every_optimizer_form
def test_a_step_that_bypasses_the_scaler(device, form):
    def program(faulty):
        optimizer, scaler = scaled_gradient(device, **form)
        optimizer.step() if faulty else scaler.step(optimizer)  # blamed

    assert "still carry the scale of 1024" in caught("scaler-misuse", program)


def test_clipping_before_unscaling(device):
    def program(faulty):
        optimizer, scaler = scaled_gradient(device)
        if not faulty:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)  # blamed
        scaler.step(optimizer)  # shown

    caught("scaler-misuse", program)


def test_a_second_loss_that_is_not_scaled(device):
    def program(faulty):
        optimizer, scaler = scaled_gradient(device)
        loss = optimizer.param_groups[0]["params"][0].half().float().sum()
        (loss if faulty else scaler.scale(loss)).backward()  # blamed
        scaler.step(optimizer)

    assert "unscaled loss" in caught("scaler-misuse", program)


# No fault


def train(device, dtype, reentrant):
    """A healthy loop, which returns its weights. With `reentrant` as None it has no checkpoint."""
    torch.manual_seed(0)
    embed = nn.Embedding(32, 16)
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    head = nn.Linear(16, 32)
    model = nn.ModuleList([embed, block, head]).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler(device.type, enabled=dtype is FP16)
    for _ in range(4):
        tokens = torch.randint(32, (4, 9)).to(device)
        with torch.autocast(device.type, dtype):
            x = embed(tokens[:, :-1])
            x = block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            loss = F.cross_entropy(head(x).flatten(0, 1), tokens[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return flat(model.parameters())


@pytest.mark.parametrize("dtype", [FP16, BF16], ids=["fp16", "bf16"])
def test_a_healthy_loop_gives_no_alarm_and_the_same_weights(device, dtype):
    watched = []
    assert_silent(lambda: watched.append(train(device, dtype, None)))
    torch.testing.assert_close(watched[0], train(device, dtype, None))


@both_checkpoints
def test_a_healthy_loop_with_checkpoints_gives_no_alarm(device, reentrant):
    assert_silent(train, device, FP16, reentrant)


@both_checkpoints
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("precision", [None, "fp32", "bf16", "fp16"])
def test_the_regions_that_nested_checkpoints_restore_give_no_alarm(device, precision, reentrant):
    def forward(self, x):
        def block(x):
            with torch.autocast(device.type, enabled=False):
                x = x.float() @ torch.eye(8, device=device)
            return checkpoint(self.layers, x, use_reentrant=reentrant)

        return checkpoint(block, x, use_reentrant=reentrant)

    def program():
        model = Call(forward, layers=small_network()).to(device)
        region = torch.autocast(device.type, BF16) if precision is None else contextlib.nullcontext()
        model = model if precision is None else Runtime(precision, device).prepare(model)
        with region:
            loss = model(torch.randn(4, 8, device=device, requires_grad=True)).float().square().mean()
        loss.backward()

    assert_silent(program)
