"""Process groups and their wrappers on a device that NCCL does not serve."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mezzo._torch.modules import BATCH_NORM
from mezzo._torch.patch_points import sync_batch_norm_check
from mezzo.distributed.joining import pause_at_exit
from mezzo.tools.run.state import Run
from mezzo.tools.script.patches import Patch, around, with_arguments

_REDUCE_SCATTERS = ("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single")


def patches(run: Run) -> list[Patch]:
    if not dist.is_available():
        return []
    return [around(dist, "init_process_group", _start_group), *(_redirections(run) if run.redirects else ())]


def _start_group(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    pause_at_exit()  # Each collective holds the run's function mode, which is a Python object.
    original(*args, **kwargs)


def _redirections(run: Run) -> list[Patch]:
    def backend(name: Any) -> Any:
        if name is not None and "nccl" in str(name).lower():
            run.changes.note("nccl became gloo")
        return "gloo" if name is None or "nccl" in str(name).lower() else name

    def nothing(_: object) -> None:
        return None

    parallel = nn.parallel.DistributedDataParallel
    return [
        with_arguments(dist, "init_process_group", backend=backend, device_id=nothing, pg_options=nothing),
        with_arguments(dist, "new_group", backend=backend, device_id=nothing, pg_options=nothing),
        with_arguments(dist, "barrier", device_ids=nothing),
        *(around(dist, name, _with_future) for name in _REDUCE_SCATTERS if hasattr(dist, name)),
        around(dist, "is_nccl_available", lambda original: True),
        with_arguments(parallel, "__init__", device_ids=nothing, output_device=nothing),
        with_arguments(
            dist.device_mesh.DeviceMesh,
            "__init__",
            device_type=lambda kind: run.device.type if kind == "cuda" else kind,
        ),
        around(*sync_batch_norm_check(), lambda original, *args: None),
        around(nn.SyncBatchNorm, "forward", _synchronised_norm),
    ]


def _with_future(original: Callable[..., Any], /, output: Tensor, *args: Any, **kwargs: Any) -> Any:
    work = original(output, *args, **kwargs)
    return None if work is None else _ReduceScatter(work, output)


class _ReduceScatter:
    """Gloo's work has no future for this collective, and writes its output only when it is waited for."""

    def __init__(self, work: Any, output: Tensor) -> None:
        self._work = work
        self._output = output
        self._is_done = False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._is_done:
            self._work.wait(*args, **kwargs)
            self._is_done = True
        return True

    def is_completed(self) -> bool:
        return self.wait()

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._output]

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


def _synchronised_norm(original: Callable[..., Tensor], norm: nn.SyncBatchNorm, x: Tensor) -> Tensor:
    """Batch norm over every rank's batch, from plain ops. PyTorch's own has kernels only for GPUs."""
    if not (norm.training and dist.is_initialized()):
        return original(norm, x)
    if dist.get_world_size(norm.process_group) <= 1:  # PyTorch's own refuses a CPU even then.
        return BATCH_NORM.forward(norm, x)
    from torch.distributed.nn.functional import all_reduce

    group = norm.process_group or dist.group.WORLD
    wide = x.float()
    others = [0, *range(2, x.ndim)]
    shape = [1, -1, *[1] * (x.ndim - 2)]
    sums = all_reduce(torch.cat([wide.sum(others), wide.new_tensor([x.numel() / x.shape[1]])]), group=group)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    # A second pass, since the mean of squares minus the squared mean cancels.
    centred = wide - mean.view(shape)
    variance = all_reduce(centred.square().sum(others), group=group) / count
    if norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None:
        with torch.no_grad():
            rate = 1 / float(norm.num_batches_tracked.add_(1))
            rate = rate if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), rate)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var.dtype), rate)
    result: Tensor = centred * (variance + norm.eps).rsqrt().view(shape)
    if norm.affine:
        result = result * norm.weight.view(shape) + norm.bias.view(shape)
    return result.to(x.dtype)
