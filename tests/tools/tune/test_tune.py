import copy
import json
import math
import random
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mezzo
from mezzo.engine.keep import find_kept
from mezzo.errors import UsageError
from mezzo.tools.tune.layers import Globs, find_layer_groups
from tests.support import Call, flat, relative_error

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 32)
        self.down = nn.Linear(32, WIDTH)
        self.gain = 0.1
        self.offset = 0.0

    def forward(self, x):
        return x + self.gain * (self.down(F.gelu(self.up(self.norm(x)))) - self.offset)

    def overflow(self):
        with torch.no_grad():
            self.down.weight *= 3e5
        self.gain /= 3e5

    def cancel(self, offset=200.0):
        """Its output rides on an offset that 16 bits cannot hold beside it."""
        with torch.no_grad():
            self.down.bias += offset
        self.gain = 1.0
        self.offset = offset


class Stack(nn.Module):
    def __init__(self, blocks=8):
        super().__init__()
        self.embed = nn.Embedding(40, WIDTH)
        self.head = nn.Linear(WIDTH, 40, bias=False)
        self.blocks = nn.Sequential(*(Block() for _ in range(blocks)))

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


class Batch:
    calls = 0

    def __init__(self, as_loss=False):
        self.tokens = torch.randint(40, (32,))
        self.as_loss = as_loss

    def __call__(self, model):
        self.calls += 1
        logits = model(self.tokens)
        return F.cross_entropy(logits, self.tokens) if self.as_loss else logits


def error_under(policy, model, run):
    with torch.no_grad():
        return relative_error(run(mezzo.Runtime(policy, "cpu").prepare(copy.deepcopy(model))), run(model))


def kept_matrices(policy, model):
    kept = find_kept(model, policy).parameters
    return [name for name, weight in model.named_parameters() if weight in kept and weight.ndim > 1]


def test_a_model_that_needs_nothing_keeps_nothing():
    run = Batch()
    policy = mezzo.tune(Stack(), run, precision="fp16-true", tolerance=0.01)
    assert (policy, run.calls) == (mezzo.Policy.parse("fp16-true"), 4)
    assert "100.0% of the weights are in 16 bits" in str(policy)


def test_several_layers_that_each_overflow():
    model = Stack()
    for index in (1, 4, 6):
        model.blocks[index].overflow()
    policy = mezzo.tune(model, Batch(), precision="fp16-true", tolerance=0.01)
    assert policy.keep_fp32 == ("blocks.[146].down",)
    assert "65504" in str(policy)
    assert error_under(policy, model, Batch()) < 0.01


@pytest.mark.parametrize("faulty", [(5,), (0, 9), (2, 3, 11)])
def test_sensitive_layers_among_many_are_found_in_tens_of_runs(faulty):
    model = Stack(blocks=12)
    runs = [Batch(), Batch()]
    for index in faulty:
        model.blocks[index].cancel()
    policy = mezzo.tune(model, runs, precision="bf16-true", tolerance=0.03)
    assert kept_matrices(policy, model) == [f"blocks.{index}.down.weight" for index in faulty]
    assert sum(run.calls for run in runs) == policy.tuning.runs <= 60
    assert policy.tuning.error == pytest.approx(max(error_under(policy, model, run) for run in runs))


def test_a_layer_that_is_sensitive_in_every_block_is_one_glob():
    model = Stack()
    for block in model.blocks:
        block.cancel()
    assert mezzo.tune(model, Batch(), precision="bf16", tolerance=0.03).keep_fp32 == ("*.down",)


def test_a_fault_that_only_one_batch_shows():
    def forward(self, x):
        return self.second(self.first(x).tanh()) + self.third(x.clamp(-1, 1))

    model = Call(forward, first=nn.Linear(4, 4), second=nn.Linear(4, 4), third=nn.Linear(4, 4))
    runs = [lambda model, x=x: model(x) for x in (size * torch.randn(8, 4) for size in (1, 1e6, 1))]
    assert mezzo.tune(model, runs, precision="fp16", tolerance=0.01).keep_fp32 == ("first",)


def test_a_matmul_in_a_parents_own_code_keeps_that_parent():
    def score(self, x):
        return ((300 * self.query(x)) @ (300 * self.key(x)).T / 1e5).softmax(-1) @ x

    attention = Call(score, query=nn.Linear(WIDTH, WIDTH), key=nn.Linear(WIDTH, WIDTH))
    model = nn.Sequential(Block(), Call(lambda self, x: x + self.mix(x), mix=attention), Block())
    x = torch.randn(8, 16)
    model[1].out = nn.Linear(WIDTH, 64)
    policy = mezzo.tune(model, lambda model: model(x), precision="fp16", tolerance=0.01)
    assert policy.keep_fp32 == ("mix",)


def test_tied_weights_are_kept_together_and_counted_once():
    model = Stack()
    model.head.weight = model.embed.weight
    run = Batch()
    offset = nn.Parameter(300 * torch.ones(WIDTH))
    model.blocks.register_forward_hook(lambda _, args, out: out + offset)
    with torch.no_grad():
        model.embed.weight -= model.embed.weight.mean(1, keepdim=True)
    policy = mezzo.tune(model, run, precision="bf16-true", tolerance=0.02)
    assert policy.keep_fp32 == ("embed", "head")
    assert policy.tuning.share_in_16_bits == pytest.approx(1 - 40 * WIDTH / len(flat(model.parameters())))
    assert "embed and head are tied" in str(policy)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-split"])
def test_gradients_must_meet_the_tolerance_too(precision):
    model = Stack(blocks=4)
    run = Batch(as_loss=True)
    model.blocks[2].cancel(200.0 if "bf16" in precision else 1600.0)
    assert mezzo.tune(model, run, precision=precision, tolerance=0.03).keep_fp32 == ()
    policy = mezzo.tune(model, run, precision=precision, tolerance=0.03, gradients=True)
    assert kept_matrices(policy, model) == ["blocks.2.down.weight"]
    prepared = mezzo.Runtime(policy, "cpu").prepare(copy.deepcopy(model))
    grads = [flat(torch.autograd.grad(1024 * run(each), list(each.parameters()))) for each in (prepared, model)]
    assert relative_error(*grads) < 0.03


def test_tiny_gradients_are_judged_under_a_loss_scale():
    run = Batch(as_loss=True)
    policy = mezzo.tune(Stack(2), lambda model: 1e-5 * run(model), precision="fp16", tolerance=0.01, gradients=True)
    assert policy.keep_fp32 == ()


def test_a_measure_of_the_users_own():
    model = Stack()
    run = Batch()
    model.blocks[3].cancel()

    def largest(output, reference):
        return (output["logits"] - reference["logits"]).abs().max()

    def tuned(tolerance):
        return mezzo.tune(model, lambda m: {"logits": run(m)}, precision="bf16", tolerance=tolerance, error=largest)

    assert (tuned(100).keep_fp32, tuned(0.05).keep_fp32) == ((), ("blocks.3.down",))


def test_the_model_and_the_random_stream_are_left_as_they_were():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5), nn.Linear(8, 1))
    x = torch.randn(16, 8)
    before = copy.deepcopy(model)
    stream = torch.get_rng_state()
    policy = mezzo.tune(model, lambda m: m(x).square().mean(), precision="bf16-true", tolerance=0.1, gradients=True)
    assert policy.keep_fp32 == ()  # Each run drops the same activations.
    assert torch.equal(torch.get_rng_state(), stream)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(weight.grad is None for weight in model.parameters())
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in before.modules()]


def test_dropout_in_a_large_attention_is_no_error():
    model = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.1, batch_first=True)
    x = torch.randn(2, 80, 32)
    assert mezzo.tune(model, lambda m: m(x), precision="bf16", tolerance=0.01).keep_fp32 == ()


def test_a_tolerance_that_only_fp32_meets_is_said_and_the_best_is_given(caplog):
    model = Stack(blocks=2)
    run = Batch()
    policy = mezzo.tune(model, run, precision="bf16", tolerance=1e-9)
    assert "cannot meet a tolerance of 1e-09 short of fp32" in caplog.text
    assert error_under(policy, model, run) == pytest.approx(policy.tuning.error)
    assert policy.tuning.error < error_under("bf16", model, run) / 2


def test_what_was_asked_for_stays_and_masked_logits_are_no_error():
    run = Batch()
    start = mezzo.Policy.parse("bf16").replace(keep_fp32="head")
    policy = mezzo.tune(Stack(), lambda model: run(model).fill_diagonal_(-math.inf), precision=start, tolerance=0.02)
    assert policy == start
    assert "head  you asked for it" in str(policy)


def test_running_out_of_memory_is_not_blamed_on_the_precision():
    def run(model):
        batch = next(batches, None)
        if batch is None:
            torch.empty(2**60, dtype=torch.uint8)
        return batch(model)

    batches = iter([Batch()])
    with pytest.raises(RuntimeError, match="allocate"):
        mezzo.tune(Stack(1), run, precision="bf16", tolerance=0.01)


def test_the_result_saves_with_its_reasons(tmp_path):
    model = Stack()
    model.blocks[1].overflow()
    policy = mezzo.tune(model, Batch(), precision="fp16-true", tolerance=0.01)
    path = tmp_path / "policy.json"
    policy.save(path)
    assert str(mezzo.Policy.parse(path)) == str(policy)
    assert str(mezzo.Runtime(path, "cpu").policy) == "fp16-true with blocks.1.down in fp32"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"keep_fp32": ["head"]}))
    assert str(mezzo.Policy.parse(path)) == "fp16-true with head in fp32"


@given(st.data())
def test_the_globs_keep_exactly_the_chosen_layers(data):
    model = Stack(blocks=12)
    groups = find_layer_groups(model)
    chosen = data.draw(st.lists(st.sampled_from(groups), unique=True))
    wanted = {weight for group in chosen for weight in model.get_submodule(group.names[0]).parameters()}
    policy = mezzo.Policy.parse("fp16").replace(keep_fp32=tuple(Globs(model, groups).of(chosen)))
    assert find_kept(model, policy).parameters == wanted


def test_a_name_that_recurs_deeper_is_anchored():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    x = torch.randn(8, 4)
    policy = mezzo.tune(model, lambda model: model(1e6 * x), precision="fp16", tolerance=0.01)
    assert (policy.keep_fp32, kept_matrices(policy, model)) == (("^0",), ["0.weight"])


def test_a_run_that_calls_the_original_is_refused_before_it_changes_it():
    model = Stack(1)
    run = Batch(as_loss=True)
    with pytest.raises(UsageError, match="called the original model"):
        mezzo.tune(model, lambda _: run(model), precision="bf16", tolerance=0.1, gradients=True)
    assert all(weight.grad is None for weight in model.parameters())
    run(model)


def test_weights_that_forward_writes_and_pythons_draws_are_left_alone():
    model = nn.Sequential(nn.Embedding(8, 8, max_norm=0.1), nn.Linear(8, 8))
    tokens = torch.arange(8)
    before = flat(model.parameters())
    stream = random.getstate()
    assert mezzo.tune(model, lambda m: random.random() * m(tokens), precision="bf16", tolerance=0.02).keep_fp32 == ()
    assert torch.equal(flat(model.parameters()), before)
    assert random.getstate() == stream


def test_a_part_that_has_a_runtime_of_its_own_is_judged_against_fp32():
    model = Stack(2)
    model.blocks[1].cancel()
    mezzo.Runtime("bf16", "cpu").prepare(model.blocks[1])
    assert mezzo.tune(model, Batch(), precision="bf16", tolerance=0.03).keep_fp32 == ("blocks.1.down",)


def test_the_models_own_list_is_shown(tmp_path):
    model = Stack(2)
    model._keep_in_fp32_modules = ["head"]
    mezzo.tune(model, Batch(), precision="bf16-true", tolerance=0.1).save(tmp_path / "policy.json")
    assert "head  the model's own list keeps it" in str(mezzo.Policy.parse(tmp_path / "policy.json"))


def locked():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "gpt2"}, "takes a module"),
        ({"model": nn.ReLU()}, "no fp32 or 16-bit weights"),
        ({"model": nn.LazyLinear(2)}, "no values yet"),
        ({"model": locked()}, "cannot be copied"),
        ({"run": []}, "run must be a function"),
        ({"run": lambda model: {}}, "returned a dict"),
        ({"run": lambda model: torch.tensor(math.nan)}, "Even in fp32"),
        ({"precision": "fp32"}, "nothing to tune"),
        ({"precision": "fp16-true", "gradients": True}, "for inference"),
        ({"gradients": True}, "must return a loss"),
        ({"tolerance": -1}, "tolerance must be"),
        ({"error": lambda output, reference: "far"}, "must return one number"),
    ],
)
def test_bad_input(change, message):
    arguments = {"model": nn.Linear(2, 2), "run": lambda m: m(torch.ones(2)), "precision": "bf16", "tolerance": 0.1}
    with pytest.raises(UsageError, match=message):
        mezzo.tune(**arguments | change)


def test_a_layer_that_packing_spoils_is_kept_and_the_rest_are_packed():
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(3))).eval()
    batch = torch.randn(32, 64)
    # An outlier in each block takes all its levels, and the input that it multiplies is never on.
    model[0].weight.data[:, ::32] = 100
    batch[:, ::32] = 0
    policy = mezzo.tune(model, lambda model: model(batch), precision="int8", tolerance=0.02)
    assert (policy.frozen, policy.keep_fp32) == ("int8", ("0",))
    assert "66.7% of the weights are packed" in str(policy)
    assert all(type(weight) is nn.Parameter and weight.requires_grad for weight in model.parameters())
    with pytest.raises(UsageError, match="every layer of this model trains"):
        mezzo.tune(model, lambda model: model(batch).sum(), precision="int8", tolerance=0.02, gradients=True)
