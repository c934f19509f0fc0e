import copy
import dataclasses
import functools
import math
import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from mezzo import MezzoError, Runtime, hardware
from mezzo.engine import fp8, fp8_linear
from mezzo.kernels import triton
from tests.support import Call, cpu_runtime, flat, pretend_native, relative_error, tiny_policy

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {"fp8": "tensorwise", "fp8-rowwise": "rowwise"}
BF16_ROUNDING = 2**-8  # Each product's result is rounded to bf16.


@pytest.fixture(params=["emulated", "scaled_mm", pytest.param("cuda", marks=pytest.mark.gpu)])
def rt(request, monkeypatch):
    """A runtime on each route. PyTorch has a slow `_scaled_mm` for CPUs, which stands in for a GPU's."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")
        return Runtime(tiny_policy("fp8"), "cuda")
    if request.param == "scaled_mm":
        pretend_native(monkeypatch, "bf16", "fp8")
    return cpu_runtime("fp8")


def network():
    return nn.Sequential(nn.Linear(16, 32, bias=False), nn.ReLU(inplace=True), nn.Linear(32, 16))


def rounded(tensor, dtype):
    """The float64 values that `tensor` has in fp8, under one scale."""
    scale = (torch.finfo(dtype).max / tensor.detach().abs().max().double()).float()
    return (tensor.detach().float() * scale).to(dtype).double() / scale.double()


class Fp8Casts(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += any(arg is E4M3 for arg in (*args, *(kwargs or {}).values()))
        return func(*args, **(kwargs or {}))


def fp8_products(function, *args):
    """How many products in fp8 a forward pass makes, each with two operands to cast."""
    with Fp8Casts() as casts:
        function(*args)
    return casts.count / 2


def output_and_gradients(model, x):
    y = model(x)
    return flat([y, *torch.autograd.grad(y.square().sum(), [p for p in model.parameters() if p.requires_grad])])


def summary(caplog):
    (line,) = (message for message in caplog.messages if "converted" in message)
    return line


@pytest.mark.parametrize("tokens", [(), (1,), (3, 7), (64,)])
@pytest.mark.parametrize("magnitude", [1e-6, 1e6])
def test_all_three_matmuls_are_those_of_the_rounded_operands(rt, tokens, magnitude):
    layer = rt.prepare(nn.Linear(32, 48, bias=False))
    x = (magnitude * torch.randn(*tokens, 32, device=rt.device)).bfloat16().requires_grad_()
    grad = (magnitude * torch.randn(*tokens, 48, device=rt.device)).bfloat16().float()
    y = layer(x)
    y.backward(grad)

    x8, weight8, grad8 = rounded(x, E4M3), rounded(layer.weight, E4M3), rounded(grad, E5M2)
    assert (y.shape, y.dtype, layer.weight.grad.dtype) == (grad.shape, torch.float32, torch.float32)
    assert relative_error(y, x8 @ weight8.T) < BF16_ROUNDING
    assert relative_error(x.grad, grad8 @ weight8) < BF16_ROUNDING
    assert relative_error(layer.weight.grad, grad8.view(-1, 48).T @ x8.view(-1, 32)) < BF16_ROUNDING
    assert BF16_ROUNDING < relative_error(y, x.double() @ layer.weight.double().T) < 2**-4


@pytest.mark.parametrize("preset", RECIPES)
def test_the_bits_are_those_of_torchaos_own_layers(preset):
    model, x = network(), torch.randn(5, 16).bfloat16()
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(RECIPES[preset]), emulate=True)
    theirs = convert_to_float8_training(copy.deepcopy(model), config=config)
    theirs[1].inplace = False
    rt = cpu_runtime(preset)
    with rt.autocast():  # Neither the op rules nor autocast may round inside, in forward or in backward.
        ours = output_and_gradients(rt.prepare(model), x)
    assert torch.equal(ours, output_and_gradients(Call(lambda self, x: self.inner(x).float(), inner=theirs), x))


@pytest.mark.parametrize("preset", RECIPES)
def test_a_unit_gets_the_calls_that_torchaos_own_layers_make(monkeypatch, preset):
    def scaled_mm(a, b, scale_a, scale_b, **settings):
        operands = [(tensor.dtype, tensor.float().tolist()) for tensor in (a, b, scale_a, scale_b)]
        calls.append((operands, a.stride(), b.stride(), settings))
        return (a.float() * scale_a @ (b.float() * scale_b)).to(settings["out_dtype"])

    pretend_native(monkeypatch, "bf16", "fp8")
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    layer, x, calls = nn.Linear(16, 48), torch.randn(32, 16).bfloat16().requires_grad_(), []
    theirs = convert_to_float8_training(
        copy.deepcopy(layer), config=Float8LinearConfig.from_recipe_name(RECIPES[preset])
    )
    for each in (theirs, cpu_runtime(preset).prepare(layer)):
        each(x).float().square().sum().backward()
    assert (len(calls), calls[:3]) == (6, calls[3:])


def test_rowwise_scales_keep_a_small_token_beside_a_large_one():
    layer, x = nn.Linear(32, 16, bias=False), torch.randn(2, 32) * torch.tensor([[1e-4], [1e4]])
    exact = layer(x)[0]
    tensorwise, rowwise = (relative_error(cpu_runtime(preset).prepare(layer)(x)[0], exact) for preset in RECIPES)
    assert BF16_ROUNDING < rowwise < 2**-4 < tensorwise


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_rowwise_scales_hide_no_overflow(where, value):
    layer = cpu_runtime("fp8-rowwise").prepare(nn.Linear(16, 16, bias=False))
    x, grad = torch.randn(2, 5, 16)
    {"input": x, "weight": layer.weight.data, "gradient": grad}[where][2, 3] = value
    y = layer(x)
    y.backward(grad)
    assert y.isfinite().all() == (where == "gradient")
    assert layer.weight.grad.isfinite().all() == (where == "weight")


@pytest.mark.parametrize(
    ("preset", "sizes", "gains"),
    [
        ("fp8", (2048, 2048), True),
        ("fp8", (2048, 2032), False),
        ("fp8", (1280, 5120), True),
        ("fp8", (16, 8192), False),
        ("fp8-rowwise", (2048, 2048), False),
        ("fp8-rowwise", (8192, 2048), True),
    ],
)
def test_only_a_layer_that_is_large_enough_is_converted(caplog, device, preset, sizes, gains):
    rt = Runtime(preset, device)
    layer = rt.prepare(nn.utils.skip_init(nn.Linear, *sizes))
    assert ("too small to gain" in summary(caplog)) == ("nothing here runs in fp8" in summary(caplog)) == (not gains)
    assert f"harmonic mean of at least {rt.policy.fp8_min_width}" in str(rt)
    with torch.no_grad():
        assert fp8_products(layer, torch.ones(1, sizes[0], device=device)) == gains


def test_the_compiler_has_torchaos_guard_against_tritons_fp8_stores():
    script = (
        "import torch, mezzo; from torch._inductor.codegen.triton import TritonOverrides as ops;"
        "mezzo.Runtime('fp8', 'cpu').prepare(torch.nn.Linear(16, 16)); print(ops.minimum('a', 'b'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith("tl.where(")


@pytest.fixture
def fusing(monkeypatch):
    """Take the route of a GPU with fp8 and Triton, and count the graphs. Only the backend is another."""
    pretend_native(monkeypatch, "bf16", "fp8")
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(triton, "is_usable", lambda device: True)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    monkeypatch.setattr(fp8_linear, "_fused", functools.cache(fp8_linear._Fused))
    yield counter
    torch.compiler.reset()


def assert_as_unfused(model, x):
    with Fp8Casts() as casts:
        plain = output_and_gradients(model, x)
    assert casts.count
    assert torch.equal(output_and_gradients(model, x), plain)


def test_layers_of_one_shape_share_their_graphs_at_any_number_of_tokens(fusing):
    layers = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3)))
    model = cpu_runtime("fp8").prepare(
        Call(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=layers)
    )
    for tokens in range(5, 200, 16):
        assert_as_unfused(model, torch.randn(tokens, 16, requires_grad=True))
    assert fusing.frame_count == 4  # Forward and backward, for the first number of tokens and then for any.


def test_each_shape_has_the_compilers_limit_to_itself_and_runs_on_past_it(fusing):
    model = cpu_runtime("fp8").prepare(network())
    with torch._dynamo.config.patch(recompile_limit=1):
        for tokens in (16, 32):
            assert_as_unfused(model, torch.randn(tokens, 16))
    assert fusing.frame_count == 4


def test_casts_that_cannot_be_compiled_run_plainly_and_say_so_once(fusing, monkeypatch, caplog):
    def fail(graph, inputs):
        raise RuntimeError("Failed to find C compiler")

    fp8_linear._notice_unfused.cache_clear()
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=fail))
    assert_as_unfused(cpu_runtime("fp8").prepare(network()), torch.randn(16, 16))
    assert sum("casts could not be compiled" in message for message in caplog.messages) == 1


def test_a_compiled_model_holds_the_casts_in_its_own_graph(fusing):
    model, x = cpu_runtime("fp8").prepare(network()), torch.randn(16, 16)
    assert output_and_gradients(torch.compile(model, fullgraph=True), x).isfinite().all()
    assert fusing.frame_count == 1


def test_a_frozen_weight_and_a_fixed_input_cost_no_matmul():
    model = cpu_runtime("fp8").prepare(network())
    model[2].requires_grad_(False)
    with Fp8Casts() as casts:
        model(torch.randn(4, 16)).sum().backward()
    assert casts.count == 2 * 2 + 2  # In backward, one operand of each matmul is e5m2.


def test_a_unit_gets_whole_tiles_whatever_the_number_of_tokens(monkeypatch):
    pretend_native(monkeypatch, "bf16", "fp8")
    shapes, scaled_mm = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda a, b, **rest: shapes.append(b.shape) or scaled_mm(a, b, **rest))
    cpu_runtime("fp8").prepare(nn.Linear(16, 48))(torch.randn(3, 7, 16, requires_grad=True)).sum().backward()
    assert shapes == [(16, 48), (48, 16), (32, 16)]


def test_empty_and_all_zero_batches_give_finite_gradients(rt):
    layer = rt.prepare(nn.Linear(16, 32))
    for x in (torch.zeros(2, 0, 16, device=rt.device), torch.zeros(3, 16, device=rt.device)):
        y = layer(x)
        assert torch.equal(y, layer.bias.bfloat16().float().expand(*x.shape[:-1], 32))
        (0 * y).sum().backward()
        assert not layer.weight.grad.any()


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_saturation_hides_no_overflow(rt, where, value):
    if math.isinf(value) and torch.__version__ >= "2.12":  # Older versions give NaN, and torchao clamps first.
        assert torch.tensor(value).to(E4M3).float().abs() == 448
    layer = nn.Linear(16, 16, bias=False)
    layer, optimizer = rt.prepare(layer, torch.optim.SGD(layer.parameters(), lr=1))
    x, grad = torch.randn(2, 5, 16, device=rt.device)
    {"input": x, "weight": layer.weight.data, "gradient": grad}[where][2, 3] = value
    before = layer.weight.detach().clone()

    y = layer(x.requires_grad_())
    if where == "gradient":
        y.register_hook(lambda _: grad)  # The loss stays finite, so only backward can tell.
        assert not torch.autograd.grad(y.sum(), x, retain_graph=True)[0][2].isfinite().any()
    assert y.isfinite().all() == (where == "gradient")
    assert rt.updater(optimizer)(y.square().mean()).skipped
    torch.testing.assert_close(layer.weight, before, rtol=0, atol=0, equal_nan=True)


class OwnForward(nn.Linear):
    def forward(self, x):
        return super().forward(x)


def test_the_count_is_of_the_layers_that_really_run_in_fp8(caplog):
    def forward(self, x):
        for name in ("plain", "normed", "kept", "tied", "own", "patched", "other"):
            x = getattr(self, name)(x)
        return self.head(self.attention(x, x, x)[0]), self.wide(x.double())

    layers = {name: nn.Linear(16, 16) for name in ("plain", "kept", "tied", "patched", "other")}
    layers["tied"].weight = layers["kept"].weight
    layers["patched"].forward = lambda x: x
    cpu_runtime("bf16").prepare(layers["other"])
    model = Call(
        forward,
        **layers,
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        own=OwnForward(16, 16),
        attention=nn.MultiheadAttention(16, 1),
        head=nn.Linear(16, 10),
        wide=nn.Linear(16, 16).double(),
    )
    cpu_runtime("fp8", keep_fp32="kept").prepare(model)
    assert summary(caplog) == (
        "fp8: converted 2 of 4 linear layers; 1 stays bf16, with a size that is no multiple of 16 (head); "
        "1 stays unchanged, with quantised or float64 weights (wide)."
    )
    assert fp8_products(model, torch.randn(4, 16)) == 2


@pytest.mark.parametrize(
    ("model", "words"), [(nn.Conv1d(16, 16, 1), "nothing here runs in fp8"), (nn.LazyLinear(16), "0 of 1 .* lazy")]
)
def test_a_model_with_nothing_to_convert_is_told_so(caplog, model, words):
    cpu_runtime("fp8").prepare(model)
    assert re.search(words, summary(caplog))


def test_the_users_objects_stay_the_users():
    model, calls = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32)), []
    model[1].weight = model[0].weight
    model[1].register_forward_hook(lambda layer, args, y: calls.append(y.dtype))
    before = [*model.modules(), *model.parameters()], list(model.state_dict())
    cpu_runtime("fp8").prepare(model)
    assert fp8_products(model, torch.arange(4)) == 1
    assert list(map(id, [*model.modules(), *model.parameters()])) == list(map(id, before[0]))
    assert list(model.state_dict()) == before[1]
    assert (type(model[1]), calls) == (nn.Linear, [torch.bfloat16])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_in_fp8_on_its_own_weights(duplicate):
    model, x = cpu_runtime("fp8").prepare(network()), torch.randn(4, 16)
    expected, twin = model(x), duplicate(model)
    nn.init.zeros_(model[0].weight)
    assert torch.equal(twin(input=x), expected)
    assert fp8_products(cpu_runtime("bf16").prepare(twin), x) == 0


def test_preparing_again_converts_and_undoes():
    model, x = network(), torch.randn(4, 16)
    exact = model(x)
    for precision, kept, products in [("bf16", (), 0), ("fp8", (), 2), ("fp8", "0", 1), ("fp8", (), 2)]:
        assert fp8_products(cpu_runtime(precision, kept).prepare(model), x) == products
    assert torch.equal(cpu_runtime("fp32").prepare(model)(x), exact)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_values_of_training(rt, mode):
    model = rt.prepare(nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True))
    x = torch.randn(1, 3, 16, device=rt.device)
    trained = model(x)
    with mode():
        assert relative_error(model.eval()(x), trained) < BF16_ROUNDING
        assert fp8_products(model, x) == 2  # PyTorch's fused encoder would skip both layers.


def test_a_layer_runs_in_fp32_where_the_model_turns_autocast_off():
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.layer(x)

    model, x = Call(forward, layer=nn.Linear(16, 16)), torch.randn(4, 16)
    exact = model(x)
    assert torch.equal(cpu_runtime("fp8").prepare(model)(x), exact)


def test_lora_trains_over_a_frozen_bf16_base(rt):
    model = inject_adapter_in_model(LoraConfig(r=4, target_modules=["0", "2"]), network().bfloat16())
    model, optimizer = rt.prepare(model, torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03))
    update, (x, target), losses = rt.updater(optimizer), torch.randn(2, 4, 16, device=rt.device), []
    for _ in range(30):
        losses.append(F.mse_loss(model(x), target))
        update(losses[-1])
    assert losses[-1] < losses[0] / 4
    assert (fp8_products(model, x), model[0].base_layer.weight.dtype) == (2, torch.bfloat16)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_gradient(rt, reentrant):
    plain, x = network(), torch.randn(5, 16, device=rt.device, requires_grad=True)
    checkpointed = Call(lambda self, x: checkpoint(self.inner, x, use_reentrant=reentrant), inner=copy.deepcopy(plain))
    for model in rt.prepare(plain, checkpointed):
        model(x).square().sum().backward()
    assert torch.equal(*(flat(p.grad for p in model.parameters()) for model in (plain, checkpointed)))


def test_one_compiled_graph_gives_the_eager_result(rt):
    torch.compiler.reset()
    inner = Call(lambda self, x: checkpoint(self.inner, x, use_reentrant=False), inner=network())
    model, x = rt.prepare(inner), torch.randn(5, 16, device=rt.device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    assert torch.equal(output_and_gradients(compiled, x), output_and_gradients(model, x))
    assert counter.frame_count == 1


@pytest.mark.real_gpu("fp8 and Triton")
@pytest.mark.skipif(hardware.Format.FP8 not in hardware.native_formats(hardware.devices()[0]), reason="no fp8 unit")
@pytest.mark.parametrize("preset", RECIPES)
def test_compiled_gpu_kernels_round_alike_and_hide_no_overflow(preset):
    torch.compiler.reset()
    layer, x = (
        Runtime(tiny_policy(preset), "cuda").prepare(nn.Linear(64, 64)),
        torch.randn(37, 64, device="cuda").bfloat16(),
    )
    with Fp8Casts():  # Under a mode, nothing is fused.
        plain = output_and_gradients(layer, x)
    overflowing = x.index_fill(1, x.new_zeros(1, dtype=torch.long), math.inf)
    for model in (layer, torch.compile(layer, fullgraph=True)):
        assert relative_error(output_and_gradients(model, x), plain) < 2**-4  # The gradient is rounded again.
        assert relative_error(model(x), plain[: x.numel()].view_as(x)) < 2 * BF16_ROUNDING
        assert not model(overflowing).isfinite().any()


def test_second_derivatives_and_function_transforms_are_refused_by_name():
    layer, x = cpu_runtime("fp8").prepare(nn.Linear(16, 16)), torch.randn(4, 16, requires_grad=True)
    with pytest.raises(MezzoError, match=r"second derivative.*keep_fp32"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
    with pytest.raises(MezzoError, match=r"torch\.func.*bf16"):
        torch.func.vmap(layer)(x)


def test_what_cannot_run_names_what_would(monkeypatch):
    with pytest.raises(MezzoError, match="Use bf16"):
        fp8.check_available(torch.device("mps"))
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(MezzoError, match="'fp8' extra: pip install"):
        cpu_runtime("fp8")


@pytest.mark.parametrize(("capability", "has_unit"), [((8, 6), False), ((8, 9), True), ((9, 0), True)])
def test_the_unit_arrives_with_capability_8_9(monkeypatch, capability, has_unit):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert (hardware.Format.FP8 in hardware.native_formats(torch.device("cuda", 0))) == has_unit


def test_other_presets_never_import_torchao():
    script = "import sys, torch, mezzo; mezzo.Runtime('bf16').prepare(torch.nn.Linear(16, 16)); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "mezzo.engine.fp8" in modules
    assert "torchao" not in modules
