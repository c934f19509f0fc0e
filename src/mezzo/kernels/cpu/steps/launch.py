"""From tensors to a running kernel: write a record for each parameter, and cut them all into tasks."""

from collections.abc import Sequence

import numpy as np

from mezzo.kernels.cpu.steps import kernel
from mezzo.kernels.steps.work import Variant, Work


def run(variant: Variant, works: Sequence[Work]) -> None:
    rows, task_counts, tasks = [], [], 0
    for _, tensors, seeds, coefficients in works:
        size = tensors[0].numel()
        rows.append((tasks, size, [tensor.data_ptr() for tensor in tensors], seeds, coefficients))
        task_counts.append(-(-size // kernel.TASK_SIZE))
        tasks += task_counts[-1]
    records = np.array(rows, kernel.record_type(variant))
    addresses = records.ctypes.data + records.itemsize * np.arange(len(records), dtype=np.int64)
    kernel.build(variant).run(addresses.repeat(task_counts), tasks, kernel.scratch_bytes(variant))
