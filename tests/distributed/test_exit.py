"""A process that exits while gloo's threads wait for the GIL would abort, after all of its work was done."""

import atexit
import time

import pytest
import torch
import torch.distributed as dist

from mezzo.distributed import joining
from tests.tools.run.support import launched

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def by_a_runtime():
    joining.join(torch.device("cpu"))


def by_a_launched_script():
    with launched():
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)


@pytest.mark.parametrize("start_group", [by_a_runtime, by_a_launched_script])
def test_the_last_exit_handler_gives_up_the_gil_once(monkeypatch, start_group):
    handlers = []
    monkeypatch.setattr(atexit, "register", lambda handler, *args: handlers.append(handler))
    joining.pause_at_exit.cache_clear()
    for _ in range(2):
        start_group()
        dist.destroy_process_group()
    assert handlers[0] is time.sleep, "handlers run last to first"
    assert handlers.count(time.sleep) == 1
