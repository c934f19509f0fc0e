import pytest

from mezzo.kernels.cpu import attention, matmul
from mezzo.kernels.cpu.matmul import routes


@pytest.fixture
def routes_small_matmuls(monkeypatch):
    """The smallest would go straight to PyTorch's 16-bit kernels."""
    for module in (attention, matmul, routes):
        monkeypatch.setattr(module, "MOST_UNROUTED", 0)
