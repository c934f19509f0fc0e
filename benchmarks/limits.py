"""The time that a workload's products alone would take, at the best rate that this machine shows."""

import time

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import mezzo


def best_seconds(function, rounds=20):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        function().flatten()[0].item()
        times.append(time.perf_counter() - start)
    return min(times)


@torch.no_grad()
def best_product_seconds(device, rows, inner, columns):
    """Of one linear layer in each precision, by whichever route mezzo takes."""
    seconds = {}
    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        inputs, weight = (torch.randn(size, inner, device=device, dtype=dtype) for size in (rows, columns))
        with mezzo.Runtime(precision, device=device).autocast():
            seconds[dtype] = best_seconds(lambda inputs=inputs, weight=weight: F.linear(inputs, weight))
    return seconds


def operations_per_second(device):
    sizes = (1024, 2048) if device.type == "cpu" else (4096, 8192)
    return max(2 * size**3 / min(best_product_seconds(device, size, size, size).values()) for size in sizes)


def bytes_per_second(device, size=12_288):
    """One token's product is bound by reading the weights. These are too many for any cache."""
    seconds = best_product_seconds(device, 1, size, size)
    return max(size**2 * dtype.itemsize / taken for dtype, taken in seconds.items())


def count_operations(model, batch):
    """In the matrix products, convolutions and attention of forward and backward. Masked scores count too."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(*batch).backward()
    return counter.get_total_flops()
