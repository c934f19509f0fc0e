import pytest
import torch

from mezzo import Runtime
from mezzo.recipes.gpt.model import GPT, KVCache, generate


@pytest.fixture
def model():
    model = GPT(vocabulary=11, context=8, layers=2, heads=2, width=16, dropout=0.5).eval()
    for parameter in model.parameters():  # Fresh blocks are the identity, which would hide any fault in them.
        torch.nn.init.normal_(parameter, std=0.4)
    return model.requires_grad_(False)


def test_a_token_sees_only_the_past(model):
    a, b = model(torch.tensor([[1, 2, 3, 4], [1, 2, 9, 4]]))
    torch.testing.assert_close(a[:2], b[:2])
    assert (a[3] - b[3]).abs().max() > 1e-3


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 2**-4), ("fp16", 2**-7)])
def test_the_cache_gives_the_logits_of_a_whole_pass(model, precision, tolerance):
    model = Runtime(precision, "cpu").prepare(model)
    tokens = torch.randint(11, (2, 8))
    whole, cache = model(tokens), KVCache()
    for start, end in [(0, 3), (3, 4), (4, 7), (7, 8)]:
        cached = model(tokens[:, start:end], cache)
        assert cached.dtype == torch.float32
        torch.testing.assert_close(cached[:, 0], whole[:, end - 1], atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("prompt_length", "visible"), [(5, [5, 6, 7, 8, 4, 5, 6, 7, 8, 4]), (20, [8, 4, 5, 6, 7, 8, 4])]
)
def test_generation_matches_no_cache_also_past_the_context(model, prompt_length, visible):
    tokens = torch.randint(11, (prompt_length,)).tolist()
    lengths = iter(visible)

    def choose(logits):
        torch.testing.assert_close(logits, model(torch.tensor([tokens[-next(lengths) :]]))[0, -1])
        tokens.append(int(torch.randint(11, ())))
        return tokens[-1]

    assert generate(model, list(tokens), len(visible), choose) == tokens[prompt_length:]
