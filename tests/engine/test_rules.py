import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.attention.bias import causal_lower_right

from mezzo._torch import dispatcher
from mezzo.engine.op_table import RULES
from tests.support import HALF_DTYPES, PRESETS, Call, OpLog, cpu_runtime, pretend_native, relative_error

UNARY = """
    acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt square sum prod norm
    mean var std sqrt tanh sin cos abs max trace
"""
OPS = {
    **{f"torch.{name}": getattr(torch, name) for name in UNARY.split()},
    **{f"Tensor.{name}": getattr(torch.Tensor, name) for name in UNARY.split()},
    **{f.__name__: f for f in (F.softplus, F.normalize, F.gelu, F.silu, F.pdist, torch.linalg.vector_norm)},
    **{f.__name__: lambda x, f=f: f(x, -1) for f in (F.softmax, F.log_softmax, F.softmin, torch.logsumexp)},
    **{f.__name__: lambda x, f=f: f(x, 0) for f in (torch.cumsum, torch.cumprod)},
    **{f.__name__: lambda x, f=f: f(x, (4,)) for f in (F.layer_norm, F.rms_norm)},
    **{f.__name__: lambda x, f=f: f(x, x) for f in (F.mse_loss, F.l1_loss, F.cosine_similarity, torch.cdist)},
    **{f.__name__: lambda x, f=f: f(x.float(), x) for f in (F.linear, torch.mm, torch.atan2, torch.tensordot)},
    "x ** 2": lambda x: x**2,
    "2 ** x": lambda x: 2**x,
    "2 / x": lambda x: 2 / x,
    "x @ x": lambda x: x.float() @ x,
    "einsum": lambda x: torch.einsum("ij,jk", [x.float(), x]),
    "addcmul": lambda x: torch.addcmul(x, x, x),
    "group_norm": lambda x: F.group_norm(x, 2),
    "interpolate": lambda x: F.interpolate(x.view(1, 1, 4, 4), scale_factor=2),
    "reflect": lambda x: F.pad(x, (1, 1), mode="reflect"),
    "avg_pool3d": lambda x: F.avg_pool3d(x.view(1, 1, 4, 4), 1),
    "conv1d": lambda x: F.conv1d(x.float(), weight=x.view(1, 4, 4)),
    "sum(dtype=)": lambda x: x.sum(dtype=x.dtype),
    "float64": lambda x: (x.double() @ x.double()).exp(),
    "integers": lambda x: x.long().sum(),
}


def dtype_under_cuda_autocast(op, dtype):
    with FakeTensorMode(), torch.no_grad():
        x = torch.empty(4, 4, dtype=dtype, device="cuda")
        # torch.autocast would turn itself off on a machine with no GPU.
        torch.set_autocast_enabled("cuda", True)
        torch.set_autocast_dtype("cuda", dtype)
        try:
            return op(x).dtype
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", torch.float16)


@pytest.mark.parametrize(("precision", "dtype"), HALF_DTYPES.items())
def test_ops_return_the_dtypes_that_they_do_under_cuda_autocast(precision, dtype):
    x = torch.rand(4, 4).to(dtype)
    with cpu_runtime(precision).autocast():
        found = {name: op(x).dtype for name, op in OPS.items()}
    expected = {name: dtype_under_cuda_autocast(op, dtype) for name, op in OPS.items()}
    assert found == expected | {"rms_norm": torch.float32}  # In torch 2.11, CUDA's autocast does not yet widen it.
    with torch.autocast("cpu", dtype):
        assert x.softmax(-1).dtype is dtype  # The difference that the rules remove.


def test_every_public_op_in_cuda_autocast_has_a_rule():
    # Its private ops, and cuDNN's, are reached only through public ones.
    public = {name for name in dispatcher.autocast_names("CUDA") if not name.startswith(("_", "cudnn"))}
    assert public - RULES.keys() == set()


def test_a_long_sum_and_a_loss_keep_fp32_accuracy():
    values, logits = torch.rand(5000).bfloat16(), (8 * torch.randn(64, 100)).bfloat16()
    targets = torch.randint(100, (64,))
    with cpu_runtime("bf16").autocast():
        total, loss = values.cumsum(0), F.cross_entropy(logits, targets)
        bce = F.binary_cross_entropy(values, values)
    assert relative_error(total, values.double().cumsum(0)) < 1e-6 < relative_error(values.cumsum(0), total)
    assert relative_error(loss, F.cross_entropy(logits.double(), targets)) < 1e-6
    assert relative_error(bce, F.binary_cross_entropy(values.double(), values.double())) < 1e-6


@pytest.mark.parametrize(("precision", "dtype"), [*HALF_DTYPES.items(), ("fp32", torch.float32)])
def test_the_precision_asked_for_is_the_one_that_runs_forward_and_backward(monkeypatch, precision, dtype):
    pretend_native(monkeypatch, "bf16", "fp16")
    model = cpu_runtime(precision).prepare(nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(8, 8)))
    with OpLog() as log:
        model(torch.randn(3, 2, 8)).sum().div(64).backward()
    assert log.matmuls == [dtype] * 5


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_hard_coded_autocast_dtype_gives_way_to_the_policy(monkeypatch, precision):
    def forward(self, x):
        with torch.autocast("cpu", torch.float16):
            return self.layer(x)

    pretend_native(monkeypatch, "bf16", "fp16")
    model = cpu_runtime(precision).prepare(Call(forward, layer=nn.Linear(4, 4)))
    with OpLog() as log:
        model(torch.randn(2, 4))
    assert log.matmuls == [HALF_DTYPES.get(precision, torch.float32)]


@pytest.mark.parametrize("off", [{"enabled": False}, {"dtype": torch.float32}])
def test_where_autocast_is_off_16_bit_operands_are_widened(off):
    def forward(self, x):
        x = self.first(x)
        with warnings.catch_warnings(action="ignore"), torch.autocast("cpu", **off):
            return x, self.frozen(x)

    frozen = nn.Linear(8, 8).bfloat16().requires_grad_(False)
    model = cpu_runtime("bf16").prepare(Call(forward, first=nn.Linear(8, 8), frozen=frozen))
    hidden, output = model(torch.randn(4, 8))
    assert frozen.weight.dtype is torch.bfloat16
    assert torch.equal(output, F.linear(hidden, frozen.weight.float(), frozen.bias.float()))


def test_backward_inside_a_region_keeps_the_dtypes_of_forward(monkeypatch):
    pretend_native(monkeypatch, "bf16")
    rt = cpu_runtime("bf16", keep_fp32=("1",))
    model = rt.prepare(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
    update = rt.updater(torch.optim.SGD(model.parameters()))
    for backward in (torch.Tensor.backward, update):
        with rt.autocast():
            loss = model(torch.randn(3, 4)).sum()
            with OpLog() as log:
                backward(loss)
        assert log.matmuls == [torch.float32, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("need_weights", [False, True])
def test_the_rules_reach_inside_multihead_attention(monkeypatch, need_weights):
    pretend_native(monkeypatch)
    attention, x = cpu_runtime("bf16").prepare(nn.MultiheadAttention(64, 2)), torch.randn(32, 3, 64)
    with OpLog() as log:
        attention(x, x, x, need_weights=need_weights)
    inner = log.dtypes("_softmax", "_scaled_dot_product_flash_attention_for_cpu")
    assert (inner, set(log.matmuls)) == ([torch.float32], {torch.float32})


@pytest.mark.parametrize("precision", HALF_DTYPES)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN, nn.LSTMCell, nn.GRUCell])
def test_recurrent_layers_run_rounded_and_train(precision, kind):
    layer, x = kind(8, 8), torch.randn(5, 8)
    state = layer(x) if isinstance(layer, nn.RNNCellBase) else None
    exact = layer(x, state)[0]
    output = cpu_runtime(precision).prepare(layer)(x, state)[0]
    output.sum().backward()
    assert 1e-5 < relative_error(output, exact) < 8 * torch.finfo(HALF_DTYPES[precision]).eps
    assert all(parameter.grad.any() for parameter in layer.parameters())


def test_running_statistics_settle_where_they_should():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, momentum=0.01))
    nn.init.ones_(model[0].weight), nn.init.constant_(model[0].bias, 10)
    cpu_runtime("bf16").prepare(model)
    for _ in range(700):
        model(torch.tensor([[-1.0], [1.0]]))
    assert model[1].running_mean.item() == pytest.approx(10, abs=0.02)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("trainable", [False, True])
def test_batch_norm_that_arrives_in_16_bits_runs_and_keeps_counting(precision, trainable):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, momentum=1)).bfloat16().requires_grad_(trainable)
    x = torch.randn(64, 4)
    cpu_runtime(precision).prepare(model)(x)
    assert model[1].running_mean.dtype is torch.float32
    assert relative_error(model[1].running_mean, model[0](x).mean(0)) < 2**-7


def overwrite(h):
    h = h.clone()
    h[torch.tensor([0])] = h.softmax(-1)[:1]
    return h.index_add_(0, torch.tensor([1]), h.exp()[:1])


@pytest.mark.parametrize("native", [(), ("bf16",)])
@pytest.mark.parametrize(
    "op",
    [
        overwrite,
        torch.matrix_exp,
        lambda h: torch.lerp(h, h.softmax(-1), 0.5),
        lambda h: torch.sparse.mm(torch.eye(8).to_sparse(), h),
        lambda h: torch.eye(8).to_sparse_csr() @ h,
        lambda h: F.embedding_bag(torch.eye(8).long(), torch.ones(2, 3), mode="sum", per_sample_weights=h),
        lambda h: torch._grouped_mm(h, torch.ones(2, 8, 8), offs=torch.tensor([4, 8], dtype=torch.int32)),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse")
def test_ops_that_work_in_fp32_take_a_16_bit_activation(monkeypatch, native, op):
    pretend_native(monkeypatch, *native)
    model, x = Call(lambda self, x: op(self.layer(x)), layer=nn.Linear(8, 8)), torch.randn(8, 8)
    exact = model(x)
    output = cpu_runtime("bf16").prepare(model)(x)
    output.square().sum().backward()
    assert relative_error(output, exact) < 2**-6


@pytest.mark.parametrize("precision", PRESETS)
def test_a_causal_bias_is_not_cast(precision):
    query, key = torch.randn(1, 2, 3, 8), torch.randn(1, 2, 8, 8)
    attend = functools.partial(F.scaled_dot_product_attention, query, key, key, causal_lower_right(3, 8))
    assert relative_error(cpu_runtime(precision).autocast()(attend)(), attend()) < 2**-6


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.InstanceNorm1d(4, affine=True)], ids=["batch", "instance"])
def test_a_norm_with_statistics_gives_the_same_under_vmap(norm):
    x = torch.randn(3, 2, 4, 8).bfloat16()
    with cpu_runtime("bf16").autocast():
        torch.testing.assert_close(torch.vmap(norm.eval())(x).bfloat16(), torch.stack([norm(part) for part in x]))
