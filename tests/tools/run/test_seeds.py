import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.tools.run.support import launched

DRAWS = {
    "factory": lambda: torch.randn(2**20, device="cuda"),
    "like": lambda: torch.rand_like(torch.ones(64).cuda() * 2),
    "in place": lambda: torch.empty(64, device="cuda").normal_(),
    "dropout": lambda: F.dropout(torch.ones(64).cuda()),
    "in a model": lambda: nn.Dropout()(torch.ones(64).cuda()),
}
each_draw = pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)


def on_host():
    return torch.cat([torch.rand(4), torch.randperm(4), nn.Linear(4, 1).weight[0], torch.ones(4).normal_()])


@each_draw
@pytest.mark.parametrize("seed", ["manual_seed", "manual_seed_all"])
def test_cudas_seed_repeats_its_draws_and_leaves_the_hosts_alone(seed, draw):
    torch.manual_seed(0)
    expected = torch.cat([on_host(), on_host()])
    with launched("bf16"):
        torch.manual_seed(0)
        getattr(torch.cuda, seed)(7)
        first, host = draw(), on_host()
        getattr(torch.cuda, seed)(7)
        host = torch.cat([host, on_host()])
        assert torch.equal(draw(), first)
        assert not torch.equal(draw(), first)
        assert (torch.initial_seed(), torch.cuda.initial_seed()) == (0, 7)
        torch.manual_seed(7)
        assert torch.equal(draw(), first)
    assert torch.equal(host, expected)


@each_draw
def test_restoring_cudas_state_does_not_rewind_the_host(draw):
    with launched():
        state = torch.cuda.get_rng_state()
        first, host = draw(), on_host()
        torch.cuda.set_rng_state(state)
        assert torch.equal(draw(), first)
        assert not torch.equal(on_host(), host)


@pytest.mark.parametrize("cuda_seed", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_a_run_resumes_from_both_states(cuda_seed, order):
    def draws():
        return torch.cat([torch.rand(4, device="cuda"), on_host(), torch.rand(4, device="cuda")])

    with launched():
        torch.manual_seed(0)
        torch.cuda.manual_seed(cuda_seed)
        draws()
        saved = [(torch.set_rng_state, torch.get_rng_state()), (torch.cuda.set_rng_state, torch.cuda.get_rng_state())]
        with torch.random.fork_rng():
            torch.cuda.manual_seed(5)
            draws()
        expected = draws()
        torch.manual_seed(9)
        for restore, state in saved[::order]:
            restore(state)
        assert torch.equal(draws(), expected)


def test_one_seed_for_both_draws_as_the_script_edited_by_hand():
    expected = torch.rand(8, generator=torch.Generator().manual_seed(3))
    with launched():
        torch.manual_seed(3)
        torch.cuda.manual_seed_all(3)
        assert torch.equal(torch.cat([torch.rand(4), torch.rand(4, device="cuda")]), expected)


def test_ranks_that_seed_cuda_by_rank_share_the_hosts_draws(monkeypatch):
    def rank(number):
        torch.manual_seed(0)
        torch.cuda.manual_seed(number)
        return torch.rand(4, device="cuda").tolist(), torch.rand(4).tolist()

    monkeypatch.setenv("WORLD_SIZE", "2")
    with launched():
        (noise, host), (other_noise, other_host) = rank(0), rank(1)
    assert other_noise != noise != host == other_host


def test_a_checkpoint_repeats_the_draws_of_both_sides():
    with launched():
        torch.cuda.manual_seed(7)
        x = torch.ones(64, device="cuda", requires_grad=True)
        y = checkpoint(lambda x: F.dropout(x) * torch.rand(64).cuda(), x, use_reentrant=True)
        y.sum().backward()
    assert torch.equal(x.grad, y)
