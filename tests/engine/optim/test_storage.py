import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mezzo import MezzoError
from tests.support import LEAN_PRESETS, Call, cpu_runtime, flat, relative_error, small_network


def exported(model):
    return flat(cpu_runtime("fp32").full_state_dict(model).values())


@pytest.mark.parametrize("precision", [*LEAN_PRESETS, "fp16-true"])
def test_weights_are_narrowed_and_buffers_and_kept_layers_are_not(precision):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].requires_grad_(False)
    x = torch.randn(16, 4)
    rt = cpu_runtime(precision, ("3",))
    exact = model(x)
    assert relative_error(rt.prepare(model)(x), exact) < 2**-5
    assert [layer.weight.dtype for layer in model] == [rt.policy.weights] * 3 + [torch.float32]
    assert model[1].running_var.dtype is torch.float32
    assert rt.full_state_dict(model)["0.weight"].itemsize == 2


def test_split_loses_no_bit_on_the_way_in_or_out():
    model = nn.Sequential(nn.Conv2d(3, 64, 8), nn.Embedding(50, 8), nn.Linear(8, 50)).to(
        memory_format=torch.channels_last
    )
    model[2].weight = model[1].weight
    model[2].bias.data[0] = 1 + 2**-8  # A tie, which PyTorch's own cast breaks towards 1.
    original = exported(model)
    cpu_runtime("bf16-split").prepare(model)
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(exported(model), original)
    model.load_state_dict(model.state_dict())
    assert torch.equal(exported(model), original)
    model.load_state_dict({key: -value for key, value in cpu_runtime("fp32").full_state_dict(model).items()})
    assert torch.equal(exported(model), -original)
    assert torch.equal(flat(cpu_runtime("fp32").prepare(model).state_dict().values()), -original)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
@pytest.mark.parametrize(
    "overwrite",
    [
        lambda model: model.load_state_dict({"weight": torch.full((8, 8), 0.5)}),
        lambda model: nn.init.constant_(model.weight, 0.5),
    ],
)
def test_weights_written_after_prepare_take_effect(precision, overwrite):
    rt = cpu_runtime(precision)
    model = nn.Linear(8, 8, bias=False)
    update = rt.updater(rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0.25))[1])
    overwrite(model)
    update(model(torch.ones(8)).sum())
    assert exported(model).tolist() == [0.25] * 64


def test_clamping_and_masking_after_each_step_do_not_lose_small_updates():
    rt = cpu_runtime("bf16-split")
    model = nn.ParameterList([torch.ones(8)])
    mask = torch.eye(8)[0]
    update = rt.updater(rt.prepare(model, torch.optim.SGD(model.parameters(), lr=2**-16))[1])
    for _ in range(16):
        update(model[0].sum())
        with torch.no_grad():
            model[0].clamp_(-2, 2).mul_(mask)
    assert exported(model).tolist() == [1 - 2**-12] + [0] * 7


def test_a_weight_that_fp16_cannot_hold_is_refused_by_name():
    model = small_network()
    model[2].bias.data[0] = 1e5
    with pytest.raises(MezzoError, match=r"2\.bias reaches 1e\+05.*keep_fp32"):
        cpu_runtime("fp16-true").prepare(model)
    assert model[0].weight.dtype is torch.float32
    assert cpu_runtime("fp16-true", ("2",)).prepare(model)(torch.ones(8)).isfinite().all()


def test_a_lazy_layer_is_refused_by_name():
    with pytest.raises(MezzoError, match=r"weight has no values.*Run the model once"):
        cpu_runtime("bf16-true").prepare(nn.LazyLinear(2))


@pytest.mark.parametrize("options", [{}, {"padding_idx": 1}])
def test_a_frequent_tokens_gradient_adds_up(options):
    tokens = torch.tensor([0] * 2048 + [1, 2]).view(2, -1)
    plain, prepared = (nn.Embedding(4, 2, **options).bfloat16() for _ in range(2))
    for model in (plain, cpu_runtime("bf16-true").prepare(prepared)):
        output = model(tokens)
        output.sum().backward()
    assert torch.equal(output, prepared.weight[tokens].float())
    assert prepared.weight.grad[:, 0].tolist() == [2048, 0 if options else 1, 1, 0]
    assert plain.weight.grad[0, 0] == 256


ZEROS = torch.zeros(2048, dtype=torch.int64)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self: self.table[ZEROS],
        lambda self: self.table.index_select(0, ZEROS),
        lambda self: F.embedding_bag(ZEROS.view(-1, 2), self.table, mode="sum"),
        lambda self: torch.stack([F.linear(torch.ones(2), self.table) for _ in ZEROS]),
        torch.compile(lambda self: F.embedding(ZEROS, self.table), backend="aot_eager"),
    ],
)
def test_the_gradients_of_a_weight_that_is_read_again_and_again_add_up(forward):
    model = cpu_runtime("bf16-true").prepare(Call(forward, table=nn.Parameter(torch.ones(2, 2))))
    model().sum().backward()
    assert model.table.grad[0].tolist() == [2048, 2048]  # A sum in bf16 stops at 256.
