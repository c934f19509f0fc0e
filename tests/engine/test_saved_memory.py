"""The op rules cost no memory in a lean model, and no accuracy where it counts."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from benchmarks.memory.activations import CASES, SETTINGS, kept_bytes, measure, prepared
from mezzo import Runtime
from tests.support import Call, flat, pretend_native, relative_error

BF16, FP32 = torch.bfloat16, torch.float32
CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast")


@pytest.mark.parametrize("name", CASES)
def test_a_lean_model_keeps_what_plain_bf16_does(device, name):
    plain, lean = (measure(CASES[name], SETTINGS[key], torch.device(device)) for key in ("plain bf16", "bf16-true"))
    assert 0.75 * plain < lean <= 1.05 * plain


@pytest.mark.parametrize("precision", ["bf16-split", "bf16-compact"])
@pytest.mark.parametrize("natives", [(), ("bf16",)])
def test_so_it_does_in_each_lean_preset_on_any_cpu(monkeypatch, precision, natives):
    pretend_native(monkeypatch, *natives)
    case = CASES["gpt2-eager"]
    assert measure(case, functools.partial(prepared, precision), CPU) <= 1.05 * measure(
        case, SETTINGS["plain bf16"], CPU
    )


@pytest.mark.parametrize("name", ["gpt2-eager", "bert-eager", "diffusers-unet"])
def test_a_mixed_preset_keeps_no_more_than_cuda_autocast_on_either_device(cuda, monkeypatch, name):
    pretend_native(monkeypatch, "bf16")
    most = measure(CASES[name], SETTINGS["autocast"], torch.device(cuda))
    for precision in ("bf16", "fp16"):
        assert max(measure(CASES[name], SETTINGS[precision], torch.device(d)) for d in (cuda, CPU)) <= 1.001 * most


def test_a_prediction_for_cuda_has_the_saving():
    def activations(precision):
        case = CASES["gpt2-sdpa"]
        prediction = mezzo.predict_memory(
            case.model,
            lambda model, rows: model(*case.inputs(rows)).last_hidden_state.mean(),
            batch_size=64,
            precision=precision,
            device="cuda",
        )
        return next(iter(prediction.values())).activations

    # Plain bf16 keeps 57 bytes where CUDA's autocast keeps 86.
    assert activations("bf16-true") < 0.7 * activations("bf16")


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


class Block(nn.Module):
    """One of each: a norm of 16 bits and of fp32, attention by hand, a polynomial, and a square."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(32, 32) for _ in range(3))
        self.norm, self.groups = nn.LayerNorm(32), nn.GroupNorm(2, 16)

    def forward(self, x):
        h = self.norm(x + self.first(x))
        h = (h @ h.mT / 32).softmax(-1) @ self.second(h)
        h = self.groups(gelu(h).mT.contiguous().mT)
        return self.third(F.relu(h).square())


def gradient(model, x, run=lambda model, x: model(x)):
    model.zero_grad()
    run(model, x).sin().sum().backward()
    return flat(p.grad.float() for p in model.parameters())


def under_hooks(hooks):
    def run(model, x):
        with hooks():
            return model(x)

    return run


WAYS = {
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "save_on_cpu": under_hooks(torch.autograd.graph.save_on_cpu),
    "contiguous": under_hooks(lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t)),
    "no hooks": under_hooks(lambda: torch.autograd.graph.disable_saved_tensors_hooks("Off.")),
    "compiled": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
}


@pytest.fixture
def block(device):
    exact = Block().to(device)
    x = torch.randn(4, 16, 32, device=device, requires_grad=True)
    return Runtime("bf16-true", device).prepare(copy.deepcopy(exact)), exact, x


@pytest.mark.parametrize("way", WAYS)
def test_gradients_follow_fp32_however_tensors_are_saved(block, way):
    model, exact, x = block
    expected = gradient(exact, x)
    assert relative_error(gradient(model, x), expected) < 2**-4
    assert relative_error(gradient(model, x, WAYS[way]), expected) < 2**-4


def test_second_derivatives_and_func_follow_fp32(block):
    def second(model):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    def by_func(model):
        return torch.vmap(torch.func.grad(lambda row: model(row[None]).sin().sum()))(x.detach())

    model, exact, x = block
    assert relative_error(second(model), second(exact)) < 2**-2
    assert relative_error(by_func(model), by_func(exact)) < 2**-3


def test_outer_hooks_are_handed_all_that_is_kept(block):
    model, _, x = block
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda _: None):
        assert kept_bytes(model, [x]) <= 4 * x[..., 0].numel()  # The fp32 stream's means.


def test_a_compiled_model_keeps_no_more_than_an_eager_one():
    def compiled(model, device):
        return torch.compile(prepared("bf16-true", model, device), backend="aot_eager_decomp_partition", dynamic=False)

    def saved_bytes(forward):
        storages = set()
        with torch.autograd.graph.saved_tensors_hooks(lambda t: storages.add(t.untyped_storage()), lambda _: None):
            forward(torch.randn(512, 32))
        return sum(storage.nbytes() for storage in storages)

    def build():
        layers = {"up": nn.Linear(32, 128), "norm": nn.LayerNorm(128), "down": nn.Linear(128, 32)}
        return Call(lambda self, x: self.down(gelu(self.norm(self.up(x)))), **layers)

    assert saved_bytes(compiled(build(), CPU)) <= saved_bytes(SETTINGS["plain bf16"](build(), CPU))


def inside(precision, device, function):
    model = Runtime(precision, device).prepare(Call(lambda self, x: function(x).dtype))
    return model(torch.ones(2, 4, 4, dtype=BF16, device=device, requires_grad=True))


STILL_FP32 = {
    "a square": lambda x: x.pow(2),
    "a polynomial": lambda x: x + 0.5 * x**3,
    "a term of a sum": lambda x: torch.mean(x + x**2),
    "a term of a logit": lambda x: torch.cos(x + x**3),
    "no term": lambda x: torch.tanh(x**2),
    "a probability": lambda x: x.softmax(-1),
    "a norm of fp32": lambda x: F.layer_norm(x.float(), (4,)),
    "a norm with an fp32 weight": lambda x: F.layer_norm(x, (4,), x.new_ones(4, dtype=FP32)),
}


@pytest.mark.parametrize("name", STILL_FP32)
def test_what_may_be_a_loss_stays_fp32(device, name):
    assert inside("bf16-true", device, STILL_FP32[name]) is FP32


@pytest.mark.parametrize("function", [gelu, lambda x: F.layer_norm(x, (4,)), lambda x: F.group_norm(x, 2)])
def test_only_a_lean_model_narrows(device, function):
    assert [inside(precision, device, function) for precision in ("bf16-true", "bf16")] == [BF16, FP32]


@pytest.mark.parametrize("function", [torch.log, torch.square, F.softplus, lambda x: F.mse_loss(x, x.flip(0))])
def test_a_16_bit_source_gives_the_very_gradient_of_its_copy(device, function):
    x = torch.rand(64, 8, device=device).bfloat16().T.requires_grad_()
    model = Runtime("bf16-true", device).prepare(Call(lambda self, x: function(x)))
    found, expected = (torch.autograd.grad(y.sum(), x)[0] for y in (model(x), function(x.float())))
    assert torch.equal(found, expected)


def test_a_source_that_is_overwritten_is_refused_as_in_fp32(device):
    def forward(self, x):
        h = 2 * x
        result = h.log()
        h.add_(1)
        return result

    output = Runtime("bf16-true", device).prepare(Call(forward))(
        torch.ones(4, device=device).bfloat16().requires_grad_()
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_an_offset_in_an_fp32_stream_does_not_spoil_a_norms_gradient(device):
    exact = Call(lambda self, x: self.norm(x + 1000), norm=nn.LayerNorm(64)).to(device)
    x, slope = torch.randn(2, 8, 64, device=device)
    model = Runtime("bf16-true", device).prepare(copy.deepcopy(exact))
    found, expected = (torch.autograd.grad(m(x.requires_grad_()), m.norm.weight, slope)[0] for m in (model, exact))
    assert relative_error(found, expected) < 2**-6


@pytest.mark.parametrize("dropout", [0, 1e-9])
def test_confident_attention_keeps_its_gradient(device, dropout):
    def attend(self, scores):
        return F.dropout(scores.softmax(-1), dropout) @ torch.eye(8, dtype=scores.dtype, device=device)[None]

    scores = (9 * torch.eye(8, device=device))[None].bfloat16().requires_grad_()
    model = Runtime("bf16-true", device).prepare(Call(attend))
    found, expected = (
        torch.autograd.grad(y[0].trace(), scores)[0] for y in (model(scores), attend(None, scores.double()))
    )
    assert relative_error(found, expected) < 2**-6  # In plain bf16 the diagonal's is 0.


@pytest.mark.parametrize("name", ["gpt2-eager-dropout", "bert-eager-dropout", "bert-eager"])
def test_attention_by_hand_gains_from_int8(name):
    plain, packed = (measure(CASES[name], SETTINGS[key], CPU) for key in ("plain bf16", "with int8"))
    assert packed <= 0.6 * plain


@pytest.mark.parametrize("fill", [lambda x: x.bernoulli_(0.7).div_(0.7), lambda x: x.uniform_(2, 3)])
def test_a_factor_is_kept_exactly_whether_it_is_a_dropouts_mask_or_not(fill):
    x = torch.randn(64, 128).T.requires_grad_()
    factor = fill(torch.empty_like(x))
    model = Call(lambda self, x: self.out(x * factor), out=nn.Linear(64, 8))
    packed = Runtime(mezzo.Policy.parse("fp32").replace(activations="int8"), CPU).prepare(copy.deepcopy(model))
    assert torch.equal(*(torch.autograd.grad(m(x).sum(), x)[0] for m in (packed, model)))


def test_a_prediction_keeps_a_byte_for_each_value_of_a_mask():
    def activations(rate):
        model = Call(
            lambda self, x: self.out(F.dropout(self.first(x), rate)), first=nn.Linear(8, 64), out=nn.Linear(64, 1)
        )
        model = Call(lambda self, x: sum(self.inner(x) for _ in range(32)), inner=model)
        prediction = mezzo.predict_memory(
            model, lambda m, rows: m(torch.ones(rows, 8)).sum(), batch_size=1024, precision="bf16-minimal", device="cpu"
        )
        return prediction["bf16-minimal"].activations

    assert 1 <= (activations(0.1) - activations(0)) / (32 * 1024 * 64) < 1.25
