import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Workers share the cores, and OpenMP threads that wait for a busy core slow everything tenfold.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
