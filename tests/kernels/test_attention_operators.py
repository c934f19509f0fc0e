"""When the kernel is chosen, and how it gets on with the rest of PyTorch."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from mezzo import hardware
from mezzo.kernels.cpu import attention

needs_kernel = pytest.mark.skipif(not attention.supported(), reason="needs AVX2, without AMX")

AVX2 = {"avx2", "fma3", "f16c"}


class Subclass(torch.Tensor):
    pass


def draw(*shape):
    return torch.randn(shape).bfloat16()


def layer(projection_BL3HE, dropout_p=0.0):
    """Attention as a model calls it. B batch, L tokens, H heads, E head size."""
    operands = projection_BL3HE.permute(2, 0, 3, 1, 4).unbind()
    assert torch.compiler.is_compiling() or attention.applies(*operands, None, dropout_p, True)
    return attention.attend(*operands, None, dropout_p, True).transpose(1, 2).flatten(2)


def step(function, projection):
    projection = projection.detach().requires_grad_()
    output = function(projection)
    output.backward(output.detach())
    return output, projection.grad


def assert_identical(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.fixture
def pretend_avx2(monkeypatch):
    monkeypatch.setattr(hardware, "cpu_features", lambda: frozenset(AVX2))


@pytest.mark.parametrize("features", [{"avx"}, {*AVX2, "avx512_bf16", "amx_bf16"}, {"bf16"}])
def test_other_cpus_keep_pytorchs_kernel(monkeypatch, features):
    monkeypatch.setattr(hardware, "cpu_features", lambda: frozenset(features))
    assert not attention.supported()
    assert not attention.applies(*[draw(2, 4, 128, 16)] * 3)


DECLINED = {
    "one query": lambda x: {"query": x[:, :, :1]},
    "tiny": lambda x: dict.fromkeys(("query", "key", "value"), x[:1, :1, :32]),
    "empty": lambda x: {"value": x[..., :0]},
    "fp32": lambda x: {"key": x.float()},
    "another device": lambda x: {"key": x.to("meta")},
    "subclass": lambda x: {"value": x.as_subclass(Subclass)},
    "sparse": lambda x: {"value": x.to_sparse()},
    "not a tensor": lambda x: {"key": None},
    "five axes": lambda x: dict.fromkeys(("query", "key", "value"), x[None]),
    "head sizes differ": lambda x: {"key": x[..., :8]},
    "lengths differ": lambda x: {"value": x[:, :, :100]},
    "batches differ": lambda x: {"query": x[:1]},
    "groups not asked for": lambda x: {"key": x[:, :2], "value": x[:, :2]},
    "uneven groups": lambda x: {"key": x[:, :3], "value": x[:, :3], "enable_gqa": True},
    "mask too short": lambda x: {"attn_mask": torch.zeros(128, 100)},
    "mask of integers": lambda x: {"attn_mask": torch.zeros(128, 128, dtype=torch.int64)},
    "mask that learns": lambda x: {"attn_mask": torch.zeros(128, 128, requires_grad=True)},
    "mask and causal": lambda x: {"attn_mask": torch.zeros(128, 128), "is_causal": True},
    "all dropped": lambda x: {"dropout_p": 1.0},
    "negative dropout": lambda x: {"dropout_p": -0.1},
    "long, without native bf16": lambda x: dict.fromkeys(("key", "value"), x.repeat(1, 1, 33, 1)),
    "tensor as scale": lambda x: {"scale": torch.ones(())},
}


@pytest.mark.usefixtures("pretend_avx2")
@pytest.mark.parametrize("change", DECLINED.values(), ids=DECLINED)
def test_unusual_and_invalid_calls_are_left_to_pytorch(change):
    x = draw(2, 4, 128, 16)
    arguments = {"query": x, "key": x, "value": x}
    assert attention.applies(**arguments)
    assert not attention.applies(**arguments | change(x))


@pytest.mark.usefixtures("pretend_avx2")
def test_transforms_and_chosen_backends_are_left_to_pytorch():
    x = draw(2, 4, 128, 16)
    assert not torch.vmap(lambda y: torch.tensor(attention.applies(y, y, y)))(x[None]).any()
    for context in (forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH)):
        with context:
            assert not attention.applies(x, x, x)


@pytest.mark.usefixtures("pretend_avx2")
def test_a_frozen_pass_ignores_that_a_mask_could_learn():
    x = draw(2, 4, 128, 16)
    with torch.no_grad():
        assert attention.applies(x, x, x, torch.zeros(128, 128, requires_grad=True))


def test_numba_waits_for_the_first_call_and_the_compiler_is_never_loaded():
    script = """
import sys, torch
from mezzo.kernels.cpu import attention
x = torch.ones(2, 4, 128, 16, dtype=torch.bfloat16, requires_grad=True)
applies = attention.applies(x, x, x)
assert "numba" not in sys.modules
if applies:
    attention.attend(x, x, x).sum().backward()
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_kernel
class TestKernel:
    @pytest.fixture
    def projection(self):
        return draw(3, 100, 3, 2, 16)

    def test_operands_that_it_would_misread_are_refused(self):
        x = draw(1, 2, 40, 16)
        for key in (x.float(), x[:, :, :20]):
            with pytest.raises(ValueError, match="applies"):
                attention.attend(x, key, x)

    @pytest.mark.parametrize("dropout_p", [0.0, 0.1])
    @pytest.mark.parametrize("heads_inside", [False, True])
    def test_output_is_laid_out_like_pytorchs(self, dropout_p, heads_inside):
        x = draw(2, 40, 3, 16).transpose(1, 2) if heads_inside else draw(2, 3, 40, 16)
        expected = F.scaled_dot_product_attention(x, x, x, None, dropout_p)
        assert attention.attend(x, x, x, None, dropout_p).stride() == expected.stride()

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
    def test_modes_change_nothing(self, projection, mode):
        expected = layer(projection)
        with mode():
            assert_identical(layer(projection), expected)

    def test_dropout_follows_the_seed(self, projection):
        torch.manual_seed(1)
        first = layer(projection, 0.5)
        second = layer(projection, 0.5)
        torch.manual_seed(1)
        assert torch.equal(layer(projection, 0.5), first)
        assert not torch.equal(second, first)

    @pytest.mark.parametrize("use_reentrant", [False, True])
    def test_checkpointing_repeats_the_dropout(self, projection, use_reentrant):
        dropping = functools.partial(layer, dropout_p=0.3)
        with torch.random.fork_rng(devices=[]):
            expected = step(dropping, projection)
        assert_identical(
            step(functools.partial(checkpoint, dropping, use_reentrant=use_reentrant), projection), expected
        )

    def test_the_number_of_threads_changes_nothing(self, projection):
        before = torch.get_num_threads()
        results = []
        try:
            for threads in (1, 2, 5):
                torch.set_num_threads(threads)
                torch.manual_seed(0)
                results.append(step(functools.partial(layer, dropout_p=0.1), projection))
        finally:
            torch.set_num_threads(before)
        assert_identical(results[1:], results[:-1])

    def test_calls_from_several_python_threads(self, projection):
        inputs = [projection * factor for factor in range(1, 9)]
        with ThreadPoolExecutor(2) as pool:
            results = list(pool.map(functools.partial(step, layer), inputs))
        assert_identical(results, [step(layer, x) for x in inputs])

    @pytest.mark.parametrize("dropout_p", [0.0, 0.3])
    def test_compiles_to_one_graph_for_any_length(self, dropout_p):
        torch.compiler.reset()
        dropping = functools.partial(layer, dropout_p=dropout_p)
        compiled = torch.compile(dropping, fullgraph=True, dynamic=True, backend="aot_eager")
        for tokens, stance in ((100, "default"), (130, "fail_on_recompile")):
            projection = draw(4, tokens, 3, 2, 16)
            with torch.random.fork_rng(devices=[]):
                expected = step(dropping, projection)
            with torch.compiler.set_stance(stance):
                assert_identical(step(compiled, projection), expected)

    def test_operators_keep_pytorchs_rules(self):
        operands = [draw(2, 40, heads, 16).transpose(1, 2).requires_grad_() for heads in (4, 2, 2)]
        arguments = (*operands, torch.rand(40, 40) < 0.5, torch.tensor([1, 2]), 0.1, False, 0.25, False)
        torch.library.opcheck(torch.ops.mezzo.attention.default, arguments)

    def test_memory_is_linear_in_the_length(self):
        def allocated_bytes(tokens):
            x = draw(1, 1, tokens, 16).requires_grad_()
            padding = torch.ones(1, tokens, dtype=torch.bool)
            with profile(profile_memory=True) as profiler:
                attention.attend(x, x, x, padding, 0.1).sum().backward()
            return sum(max(0, event.self_cpu_memory_usage) for event in profiler.events())

        short = allocated_bytes(1024)
        long = allocated_bytes(4096)
        assert short < long <= 4 * short
