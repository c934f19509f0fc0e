"""`mezzo.predict_memory`: from its arguments to a table with a row for each precision."""

import dataclasses
import numbers
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from mezzo._torch.compiler import never_traced
from mezzo.distributed.joining import Strategy
from mezzo.errors import UsageError
from mezzo.policy import PRESETS, Policy
from mezzo.runtime import Runtime
from mezzo.tools.memory.cuda_routes import taking_cuda_routes
from mezzo.tools.memory.dry_run import dry_running
from mezzo.tools.memory.placeholders import CPU
from mezzo.tools.memory.simulation import Footprint, Simulation, Workload
from mezzo.tools.memory.sizes import format_size, format_table, parse_size
from mezzo.training import random_state
from mezzo.training.arguments import as_list, check_release

Precision = str | os.PathLike[str] | torch.dtype | Policy

_COLUMNS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer_state": "optimiser",
    "ema": "average",
    "cast_copies": "cast copies",
    "activations": "activations",
    "messages": "messages",
    "peak": "peak",
}
_OPTIONAL = ("ema", "messages")


class Prediction(Mapping[str, Footprint]):
    """Maps each precision's name to its `Footprint`, and prints as a table.

    A preset that refuses the job has no entry, and its row in the table gives the reason.

    Example:
        >>> model = torch.nn.Linear(256, 256, bias=False)
        >>> prediction = mezzo.predict_memory(model, lambda m, size: m(torch.ones(size, 256)).sum(), precision="fp32")
        >>> list(prediction)
        ['fp32']
    """

    def __init__(self, title: str, rows: Mapping[str, Footprint | str], budget: int | None, for_cuda: bool) -> None:
        self._title = title
        self._rows = rows
        self._budget = budget
        self._for_cuda = for_cuda
        self._footprints = {name: row for name, row in rows.items() if isinstance(row, Footprint)}

    def __getitem__(self, name: str) -> Footprint:
        return self._footprints[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._footprints)

    def __len__(self) -> int:
        return len(self._footprints)

    def __repr__(self) -> str:
        fields = [
            field for field in _COLUMNS if field not in _OPTIONAL or any(getattr(r, field) for r in self.values())
        ]
        headings = [_COLUMNS[field] for field in fields]
        if self._budget is not None:
            headings.append(f"batch in {format_size(self._budget)}")
        rows = [("precision", headings, "")]
        for name, found in self._rows.items():
            if isinstance(found, str):
                rows.append((name, [], found))
                continue
            cells = [_cell(getattr(found, field)) for field in fields]
            if self._budget is not None:
                cells.append(str(found.largest_batch or "none"))
            rows.append((name, cells, "" if found.trains else "inference"))
        caveat = (
            "Tensors only, on CUDA's routes. Leave room for the allocator, the kernels' workspaces and the context."
            if self._for_cuda
            else "Tensors only, on this CPU's routes. Leave room for the allocator and the libraries."
        )
        return "\n".join([self._title, *format_table(rows), caveat])


def _cell(size: int) -> str:
    return format_size(size) if size else "-"


@never_traced
def predict_memory(
    model: nn.Module | Callable[[], nn.Module],
    loss: Callable[[Any, int], Any],
    *,
    batch_size: int = 1,
    optimizer: Callable[[Iterator[nn.Parameter]], Optimizer | Sequence[Optimizer]] | None = torch.optim.AdamW,
    precision: Precision | Sequence[Precision] | None = None,
    device: str | torch.device = "auto",
    accumulate: int = 1,
    release_gradients: bool = False,
    clip_norm: float | None = None,
    logits: bool | None = None,
    ema: bool = False,
    fit: str | float | None = None,
    strategy: str = "auto",
    ranks: int = 1,
) -> Prediction:
    """Predict a training step's memory in each precision, without allocating it.

    Args:
        model: A module, real or on the meta device, or a function that builds one. It is not changed.
        loss: `loss(model, batch_size)` makes a batch on the CPU and returns its loss. It must call the model that it
            is given, which is a copy.
        batch_size: The examples in a micro-batch, on each rank.
        optimizer: A class or function that makes an optimiser, or a list of them, from parameters. None is inference.
        precision: One precision or a list, each as `Runtime` takes it. The default is every preset.
        device: "cpu" or "cuda", on any machine. "auto" is CUDA if this machine has it. Batches stay on the CPU.
        accumulate: The micro-batches in a step, as for `Runtime.updater`.
        release_gradients: As for `Runtime.updater`.
        clip_norm: As for `Runtime.updater`. With released gradients, the first of two passes keeps every activation.
        logits: As for `Runtime.prepare`.
        ema: Count a moving average of the weights too.
        fit: A budget in bytes, or as text such as "24GiB", for which to find the largest batch.
        strategy: "ddp" or "fsdp", for several ranks.
        ranks: The number of processes. Every size is that of one of them.

    Returns:
        A `Prediction`, which maps each precision's name to its `Footprint` and prints as a table.

    Example:
        >>> def loss(model, batch_size):
        ...     return model(torch.zeros(batch_size, 4096)).mean()
        >>> prediction = mezzo.predict_memory(lambda: torch.nn.Linear(4096, 4096, bias=False), loss, precision="fp32")
        >>> prediction["fp32"].weights // 2**20
        64
    """
    _check(loss, optimizer, batch_size=batch_size, accumulate=accumulate, ranks=ranks)
    chosen = Strategy.parse(strategy, ranks)
    if chosen is Strategy.SINGLE and ranks > 1:
        raise UsageError(f"The strategy 'single' is one process, not {ranks}. Use ddp or fsdp.")
    if release_gradients:
        check_release([], accumulate, None, alone=chosen is Strategy.SINGLE)
    budget = None if fit is None else parse_size(fit)
    for_cuda = _is_for_cuda(device)
    rows: dict[str, Footprint | str] = {}
    with (
        random_state.preserved(CPU),
        torch.inference_mode(False),
        dry_running() as dry_run,
        taking_cuda_routes() if for_cuda else nullcontext(),
    ):
        asked = [Runtime(each, device="cpu", strategy="single").policy for each in as_list(precision)]
        workload = Workload(
            _built(model), loss, optimizer, accumulate, release_gradients, clip_norm, logits, ema, chosen, ranks
        )
        for policy in asked or [preset for preset in PRESETS.values() if not preset.candidates]:
            try:
                rows[str(policy._bare())] = _footprint(Simulation(workload, policy, dry_run), batch_size, budget)
            except UsageError as refusal:
                # A cause that already stops the first preset, fp32, lies in the model or the arguments.
                if asked or not rows:
                    raise
                rows[str(policy._bare())] = str(refusal)
    where = "" if chosen is Strategy.SINGLE else f" on each of {ranks} ranks under {chosen}, computed"
    parameters = sum(p.numel() for p in workload.model.parameters())
    return Prediction(f"{parameters:,} parameters, a batch of {batch_size}{where}", rows, budget, for_cuda)


def _is_for_cuda(request: str | torch.device) -> bool:
    name = str(request).strip().lower()
    if not re.fullmatch(r"auto|(cpu|cuda)(:\d+)?", name):
        raise UsageError(f"Cannot predict memory for the device {name[:80]!r}. Use auto, cpu or cuda.")
    return torch.cuda.is_available() if name == "auto" else name.startswith("cuda")


def _footprint(simulation: Simulation, batch_size: int, budget: int | None) -> Footprint:
    footprint = simulation.measure(batch_size)
    largest = None if budget is None else _largest_batch(simulation.measure, budget, batch_size, footprint)
    return dataclasses.replace(footprint, largest_batch=largest)


def _check(loss: object, optimizer: object, **counts: object) -> None:
    if not callable(loss) or isinstance(loss, nn.Module):
        raise UsageError(
            f"loss is a function of the model and a batch size, not a {type(loss).__name__}. "
            "An example: lambda model, size: model(torch.zeros(size, 3, 224, 224)).mean()."
        )
    if optimizer is not None and not callable(optimizer):
        raise UsageError(
            "optimizer must make a new one from parameters, since the prediction runs on a copy of the model. "
            "Pass a class such as torch.optim.AdamW, or lambda parameters: torch.optim.SGD(parameters, momentum=0.9)."
        )
    for name, count in counts.items():
        if not isinstance(count, numbers.Integral) or isinstance(count, bool) or count < 1:
            raise UsageError(f"{name} is a whole number, 1 or more, not {count!r}.")


def _built(model: object) -> nn.Module:
    if callable(model) and not isinstance(model, nn.Module):
        with torch.device("meta"):
            model = model()
    if not isinstance(model, nn.Module):
        raise UsageError(f"predict_memory takes a module or a function that builds one, not a {type(model).__name__}.")
    return model


def _largest_batch(measure: Callable[[int], Footprint], budget: int, batch: int, footprint: Footprint) -> int:
    """Search from `batch`, which has this `footprint`. Memory is close to linear in the batch, so it is quick.

    The answer and the size above it have both been measured.
    """
    if footprint.weights + footprint.optimizer_state + footprint.ema > budget:
        return 0
    fits = 0
    too_large = None
    per_example = footprint.activations / batch
    while True:
        if footprint.peak <= budget:
            fits = batch
        else:
            too_large = batch
        if too_large == fits + 1:
            return fits
        guess = max(fits + 1, batch + int((budget - footprint.peak) // max(per_example, 1)))
        guess = guess if too_large is None else min(guess, too_large - 1)
        found = measure(guess)
        if too_large is None and guess >= 2 * batch and found.activations <= footprint.activations:
            raise UsageError(
                f"The loss takes no more memory for a batch of {guess} than of {batch}, so none is the largest. "
                "Make it build a batch of the size that it is given."
            )
        # While gradients set the peak it hardly grows, and its slope would throw the next guess far too high.
        per_example = max((found.peak - footprint.peak) / (guess - batch), found.activations / guess / 2)
        batch = guess
        footprint = found
