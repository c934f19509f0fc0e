import numpy as np
import pytest
import torch

from mezzo.kernels import steps, triton
from tests import pretend_cuda


@pytest.fixture(scope="module")
def place():
    """Where the kernels run: on a real GPU, or else in the interpreter, on the CPU's memory."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    if torch.cuda.is_available() and not pretend_cuda.is_active():
        yield torch.device("cuda", 0)
        return

    def fused_multiply_add(builder, *operands):
        """The interpreter would round the product."""
        first, second, third = (operand.data.astype(np.float64) for operand in operands)
        return interpreter.TensorHandle((first * second + third).astype(np.float32), operands[2].dtype.scalar)

    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
        patch.setattr(interpreter.InterpreterBuilder, "create_fma", fused_multiply_add)
        yield torch.device("cpu")


@pytest.fixture
def through_triton(place, monkeypatch):
    """Have the engine take a GPU's route."""
    monkeypatch.setattr(triton, "is_usable", lambda device: device == place)
    monkeypatch.setattr(steps, "counts_on_device", lambda device: device == place)
    return place
