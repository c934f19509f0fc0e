"""What the other tests take on trust. All but the counts of kernels should hold on a real CUDA device too."""

import copy
import inspect
import io
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.pretend_cuda.counters import kernels, waits
from tests.support import flat, relative_error

WAITS = {
    "item": (1, lambda x: x.sum().item()),
    "branch": (1, lambda x: bool(x.any())),
    "download": (1, lambda x: x.cpu()),
    "upload": (1, lambda x: torch.tensor([1.0, 2.0], device=x.device)),
    "mask": (1, lambda x: x[x > 0]),
    "synchronize": (1, lambda x: torch.cuda.synchronize()),
    "arithmetic": (0, lambda x: x.sum() * torch.tensor(2.0)),
    "positions": (0, lambda x: x[x.argsort()]),
    "masked fill": (0, lambda x: x.__setitem__(x > 0, 0)),
    "pinned upload": (0, lambda x: torch.ones(2).pin_memory().to(x.device, non_blocking=True)),
}
MIXED = {
    "sum": lambda x: x + torch.ones(4),
    "list": lambda x: torch.cat([x, torch.ones(4)]),
    "foreach": lambda x: torch._foreach_add([x], [torch.ones(4)]),
    "into a host scalar": lambda x: torch.tensor(1.0).add_(x.sum()),
    "host indexed from the device": lambda x: torch.ones(4)[x.long()],
    "generator": lambda x: x.normal_(generator=torch.Generator()),
}


@pytest.mark.parametrize("form", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_training_gives_the_cpus_weights(cuda, form):
    original = nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.GroupNorm(2, 4), nn.Linear(6, 3)).double()
    x = torch.randn(5, 2, 8, dtype=torch.float64)

    def train(device):
        model = copy.deepcopy(original).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **form)
        for _ in range(3):
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
        return flat(model.parameters())

    weights = train(cuda)
    assert weights.device == cuda
    assert relative_error(weights.cpu(), train("cpu")) < 1e-5


def test_autocast_follows_cudas_rules(cuda):
    x = torch.randn(4, 4, device=cuda, requires_grad=True)
    with torch.autocast("cuda", torch.float16):
        scores = x @ x
        # The CPU's autocast would leave both in fp16.
        assert scores.exp().dtype == torch.float32
        probabilities = scores.softmax(-1)
    assert (scores.dtype, probabilities.dtype) == (torch.float16, torch.float32)

    (gradient,) = torch.autograd.grad(probabilities[:, 0].sum(), scores)
    exact = scores.detach().cpu().double().requires_grad_()
    exact.softmax(-1)[:, 0].sum().backward()
    assert relative_error(gradient.cpu(), exact.grad) < 2**-10


def test_only_the_devices_backward_runs_on_another_thread(device):
    threads = []
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda grad: threads.append(threading.get_ident()))
    x.sum().backward()
    assert (threads == [threading.get_ident()]) == (device.type == "cpu")


@pytest.mark.parametrize("name", MIXED)
def test_two_devices_do_not_mix(cuda, name):
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](torch.ones(4, device=cuda))


def test_a_write_shows_in_views_and_in_the_version(cuda):
    x = torch.zeros(4, device=cuda)
    half = x[2:]
    torch._foreach_add_([half], 1)
    assert x.tolist() == [0, 0, 1, 1]
    assert x._version == 1

    grown = torch.empty(0, device=cuda)
    assert torch.add(x, 1, out=grown) is grown
    assert grown.tolist() == [1, 1, 2, 2]


def test_a_storage_is_copied_saved_and_resized(cuda):
    x = torch.arange(4.0, device=cuda)
    file = io.BytesIO()
    torch.save(x, file)
    copies = [copy.deepcopy(x), torch.load(io.BytesIO(file.getvalue()))]
    assert x.untyped_storage().resize_(0).nbytes() == 0
    for each in copies:
        assert (each.device, each.tolist()) == (cuda, [0, 1, 2, 3])


def test_it_has_a_random_stream_of_its_own(cuda):
    def draw(device):
        return F.dropout(torch.rand(64, device=device)).tolist()

    torch.manual_seed(1)
    host_state = torch.get_rng_state()
    first = draw(cuda)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert first != draw("cpu")

    state = torch.cuda.get_rng_state()
    second = draw(cuda)
    torch.cuda.set_rng_state(state)
    assert draw(cuda) == second != first
    torch.manual_seed(1)
    assert draw(cuda) == first


@pytest.mark.parametrize("name", WAITS)
def test_waits_are_counted(cuda, name):
    expected, action = WAITS[name]
    x = torch.randn(4, device=cuda)
    with waits() as places:
        action(x)
    assert places == [f"{__file__}:{inspect.getsourcelines(action)[1]}"] * expected


def test_waits_in_backward_are_counted(cuda):
    x = torch.randn(4, device=cuda, requires_grad=True)
    x.register_hook(lambda grad: grad / grad.max().item())
    loss = x[x > 0].sum()
    with waits() as places:
        loss.backward()
    assert len(places) == 2


def test_kernels_are_counted(cuda):
    x = torch.ones(4, 4, device=cuda)
    y = x.clone()
    narrow = x.bfloat16()
    with kernels() as launched:
        torch.empty_like(x.T @ x.view(4, 4))
        torch._foreach_add_([x, y], 1)
        torch._foreach_mul_([x, narrow], 2)  # Mixed dtypes take a kernel each.
        torch.ones(4).exp()
    assert launched == {"mm": 1, "_foreach_add_": 1, "mul": 2}


def test_a_child_process_has_the_device(cuda, tmp_path):
    script = "import sys; assert 'torch' not in sys.modules; import torch; print(torch.ones(1).cuda().device)"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == f"{cuda}\n"


def test_a_matmul_of_16_bit_operands_can_write_fp32(cuda):
    x = torch.ones(1, 257, dtype=torch.bfloat16, device=cuda)
    total = torch.mm(x, x.T, out_dtype=torch.float32)
    torch.addmm(total, x, x.T, alpha=2, out_dtype=torch.float32, out=total)
    assert total.item() == 3 * 257
