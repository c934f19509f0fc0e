import collections
import copy
import dataclasses
import functools
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mezzo._torch.patch_points import HAS_TORCHSCRIPT
from tests.support import HALF_DTYPES, PRESETS, Call, cpu_runtime, output_dtypes, relative_error, small_network

BF16, FP32 = torch.bfloat16, torch.float32


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 8)
        self.blocks = nn.Sequential(small_network(), nn.Linear(4, 8))
        self.head = nn.Linear(8, 10)
        self.head.weight = self.embed.weight

    def forward(self, tokens, temperature=1.0):
        return self.head(self.encode(tokens)) / temperature

    def encode(self, tokens):
        return self.blocks(self.embed(tokens))

    def stream(self, tokens):
        for token in tokens:
            yield self.embed(token) @ self.embed.weight.T


TOKENS = torch.arange(10)


def is_rounded(tensor, dtype=BF16):
    return tensor.dtype is FP32 and torch.equal(tensor, tensor.to(dtype).float())


def test_the_model_stays_the_users():
    model = Language()
    keys, parameters, signature = (
        list(model.state_dict()),
        list(model.parameters()),
        inspect.signature(model.forward),
    )
    cpu_runtime("bf16").prepare(model)
    assert (type(model), list(model.state_dict())) == (Language, keys)
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert (inspect.signature(model.forward), model.encode.__name__) == (signature, "encode")
    assert model.head.weight is model.embed.weight


def test_every_way_in_applies_the_policy_and_returns_fp32():
    model = cpu_runtime("bf16").prepare(Language())
    outputs = [model(TOKENS), model.forward(TOKENS), model.encode(TOKENS), model.head(torch.randn(2, 8))]
    for item in model.stream(TOKENS[:2]):
        assert not torch.is_autocast_enabled("cpu")
        outputs.append(item)
    assert [is_rounded(output) for output in outputs] == [True] * 6


def test_what_passes_between_layers_stays_in_16_bits():
    model, inputs = cpu_runtime("bf16").prepare(Language()), []
    model.head.register_forward_pre_hook(lambda module, args: inputs.append(args[0].dtype))
    model(TOKENS)
    assert inputs == [BF16]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_carries_the_policy_and_uses_its_own_weights(duplicate):
    model = cpu_runtime("bf16").prepare(Language())
    twin, expected = duplicate(model), model(TOKENS)
    nn.init.zeros_(model.embed.weight)
    assert torch.equal(twin(TOKENS), expected)


def test_each_model_keeps_its_own_policy_inside_another():
    encoder, x = small_network(), torch.randn(3, 8, requires_grad=True)
    exact = encoder(x)
    cpu_runtime("fp32").prepare(encoder)
    rt = cpu_runtime("bf16")
    model = rt.prepare(Call(lambda self, x: (self.encoder(x), x @ x.T), encoder=encoder))
    with rt.autocast():
        encoded, product = model(x)
    assert torch.equal(encoded, exact)
    assert is_rounded(product)


def test_preparing_again_replaces_the_policy():
    model = Language()
    exact = model(TOKENS)
    assert torch.equal(cpu_runtime("fp32").prepare(cpu_runtime("bf16").prepare(model))(TOKENS), exact)


def test_preparing_again_reaches_a_forward_that_was_wrapped_since():
    model, x = cpu_runtime("bf16").prepare(nn.Linear(4, 4)), torch.randn(4, 4)
    model.forward = functools.partial(model.forward)
    assert torch.equal(cpu_runtime("fp32").prepare(model)(x), F.linear(x, model.weight, model.bias))


def test_a_forward_that_another_library_replaced_is_still_called():
    model = nn.Identity()
    model.forward = lambda x: x @ x
    assert is_rounded(cpu_runtime("bf16").prepare(model)(torch.randn(8, 8, requires_grad=True)))


@pytest.mark.parametrize("precision", HALF_DTYPES)
def test_buffers_and_inputs_are_never_cast(precision):
    model = Call(lambda self, steps: steps[:, None] * self.frequencies)
    model.register_buffer("frequencies", 1e4 ** -torch.linspace(0, 1, 8))
    steps = torch.arange(8192.0)
    exact = model(steps)
    assert torch.equal(cpu_runtime(precision).prepare(model)(steps), exact)


def test_outputs_are_widened_inside_containers_but_caches_are_not():
    @dataclasses.dataclass(frozen=True)
    class Output:
        logits: torch.Tensor
        past_key_values: object

    Pair = collections.namedtuple("Pair", "left right")
    y = torch.ones(1, 1, 2, 2, dtype=BF16)
    model = Call(lambda self: (Output(y, [y]), {"hidden": [y, y.long()]}, Pair(y, None), [(y, y), (y, y)]))
    output, mapping, pair, layer_cache = cpu_runtime("bf16").prepare(model)()
    assert (output.logits.dtype, mapping["hidden"][0].dtype, pair.left.dtype) == (FP32, FP32, FP32)
    assert (output.past_key_values[0].dtype, layer_cache[1][0].dtype) == (BF16, BF16)
    assert mapping["hidden"][1].dtype is torch.int64


@pytest.mark.parametrize("precision", PRESETS)
def test_trainable_weights_are_widened_and_frozen_ones_only_for_fp32_matmuls(precision):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).bfloat16()
    model[1:].requires_grad_(False)
    model[3].float()
    cpu_runtime(precision, keep_fp32=("2",)).prepare(model)(torch.randn(2, 4))
    frozen = BF16 if precision in HALF_DTYPES else FP32
    assert [layer.weight.dtype for layer in model] == [FP32, frozen, FP32, FP32]


@pytest.mark.parametrize(
    ("globs", "in_fp32"),
    [
        (("head",), {"head"}),
        (("head.weight",), {"head"}),
        (("*.bias",), set()),
        (("blocks.0",), {"blocks.0.0", "blocks.0.2"}),
        (("blocks.*.2", "1"), {"blocks.0.2", "blocks.1"}),
        (("*",), {"blocks.0.0", "blocks.0.2", "blocks.1", "head"}),
    ],
)
def test_keep_fp32_globs_choose_the_layers(globs, in_fp32):
    with warnings.catch_warnings(action="error"):
        model = cpu_runtime("bf16", globs).prepare(Language())
    seen = output_dtypes(model)
    model(TOKENS)
    linear = {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    assert {name for name in linear if seen[name] is FP32} == in_fp32


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_a_kept_layer_is_exactly_fp32(precision):
    model = cpu_runtime(precision, ("head",)).prepare(Language())
    assert torch.equal(model(TOKENS), F.linear(model.encode(TOKENS), model.head.weight, model.head.bias))


def test_a_models_own_list_is_honoured_without_warnings():
    model = Language()
    model.blocks._keep_in_fp32_modules = ["1", "head", "absent"]
    with warnings.catch_warnings(action="error"):
        seen = output_dtypes(cpu_runtime("fp16").prepare(model))
    model(TOKENS)
    assert (seen["blocks.1"], seen["head"]) == (FP32, torch.float16)


def test_a_glob_that_matches_nothing_is_named_at_the_users_line():
    with pytest.warns(UserWarning, match="'haed' matches no module.*Did you mean 'head'") as caught:
        cpu_runtime("bf16", ("haed", "embed")).prepare(Language())
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy])
def test_a_kept_matrix_is_not_rounded_when_its_parent_multiplies_by_it(duplicate):
    model, x = Call(lambda self, x: x @ self.embed.weight.T, embed=nn.Embedding(10, 8)), torch.randn(3, 8)
    exact = model(x)
    assert torch.equal(duplicate(cpu_runtime("bf16", ("embed",)).prepare(model))(x), exact)
    assert is_rounded(cpu_runtime("bf16").prepare(model)(x))


def test_a_distribution_comes_back_in_fp32():
    model = Call(lambda self, x: torch.distributions.Independent(torch.distributions.Normal(x.bfloat16(), 1), 1))
    assert cpu_runtime("bf16").prepare(model)(torch.ones(2, 2)).rsample().dtype is FP32


def test_a_trainable_parameter_subclass_is_widened():
    class Tagged(nn.Parameter):
        pass

    model = cpu_runtime("bf16").prepare(nn.ParameterList([Tagged(torch.ones(2, dtype=BF16))]))
    assert model[0].dtype is FP32


def test_what_prepare_cannot_mend_gets_a_warning():
    rt = cpu_runtime("bf16", ("0",))
    with pytest.warns(UserWarning, match="keep_fp32 does not reach '0'"):
        rt.prepare(nn.Sequential(cpu_runtime("fp16").prepare(nn.Linear(2, 2))))


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this release has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_model_with_a_scripted_layer_trains():
    model = nn.Sequential(nn.Linear(8, 8), torch.jit.script(nn.Linear(8, 8)))
    x = torch.randn(4, 8)
    exact = model(x)
    output = cpu_runtime("bf16").prepare(model)(x)
    output.sum().backward()
    assert 1e-5 < relative_error(output, exact) < 2**-6
    assert all(parameter.grad.any() for parameter in model.parameters())
