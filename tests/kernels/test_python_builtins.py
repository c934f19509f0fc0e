import subprocess
import sys

import pytest

SCRIPT = """
import builtins, torch

def replace(name):
    plain = getattr(builtins, name)
    setattr(builtins, name, lambda *args, **kwargs: plain(*args, **kwargs))

replace("print")
import mezzo
runtime = mezzo.Runtime("bf16-true", device="cpu")
replace("divmod")
replaced = print, divmod
{first}
model = torch.nn.Linear(8, 8)
model, optimizer = runtime.prepare(model, torch.optim.AdamW(model.parameters()))
model(torch.ones(8)).sum().backward()
optimizer.step()
assert (print, divmod) == replaced
"""


@pytest.mark.parametrize("first", ["", "import mezzo.kernels.cpu.attention.launch"], ids=["a step", "attention"])
def test_kernels_load_after_a_script_has_replaced_builtins(first):
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(first=first)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
