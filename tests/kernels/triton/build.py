"""Compile every kernel for one architecture with no GPU, and print what each build is like as a line of JSON.

python -m tests.kernels.triton.build 90 [NAME...]
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mezzo.kernels.steps import checks
from mezzo.kernels.triton import norms, steps, table


def kernels():
    """For each name: the function, its constants, and its options."""
    options = {"num_warps": table.WARPS, **table.OPTIONS}
    found = {str(variant): (steps.apply, steps.constants(variant), options) for variant in checks.variants()}
    for rule in ("adam", "sgd"):
        for has_draws in (False, True):
            found[f"advance_{rule}_{has_draws}"] = steps.advance, (rule, has_draws), options | {"num_warps": 1}
    for name in norms.DTYPES.values():
        found[f"norm_{name}"] = norms.norm_of_each_chunk, (name,), options
    return found


def build(function, constants, options, architecture):
    types = {"table": "*i64", "count": "i32", "norms": "*fp32"}
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    values = dict(zip([name for name in signature if name not in types], constants, strict=True))
    return triton.compile(ASTSource(function, signature, values), GPUTarget("cuda", architecture, 32), options)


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
        "vector_bytes_loaded": vector_bytes["ld"],
        "vector_bytes_stored": vector_bytes["st"],
        "approximations": sorted(
            set(re.findall(r"\b(?:div|sqrt|rsqrt|rcp)\.(?:approx|full)[.\w]*", compiled.asm["ptx"]))
        ),
    }


if __name__ == "__main__":
    every = kernels()
    for name in sys.argv[2:] or every:
        print(json.dumps({"name": name, **describe(build(*every[name], int(sys.argv[1])))}), flush=True)
