"""What is a model's and what is the script's, however the model is called."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from tests.support import OpLog, output_dtypes, pretend_native, relative_error
from tests.tools.run.support import BF16, FP16, FP32, each_precision, gradient_of, launched


class Critic(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, width), nn.ReLU())
        self.head = nn.Parameter(torch.randn(width, 1) / width)

    def forward(self, x):
        return (self.body(x) @ self.head).sigmoid()

    def score(self, x):
        return {"score": self.forward(x)}

    def attend(self, x):
        return x @ x.mT


CALLS = {
    "call": lambda critic, x: critic(x),
    "forward": lambda critic, x: critic.forward(x),
    "another method": lambda critic, x: critic.score(x)["score"],
    "a part": lambda critic, x: critic.body(x),
    "a layer's forward": lambda critic, x: critic.body[0].forward(x).sigmoid(),
}


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_running_sum_of_what_a_model_returns_does_not_stall(call, precision):
    critic, x = Critic(), torch.randn(4, 8)
    expected = call(copy.deepcopy(critic).double(), x.double()).mean().item()
    with launched(precision), torch.no_grad():
        score, total = call(critic.cuda(), x.cuda()).mean(), 0
        for _ in range(4096):
            total += score
    assert total.item() / 4096 == pytest.approx(expected, rel=0.02)
    assert total.item() / 4096 != pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("name", ["call", "forward", "another method"])
def test_a_large_model_is_lean_however_it_is_called(name):
    critic, x = Critic(2**17), torch.randn(2, 8)
    expected = CALLS[name](critic, x)
    with launched("bf16-true"), torch.no_grad():
        found = CALLS[name](critic.cuda().eval(), x.cuda())
    assert (found.dtype, critic.body[0].weight.nbytes, critic.head.itemsize) == (FP32, 2 * 2**20, 2)
    assert relative_error(found, expected) < 0.01


def test_a_matmul_of_data_is_lowered_only_in_a_models_methods(monkeypatch):
    pretend_native(monkeypatch, "bf16")
    with launched("bf16"):
        critic, x = Critic(), torch.randn(2, 4, 8)
        with OpLog() as log:
            critic.attend(x)
            Critic.attend(None, x)
            with torch.autocast("cuda", enabled=False):
                critic.attend(x)
    assert log.matmuls == [BF16, FP32, FP32]


def test_a_policy_names_layers_from_the_model_whose_method_is_called(tmp_path):
    mezzo.Policy.parse("bf16").replace(keep_fp32="body.0").save(tmp_path / "policy.json")
    with launched(str(tmp_path / "policy.json")):
        critic = Critic()
        seen = output_dtypes(critic)
        critic.forward(torch.ones(8))
    assert seen["body.0"] is FP32


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("directly", [False, True])
def test_a_part_is_recomputed_as_it_ran(directly, reentrant):
    class Recomputing(Critic):
        def forward(self, x, run):
            return run(lambda x: self.body(x).tanh(), x).sum() + run(super().forward, x).sum()

        def backward(self, loss):
            self.zero_grad()
            loss.backward()
            return gradient_of(self)

    with launched("bf16"):
        model, x = Recomputing(), torch.randn(4, 8, requires_grad=True)
        call = model.forward if directly else model
        plain = model.backward(call(x, lambda part, x: part(x)))
        recomputed = model.backward(call(x, lambda part, x: checkpoint(part, x, use_reentrant=reentrant)))
    assert torch.equal(recomputed, plain)


def test_a_frozen_model_is_lowered_inside_a_compiled_function():
    model, x = nn.Linear(8, 8).requires_grad_(False), torch.randn(4, 8)
    with launched("bf16"):
        try:
            found = torch.compile(lambda x: model(x) * 1, backend="aot_eager", fullgraph=True)(x)
        finally:
            torch.compiler.reset()
    assert found.dtype is FP32
    assert torch.equal(found, F.linear(x.bfloat16(), model.weight.bfloat16(), model.bias.bfloat16()).float())


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_model_is_first_met_after_a_graph_break(precision):
    class Breaking(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            torch._dynamo.graph_break()
            return y.tanh()

    with launched(precision):
        model, x = Breaking(8, 8).cuda(), torch.randn(4, 8).cuda()
        try:
            found = torch.compile(lambda x: model(x) * 2, backend="aot_eager")(x)
        finally:
            torch.compiler.reset()
        assert torch.equal(found, model(x) * 2)


def test_a_lazy_layer_can_be_moved_and_cast():
    with launched("bf16"):
        assert nn.LazyLinear(3).cuda().half()(torch.ones(8).cuda().half()).shape == (3,)


CHECKS = """
import torch

class Model(torch.nn.Linear):
    def forward(self, x):
        table = x.cos().bfloat16()
        assert table.dtype == torch.bfloat16, f"got {table.dtype}"
        assert table.dtype is torch.bfloat16
        if table.dtype != torch.bfloat16:
            raise TypeError(f"got {table.dtype}")
        if table.dtype not in (torch.bfloat16, torch.float64):
            raise TypeError
        return super().forward(x * table)

    def sample(self, x):
        yield self.forward(x)

model, x = Model(8, 8).cuda(), torch.ones(8).cuda()
assert x.half().dtype == torch.float16
with torch.autocast("cuda", dtype=torch.float16):
    y = model(x)
    assert y.dtype is torch.float16
    model.forward(x), list(model.sample(x))
"""


@each_precision
def test_checks_of_the_scripts_own_dtypes_pass_wherever_they_stand(precision, dtype, mezzo_command):
    code, _, err = mezzo_command(CHECKS, f"run --device cpu --precision {precision} main.py")
    assert code == 0, err


@pytest.mark.parametrize("check", ["x.dtype == torch.bfloat16", "x.half().dtype is torch.float32"])
def test_a_check_of_the_precision_itself_can_fail(check, mezzo_command):
    source = f"import torch\nx = torch.ones(1)\nassert {check}"
    code, _, err = mezzo_command(source, "run --device cpu --precision bf16 main.py")
    assert (code, "AssertionError" in err) == (1, True)


@pytest.mark.parametrize(("precision", "size"), [("bf16-true", 2), ("bf16-split", 2), ("bf16", 4), ("fp32", 4)])
@pytest.mark.parametrize("named", [BF16, FP16])
def test_a_model_made_in_a_16_bit_default_dtype_starts_in_the_policys_format(named, precision, size):
    with launched(precision):
        torch.set_default_dtype(named)
        model, positions = nn.Sequential(nn.Linear(1024, 1024), nn.RMSNorm(1024)).cuda(), torch.arange(300.0)
        torch.set_default_dtype(FP32)
        assert nn.Linear(2, 2).weight.dtype is positions.dtype is FP32
    assert {weight.itemsize for weight in model.parameters()} == {size}


def test_a_pretrained_model_that_is_loaded_in_bf16_stays_so(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))
    model.save_pretrained(tmp_path)
    with launched("bf16-true"):
        loaded = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=BF16).to("cuda")
    assert {weight.dtype for weight in loaded.parameters()} == {BF16}
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight.bfloat16())
