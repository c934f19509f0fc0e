import pytest
import torch

from mezzo.training import random_state


def test_an_empty_tensor_of_a_vast_shape_is_refused_without_filling_memory():
    cpu = torch.device("cpu")
    state = random_state.capture(cpu)
    state["python"][1] = torch.empty(2**40, 0, dtype=torch.int64)
    with pytest.raises(ValueError, match="wrong size"):
        random_state.restore(state, cpu)
