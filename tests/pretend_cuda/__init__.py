"""A pretend `cuda:0` for the CPU build of PyTorch, so that CUDA's paths are tested with no GPU.

    python -m tests.pretend_cuda pytest -m gpu
    python -m tests.pretend_cuda mezzo doctor train.py

It has CUDA's dispatch keys, autocast and autograd thread, a random stream of its own and the sync debug mode, and it
refuses operands on two devices. The kernels are the CPU's, so it shows logic: never speed, CUDA's rounding, or a
dtype that only CUDA's kernel refuses.

It has no streams, TF32, fp8, Triton, cuDNN, fused attention, recurrent cells, sparse tensors or collectives, and its
memory statistics read zero. A test that needs one of them is marked `real_gpu`.

    native/       the device, in C++
    startup/      loads it into each Python process that imports torch
    build.py      compiles it on first use
    counters.py   counts waits and kernels
"""

import os

LIBRARY_VARIABLE = "PRETEND_CUDA_LIBRARY"
REASON_VARIABLE = "PRETEND_CUDA_UNAVAILABLE"


def is_active() -> bool:
    """Whether this process's `cuda:0` is the pretend one."""
    return LIBRARY_VARIABLE in os.environ


def why_inactive() -> str:
    return os.environ.get(REASON_VARIABLE, "run `python -m tests.pretend_cuda pytest -m gpu`")
