import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mezzo import MezzoError
from mezzo.sampling import categorical
from tests.support import HALF_DTYPES, cpu_runtime

# One likely token, 31 rare ones that are 1.5e-4 as likely each, and 32 rarer ones for a cut to remove.
LOGITS = torch.tensor([20.0] + [11.2] * 31 + [10.5] * 32)
DRAWS = 100_000


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def deviation(tokens, chances):
    """How many standard deviations the number of rare draws lies from its expectation."""
    rare = (chances[1:].sum() / chances.sum()).item()
    return ((tokens > 0).sum().item() - DRAWS * rare) / math.sqrt(DRAWS * rare * (1 - rare))


@pytest.mark.parametrize("dtype", HALF_DTYPES.values())
@pytest.mark.parametrize(("cut", "kept"), [({}, 64), ({"top_k": 32}, 32), ({"top_p": 0.996}, 32)])
def test_rare_tokens_get_their_chance_from_16_bit_logits(dtype, cut, kept):
    logits = LOGITS.to(dtype)
    tokens = categorical(logits.expand(DRAWS, -1), generator=seeded(), **cut)
    chances = logits[:kept].double().softmax(0)
    expected = DRAWS * chances / chances.sum()
    counts = tokens.bincount(minlength=kept)
    assert len(counts) == kept
    assert abs(deviation(tokens, chances)) < 4
    chi_square = ((counts - expected) ** 2 / expected).sum()
    assert chi_square < kept + 4 * math.sqrt(2 * kept)


@pytest.mark.parametrize("dtype", HALF_DTYPES.values())
def test_gumbel_noise_in_16_bits_starves_rare_tokens(dtype):
    logits = LOGITS.to(dtype)
    gumbel = -(-torch.rand(DRAWS, len(logits), dtype=dtype).log()).log()
    assert deviation((logits + gumbel).argmax(-1), logits.double().softmax(0)) < -8


def plain_chances(logits, temperature, top_k, top_p):
    weights = [math.exp((logit - max(logits)) / temperature) for logit in logits]
    ranked = sorted(weights, reverse=True)
    ranked = [weight for weight in ranked if weight >= ranked[: top_k or None][-1]]
    least = next(weight for count, weight in enumerate(ranked, 1) if sum(ranked[:count]) >= top_p * sum(ranked))
    chances = torch.tensor([weight * (weight >= least) for weight in weights], dtype=torch.float64)
    return chances / chances.sum()


@given(
    # So few values that ties are common, and so close that every kept token is drawn.
    logits=st.lists(st.sampled_from([-math.inf, -1, -0.5, 0, 0.25, 1]), max_size=7).map(lambda rest: [*rest, 0.25]),
    temperature=st.sampled_from([0.8, 1, 3]),
    top_k=st.sampled_from([0, 2, 3, 5, 100]),
    top_p=st.sampled_from([0.01, 0.37, 0.61, 0.93, 1]),
    dtype=st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
)
def test_cuts_and_temperature_match_a_plain_reference(logits, temperature, top_k, top_p, dtype):
    rows = torch.tensor(logits, dtype=dtype).expand(4000, -1)
    tokens = categorical(rows, temperature=temperature, top_k=top_k, top_p=top_p, generator=seeded())
    shares = tokens.bincount(minlength=len(logits)) / len(rows)
    chances = plain_chances(logits, temperature, top_k, top_p)
    assert torch.equal(shares > 0, chances > 0)
    assert (shares - chances).abs().max() < 4.5 * math.sqrt(0.25 / len(rows))


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9}])
def test_the_limits_take_each_rows_likeliest(settings):
    logits = 1e4 * torch.randn(3, 5, 20)
    assert torch.equal(categorical(logits, **settings), logits.argmax(-1))


def test_a_seed_draws_the_same_in_any_dtype_layout_or_region():
    logits = torch.randn(50, 30).bfloat16()
    expected = categorical(logits, top_p=0.9, generator=seeded())
    state = torch.get_rng_state()
    for same in (logits.float(), logits.T.contiguous().T):
        assert torch.equal(categorical(same, top_p=0.9, generator=seeded()), expected)
    for region in (cpu_runtime("fp16").autocast(), torch.autocast("cpu")):
        with region:
            assert torch.equal(categorical(logits, top_p=0.9, generator=seeded()), expected)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(categorical(logits, top_p=0.9, generator=seeded(1)), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logits": torch.arange(3)}, "floating-point"),
        ({"logits": torch.zeros(2, 0)}, "one or more tokens"),
        ({"logits": torch.tensor([[0, 1], [0, math.nan]])}, "not finite"),
        ({"logits": torch.tensor([0, math.inf])}, "not finite"),
        ({"logits": torch.full((3,), -math.inf)}, "every token is masked"),
        ({"temperature": -1}, "temperature .* not -1"),
        ({"temperature": math.nan}, "temperature"),
        ({"top_k": 0.5}, "top_k .* not 0.5"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"top_p": 90}, "top_p .* not 90"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(MezzoError, match=message):
        categorical(**{"logits": torch.zeros(3)} | arguments)
