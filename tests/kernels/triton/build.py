"""Compile every kernel for one architecture with no GPU, and print what each build is like as a line of JSON.

python -m tests.kernels.triton.build 90 [NAME...]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from functools import partial
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from mezzo.kernels.reference.frozen import CODE_DTYPES
from mezzo.kernels.steps import checks
from mezzo.kernels.triton import frozen, int8, norms, steps

CPU = torch.device("cpu")
# Each width and each dtype of packed matrices, with the pair that takes the most registers.
PACKED = (4, torch.bfloat16), (4, torch.float32), (8, torch.float16)


def calls():
    """Each kernel's own caller, on a small input."""
    found = {str(variant): partial(steps.run, checks.sample(variant, CPU, (5,))) for variant in checks.variants()}
    for name, dtype in zip(norms.DTYPES.values(), norms.DTYPES, strict=True):
        operands = torch.ones(64, dtype=dtype), torch.ones(64, dtype=torch.int8), torch.ones(2, dtype=torch.bfloat16)
        found[f"to_int8_{name}"] = partial(int8.encode, *operands)
        found[f"from_int8_{name}"] = partial(int8.decode, *operands)
    for bits, dtype in PACKED:
        matrix = torch.ones(16, 16 * bits, dtype=CODE_DTYPES[bits]), torch.ones(16, 4, dtype=torch.bfloat16)
        values = torch.ones(16, 128, dtype=dtype)
        found[f"unpack_int{bits}_{dtype}"] = partial(frozen.unpack, values, *matrix)
        found[f"linear_int{bits}_{dtype}"] = partial(frozen.linear, values[0, :16], values[0], *matrix, values[0])
    return found | {f"norm_{name}": partial(norms.run, [torch.ones(5, dtype=d)]) for d, name in norms.DTYPES.items()}


def build(call, architecture):
    """What the call would launch. It goes Triton's whole way from the arguments to the cubin."""
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    builds = []
    run = triton.JITFunction.run

    def compile_only(kernel, *args, warmup, **options):
        builds.append(run(kernel, *args, warmup=True, **options))

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        call()
    return builds


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    resources = {name: int(value) for name, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    vector_bytes = Counter()
    for way, lanes, bits in re.findall(r"\b(ld|st)\.global[.\w:]*?\.v(\d)\.b(\d+)", compiled.asm["ptx"]):
        vector_bytes[way] += int(lanes) * int(bits) // 8
    return {
        "registers": resources["REG"],
        "spilled": resources["STACK"] + resources["LOCAL"],
        "shared_bytes": compiled.metadata.shared,
        "scalar_loads": len(re.findall(r"\bld\.global\.b\d+", compiled.asm["ptx"])),
        "vector_bytes_loaded": vector_bytes["ld"],
        "vector_bytes_stored": vector_bytes["st"],
        "single_bytes_moved": len(re.findall(r"\b(?:ld|st)\.global\.b8", compiled.asm["ptx"])),
        "approximations": sorted(
            set(re.findall(r"\b(?:div|sqrt|rsqrt|rcp)\.(?:approx|full)[.\w]*", compiled.asm["ptx"]))
        ),
    }


if __name__ == "__main__":
    every = calls()
    for name in sys.argv[2:] or every:
        print(json.dumps([name, list(map(describe, build(every[name], int(sys.argv[1]))))]), flush=True)
