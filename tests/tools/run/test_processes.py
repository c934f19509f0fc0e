"""The only tests here that start interpreters, so each checks all that needs one."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support import relative_error
from tests.tools.doctor.support import write

ALONE = """
    import atexit, signal, sys, torch

    class Data:
        def __len__(self):
            return 1

        def __getitem__(self, index):
            return torch.ones(1).cuda().half()

    def stop(number, frame):
        print("signal", number)
        sys.exit(7)

    if __name__ == "__main__":
        atexit.register(lambda: print("exit", torch.ones(1).cuda().half().dtype, file=sys.stderr))
        signal.signal(signal.SIGTERM, stop)
        print(input())
        [batch] = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="spawn", pin_memory=True)
        print(batch.dtype)
        signal.raise_signal(signal.SIGTERM)
"""

RANKS = """
    import os, torch
    import torch.distributed as dist
    from torch import nn

    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    model, x, target = torch.load("start.pt", map_location=f"cuda:{rank}", weights_only=False)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(model).to(rank)
    parallel = nn.parallel.DistributedDataParallel(model, device_ids=[rank], output_device=rank)
    optimizer, seen = torch.optim.SGD(model.parameters(), 1e7), []
    model[0].register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    for factor in (100 if rank else 1e-7, 1e-7):  # The first overflows on one rank, and both must skip it.
        optimizer.zero_grad()
        y = parallel(x.chunk(2)[rank])
        (nn.functional.mse_loss(y.float(), target.chunk(2)[rank]) * factor).backward()
        optimizer.step()
    dist.barrier(device_ids=[rank])
    whole, parts = torch.arange(4.0).cuda() * (1 + 2 * rank), torch.empty(2, 2).cuda()
    first = dist.reduce_scatter_tensor(parts[0], whole, dist.ReduceOp.AVG, async_op=True).get_future()
    second = dist.reduce_scatter(parts[1], list(whole.chunk(2)), async_op=True).get_future()
    assert first.then(lambda done: done.value()[0].tolist()).wait() == [4 * rank, 4 * rank + 2]
    assert second.wait()[0].tolist() == [8 * rank, 8 * rank + 4]
    torch.save([seen[0], model.state_dict()], f"{rank}.pt")
    dist.destroy_process_group()
"""


def python(*arguments, folder, typed=None):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, text=True, **pipes) as process:
        try:
            out, err = process.communicate(typed, timeout=120)
        finally:
            process.terminate()
    return process.returncode, out, err


def test_input_signals_exit_handlers_and_spawned_workers_are_the_scripts(tmp_path):
    write(tmp_path / "main.py", ALONE)
    command = ("-m", "mezzo", "run", "--device", "cpu", "--precision", "fp32", "main.py")
    code, out, err = python(*command, folder=tmp_path, typed="typed\n")
    assert (code, out) == (7, "typed\ntorch.float32\nsignal 15\n"), err
    assert err.startswith("exit torch.float32\nmezzo run: fp32 on cpu.\n")
    assert err.count("mezzo run:") == 1


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_nccl_ranks_in_fp16_take_the_step_of_one_process_in_fp32(tmp_path):
    model = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
    x, target = torch.randn(16, 8) + torch.arange(16.0)[:, None] / 4, torch.randn(16, 4)
    torch.save([model, x, target], tmp_path / "start.pt")
    write(tmp_path / "main.py", RANKS)
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2")
    command = ("-m", "mezzo", "run", "--device", "cpu", "--precision", "fp16", "main.py")
    code, _, err = python(*torchrun, *command, folder=tmp_path)
    assert code == 0, err
    assert "nccl became gloo, at main.py:7" in err

    before = {name: value.clone() for name, value in model.state_dict().items()}
    model(x)
    nn.functional.mse_loss(model(x), target).backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    (dtype, first), (_, second) = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert dtype is torch.float16
    for name, expected in model.state_dict().items():
        assert torch.equal(first[name], second[name]), name
        assert relative_error(first[name] - before[name], expected - before[name]) < 0.01, name
