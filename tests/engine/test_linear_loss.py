"""`linear_cross_entropy` against the plain head and loss in float64."""

import copy
import functools
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import MezzoError, Policy, Runtime, linear_cross_entropy, predict_memory
from mezzo.kernels.linear_cross_entropy import chunks, softmax
from tests.pretend_cuda import counters
from tests.support import TRAINING_PRESETS, OpLog, cpu_runtime, pretend_native, relative_error

WORDS = 203
WIDTH = 24
TOKENS = 96


def small_chunks(rows=16):
    """So that a small problem has many chunks, blocks and tiles."""
    return mock.patch.multiple(chunks, SMALLEST_CHUNK=0, _FEWEST_ROWS=rows, _MOST_ROWS=rows)


@pytest.fixture
def chunked(monkeypatch):
    monkeypatch.setattr(softmax, "_SMALLEST_BLOCK", 4 * WORDS)
    with small_chunks():
        yield


def plain(hidden, weight, targets, bias=None, logit_scale=1.0, soft_cap=None, **options):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logits = logits if soft_cap is None else soft_cap * torch.tanh(logits / soft_cap)
    loss = F.cross_entropy(logits.reshape(-1, len(weight)), targets.reshape(-1), **options)
    return loss.view(targets.shape) if options.get("reduction") == "none" else loss


class Tied(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)
        if tied:
            self.head.weight = self.table.weight
        for parameter in self.parameters():  # Every preset stores these values exactly.
            parameter.data = (parameter.data / 2).bfloat16().float()

    def forward(self, tokens, loss_of=None):
        hidden = self.mix(self.table(tokens))
        return hidden if loss_of is None else self.loss(hidden, tokens, loss_of)

    def loss(self, hidden, tokens, loss_of):
        return loss_of(hidden, self.head.weight, targets_of(tokens), bias=self.head.bias)


def tokens(seed=0):
    return torch.randint(WORDS, (4, TOKENS // 4), generator=torch.Generator().manual_seed(seed))


def targets_of(tokens):
    return torch.where(tokens % 5 == 0, -100, (7 * tokens) % WORDS)


def gradients(model):
    return [parameter.grad.cpu() for parameter in model.parameters() if parameter.requires_grad]


def exact_gradients(model, loss_of=plain, factor=1.0):
    exact = copy.deepcopy(model).double()
    loss = exact(tokens(), loss_of)
    (factor * loss).backward()
    return loss, gradients(exact)


def assert_close(found, exact, dtype, gaps=1.5):
    assert max(map(relative_error, found, exact)) < max(gaps * torch.finfo(dtype).eps, 2e-6)


@settings(max_examples=120)
@given(
    shape=st.lists(st.integers(1, 7), max_size=3),
    words=st.integers(2, 70),
    width=st.integers(1, 20),
    rows=st.integers(1, 40),
    dtype=st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]),
    trains=st.tuples(st.booleans(), st.booleans(), st.sampled_from([None, False, True])),
    options=st.fixed_dictionaries(
        {
            "reduction": st.sampled_from(["mean", "sum", "none"]),
            "ignore_index": st.sampled_from([-100, 1]),
            "label_smoothing": st.sampled_from([0.0, 0.1]),
            "logit_scale": st.sampled_from([1.0, 0.25]),
            "soft_cap": st.sampled_from([None, 3.0]),
        }
    ),
)
def test_it_equals_the_plain_head_and_loss(shape, words, width, rows, dtype, trains, options):
    torch.manual_seed(words)
    # Quarters give logits that every dtype holds exactly.
    operands = [(torch.randint(-2, 3, size) / 4).to(dtype) for size in ([*shape, width], [words, width], [words])]
    targets = torch.randint(words, shape).where(torch.rand(shape) < 0.8, options["ignore_index"])
    factor = (torch.rand(shape if options["reduction"] == "none" else ()) + 0.5).double()

    def results(loss_of, dtype):
        hidden, weight, bias = [
            None if wanted is None else operand.to(dtype, copy=True).requires_grad_(wanted)
            for operand, wanted in zip(operands, trains, strict=True)
        ]
        loss = loss_of(hidden, weight, targets, bias=bias, **options)
        inputs = [part for part in (hidden, weight, bias) if part is not None and part.requires_grad]
        return loss, torch.autograd.grad(loss, inputs, factor.to(loss.dtype)) if inputs else ()

    exact, exact_grads = results(plain, torch.float64)
    with small_chunks(rows):
        found, grads = results(linear_cross_entropy, dtype)
    assert found.dtype is torch.promote_types(dtype, torch.float32)
    torch.testing.assert_close(found, exact.to(found.dtype), equal_nan=True)
    for grad, exact_grad in zip(grads, exact_grads, strict=True):
        terms = 1 if options["reduction"] == "mean" else targets.numel() ** 0.5
        assert grad.dtype is dtype
        assert (grad - exact_grad).abs().max() <= 4 * torch.finfo(dtype).eps * max(exact_grad.abs().max(), terms)


@pytest.mark.parametrize("place", ["model", "region", "outside"])
@pytest.mark.parametrize("precision", TRAINING_PRESETS)
@pytest.mark.parametrize("in_chunks", [False, True])
def test_it_follows_the_preset_wherever_it_is_called(precision, place, in_chunks):
    model = Tied()
    exact, exact_grads = exact_gradients(model, factor=0.3)
    rt = cpu_runtime(precision)
    rt.prepare(model)
    with small_chunks() if in_chunks else nullcontext():
        if place == "model":
            loss = model(tokens(), linear_cross_entropy)
        else:
            with rt.autocast() if place == "region" else nullcontext():
                loss = Tied.loss(model, model(tokens()), tokens(), linear_cross_entropy)
    (0.3 * loss).backward()
    dtype = torch.float16 if rt.policy.tf32 else rt.policy.compute
    assert loss.dtype is torch.float32
    assert_close([loss, *gradients(model)], [exact, *exact_grads], dtype)


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize(
    ("precision", "keep_fp32", "region", "dtype"),
    [
        ("bf16", (), None, torch.bfloat16),
        ("bf16-true", (), None, torch.bfloat16),
        ("bf16-true", (), "mezzo", torch.bfloat16),
        ("bf16-true", ("head",), None, torch.float32),
        ("bf16", ("head",), "mezzo", torch.float32),
        ("bf16", (), "off", torch.float32),
        ("fp32", (), None, torch.float32),
        (None, (), "torch", torch.bfloat16),
    ],
)
def test_its_three_matmuls_run_in_the_heads_dtype(monkeypatch, precision, keep_fp32, region, dtype):
    pretend_native(monkeypatch, "bf16")
    rt = precision and cpu_runtime(precision, keep_fp32)
    model = rt.prepare(Tied(tied=False)) if rt else Tied(tied=False)
    hidden = model(tokens()).detach().requires_grad_()
    inner = torch.autocast("cpu", enabled=region == "torch") if region in ("off", "torch") else nullcontext()
    with rt.autocast() if region in ("mezzo", "off") else nullcontext(), inner, OpLog() as log:
        loss = linear_cross_entropy(hidden, model.head.weight, targets_of(tokens()))
    assert set(log.dtypes("mm", "addmm", "addmm_")) == {dtype}
    with OpLog() as log:
        loss.backward()
    assert log.dtypes("mm", "addmm", "addmm_") == []


@pytest.mark.parametrize("native", [(), ("bf16",)])
def test_a_bf16_weights_gradient_is_summed_in_fp32(monkeypatch, native):
    pretend_native(monkeypatch, *native)
    weight = torch.zeros(3, 4, dtype=torch.bfloat16, requires_grad=True)
    hidden = torch.ones(600, 4, dtype=torch.bfloat16)
    with small_chunks(rows=1):  # In bf16, this sum would stop at 256.
        linear_cross_entropy(hidden, weight, torch.zeros(600, dtype=torch.int64), reduction="sum").backward()
    assert relative_error(weight.grad, torch.tensor([[-400.0], [200.0], [200.0]]).expand(3, 4)) < 2**-7


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_fp16s_small_gradients_do_not_underflow(reduction, is_frozen):
    """Most words have a chance of 1e-5, which fp16 holds to two digits, and the mean then divides that by 64."""
    torch.manual_seed(0)
    head = nn.Linear(8, 100_000, bias=False).requires_grad_(not is_frozen)
    hidden = torch.randn(64, 8, requires_grad=True)
    targets = torch.randint(64, (64,))
    inputs = [hidden] if is_frozen else [hidden, head.weight]
    exact = torch.autograd.grad(2**-16 * plain(hidden.double(), head.weight.double(), targets), inputs)
    with Runtime("fp16", "cpu").autocast():
        loss = linear_cross_entropy(hidden, head.weight, targets, reduction=reduction).mean()
    found = torch.autograd.grad(2**-16 * loss, inputs)
    assert_close(found, exact, torch.float16)
    assert_close([found[-1][-1000:]], [exact[-1][-1000:]], torch.float16)


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_backward_gives_the_same_bits(precision, reduction):
    model = cpu_runtime(precision).prepare(Tied(tied=False))
    loss = 0.3 * model(tokens(), functools.partial(linear_cross_entropy, reduction=reduction)).mean()
    passes = []
    for retain_graph in (True, True, False):
        model.zero_grad()
        loss.backward(retain_graph=retain_graph)
        passes.append([grad.clone() for grad in gradients(model)])
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)  # It writes to what backward has handed out.
    assert all(map(torch.equal, passes[0] * 2, passes[1] + passes[2]))
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


@pytest.mark.usefixtures("chunked")
def test_int8_activations_leave_the_heads_gradient_exact():
    def before_a_matmul(model, hidden, *args, **kwargs):
        """Each matmul has the nodes that lead to it packed."""
        return model.mix(hidden * linear_cross_entropy(hidden, *args, **kwargs)).mean()

    def passes(activations):
        model = Runtime(Policy.parse("bf16-true").replace(activations=activations), "cpu").prepare(Tied(tied=False))
        loss = model(tokens().repeat(4, 1), functools.partial(before_a_matmul, model))
        return [torch.autograd.grad(loss, model.head.weight, retain_graph=True)[0] for _ in range(2)]

    first, second = passes("int8")
    exact = passes(None)[0]
    assert torch.equal(first, second)
    # The later product is packed, which moves the loss's factor alone.
    assert relative_error(first / first.norm(), exact / exact.norm()) < 2**-7


@pytest.mark.usefixtures("chunked")
def test_released_gradients_with_clipping_take_the_same_step():
    def step(release_gradients):
        rt = cpu_runtime("bf16")
        model = rt.prepare(Tied())
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        rt.updater(optimizer, clip_norm=0.01, release_gradients=release_gradients)(
            model(tokens(), linear_cross_entropy)
        )
        return [new - old for new, old in zip(model.parameters(), Tied().parameters(), strict=True)]

    assert max(map(relative_error, step(True), step(False))) < 1e-3


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("precision", ["fp32", "bf16-true", "fp16"])
def test_a_gradient_penalty_is_differentiated(precision):
    def penalty(model, loss_of):
        grads = torch.autograd.grad(model(tokens(), loss_of), list(model.parameters()), create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        return gradients(model)

    rt = cpu_runtime(precision)
    found = penalty(rt.prepare(Tied()), linear_cross_entropy)
    assert_close(found, penalty(Tied().double(), plain), rt.policy.compute, gaps=4)


@pytest.mark.usefixtures("chunked")
def test_torch_func_gives_each_examples_gradient():
    def each(loss_of):
        return torch.vmap(torch.func.grad(loss_of, argnums=1), (0, None, 0))(hidden, weight, tokens())

    hidden = torch.randn(*tokens().shape, WIDTH)
    weight = torch.randn(WORDS, WIDTH)
    torch.testing.assert_close(each(linear_cross_entropy), each(plain))


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("precision", ["bf16-true", "fp16"])
def test_checkpointing_changes_no_bit(precision, reentrant):
    def run(wrap):
        rt = cpu_runtime(precision)
        model = rt.prepare(Tied(tied=False))
        with rt.autocast():
            loss = wrap(lambda hidden: Tied.loss(model, hidden, tokens(), linear_cross_entropy), model(tokens()))
        loss.backward()
        return gradients(model)

    assert all(map(torch.equal, run(functools.partial(checkpoint, use_reentrant=reentrant)), run(lambda f, x: f(x))))


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize(
    ("precision", "keep_fp32", "reduction"),
    [("bf16", (), "mean"), ("bf16-true", (), "none"), ("fp16", (), "mean"), ("bf16-true", ("head",), "sum")],
)
def test_it_compiles_into_one_graph(precision, keep_fp32, reduction):
    def loss_of(*args, **kwargs):
        return linear_cross_entropy(*args, **kwargs, reduction=reduction).sum()

    def run(compile):
        model = cpu_runtime(precision, keep_fp32).prepare(Tied(tied=False))
        loss = compile(model)(tokens(), loss_of)
        (0.3 * loss).backward()
        return [loss, *gradients(model)]

    torch.compiler.reset()
    compiled = run(functools.partial(torch.compile, backend="aot_eager", fullgraph=True))
    assert max(map(relative_error, compiled, run(lambda model: model))) < 1e-6


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16-true"])
def test_with_every_target_ignored_the_gradients_are_zero(precision):
    model = cpu_runtime(precision).prepare(Tied())
    ignored = torch.full_like(tokens(), -100)
    mean = linear_cross_entropy(model(tokens()), model.head.weight, ignored, bias=model.head.bias)
    total = linear_cross_entropy(model(tokens()), model.head.weight, ignored, reduction="sum")
    assert mean.isnan()
    assert total == 0
    (mean + total / torch.tensor(0)).backward()
    assert not any(map(torch.any, gradients(model)))


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradient_it_takes_one_matmul_for_each_chunk(mode):
    model = Tied()
    hidden = model(tokens())
    with mode(), OpLog() as log:
        loss = linear_cross_entropy(hidden, model.head.weight, targets_of(tokens()))
    assert len(log.dtypes("mm", "addmm_", "linear")) == TOKENS // 16
    torch.testing.assert_close(loss, plain(hidden, model.head.weight, targets_of(tokens())))


@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("target", [WORDS, -1])
def test_a_target_out_of_range_is_an_error(target):
    with pytest.raises(IndexError, match=f"Target {target} is out of bounds"):
        linear_cross_entropy(torch.ones(2, WIDTH), torch.ones(WORDS, WIDTH), torch.tensor([0, target]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": torch.ones(4, 9)}, "as nn.Linear holds it"),
        ({"targets": torch.ones(3, 2, dtype=torch.int64)}, r"leading axes, \[2, 3\]"),
        ({"targets": torch.ones(2, 3)}, "as integers"),
        ({"bias": torch.ones(4)}, "each of 9 classes"),
        ({"reduction": "avg"}, "Unknown reduction"),
        ({"label_smoothing": 2}, "from 0 to 1"),
        ({"soft_cap": 0}, "above 0"),
        ({"logit_scale": torch.ones(())}, "multiply hidden"),
    ],
)
def test_wrong_arguments_are_refused_by_name(changes, message):
    right = {"hidden": torch.ones(2, 3, 4), "weight": torch.ones(9, 4), "targets": torch.ones(2, 3, dtype=torch.int64)}
    with pytest.raises(MezzoError, match=message):
        linear_cross_entropy(**right | changes)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true"])
def test_the_peak_is_a_byte_for_each_logit(precision, device):
    """Called outside any region, where other arithmetic on a lean weight would make an fp32 copy of it."""

    def loss(head, _):
        hidden = torch.zeros(4096, 1024, requires_grad=True)
        return linear_cross_entropy(hidden, head.weight, torch.zeros(4096, dtype=torch.int64))

    build = functools.partial(nn.Linear, 1024, 65536, bias=False)
    sgd = functools.partial(torch.optim.SGD, lr=1.0, foreach=False)
    row = predict_memory(build, loss, precision=precision, device=device, optimizer=sgd)[precision]
    hidden_bytes = 4 * 4096 * 1024
    assert 0.25 < (row.peak - row.weights - row.gradients - hidden_bytes) / (4096 * 65536) <= 1


@pytest.mark.gpu
@pytest.mark.usefixtures("chunked")
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", "bf16-true"])
def test_on_cuda_it_is_right_and_never_waits(precision):
    model = Tied()
    exact, exact_grads = exact_gradients(model)
    rt = Runtime(precision, "cuda")
    rt.prepare(model)
    batch = tokens().cuda()
    model(batch, linear_cross_entropy)  # A Triton kernel is checked at its first use.
    with counters.waits() as waits:
        loss = model(batch, linear_cross_entropy)
    loss.backward()
    assert waits == []
    assert_close([loss.cpu(), *gradients(model)], [exact, *exact_grads], rt.policy.compute)
