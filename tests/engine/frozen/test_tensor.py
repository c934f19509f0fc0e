"""A packed weight reads as its values, refuses writes, and is all that backward keeps of it."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.errors import UsageError
from tests.support import Call, pretend_native, relative_error

ROWS = torch.tensor([3, 0, 3])


def runtime(preset="bf16", frozen="int4"):
    return mezzo.Runtime(mezzo.Policy.parse(preset).replace(frozen=frozen), "cpu")


def with_twin(model, rt):
    """The model packed, and a plain one with the same values."""
    twin = copy.deepcopy(model).requires_grad_(False)
    rt.prepare(model)
    for own, weight in zip(twin.parameters(), model.parameters(), strict=True):
        own.data = weight.dequantize(torch.float32).contiguous() if isinstance(weight, PackedWeight) else own.data
    return model, twin


def packed_weight(kind):
    values = torch.randn({"stack": (4, 48, 40), "filters": (48, 8, 5)}.get(kind, (48, 40)))
    return PackedWeight.of(values, 4, torch.float32, 2 if kind == "filters" else 1, kind == "transposed")


READS = {
    "float": lambda w: w.float(),
    "double": lambda w: w.double(),
    "numpy": lambda w: torch.tensor(w.numpy()),
    "array": lambda w: torch.tensor(np.asarray(w[1])),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "norm": lambda w: w.norm(),
    "item": lambda w: torch.tensor(w.flatten()[7].item()),
    "clone": lambda w: w.clone().view(-1).mul_(2),
    "row": lambda w: w[-1],
    "column": lambda w: w[:, 2],
    "rows": lambda w: w[1:3],
    "no rows": lambda w: w[2:2],
    "every other": lambda w: w[::2],
    "index": lambda w: w[ROWS].add_(1),
    "index twice": lambda w: w[ROWS.expand(2, 3)],
    "mask": lambda w: w[w > 0],
    "index_select": lambda w: w.index_select(0, ROWS),
    "chunks": lambda w: torch.cat(w.chunk(2)[::-1]),
    "split columns": lambda w: w.split([2, w.size(1) - 2], 1)[1],
    "iterate": lambda w: torch.stack(list(w)),
    "transpose": lambda w: w.mT[1:3].contiguous(),
    "reshape": lambda w: w.transpose(0, 1).reshape(-1, 4)[3:],
    "on the left": lambda w: w @ torch.ones(w.size(-1), 3),
    "gram": lambda w: w @ w.mT,
    "copy of a view": lambda w: pickle.loads(pickle.dumps(copy.deepcopy(w.view(-1)))),
}


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("kind", ["matrix", "transposed", "stack", "filters"])
def test_it_reads_as_its_values(kind, is_inference):
    weight = packed_weight(kind)
    values = weight.dequantize().contiguous()
    with torch.inference_mode(is_inference):
        for name, read in READS.items():
            torch.testing.assert_close(read(weight).clone(), read(values), atol=1e-4, rtol=1e-5, msg=name)
    assert str(values) in str(weight)


WRITES = [
    lambda w: w.requires_grad_(),
    lambda w: setattr(w, "requires_grad", True),
    lambda w: nn.Parameter(w),
    lambda w: w.view(-1).requires_grad_(),
    lambda w: setattr(w, "data", torch.zeros(w.shape)),
    lambda w: w.data.add_(1),
    lambda w: w.detach().zero_(),
    lambda w: w.copy_(torch.zeros(w.shape)),
    lambda w: torch._foreach_mul_([torch.ones(2), w], 2),
    lambda w: nn.init.normal_(w),
    lambda w: nn.init.orthogonal_(w),
    lambda w: w.__setitem__(0, 1),
    lambda w: w.__setitem__((slice(None), 1), 1),
    lambda w: w.__setitem__(ROWS, 1),
    lambda w: w.data[1:3].fill_(1),
    lambda w: w.view(-1)[::2].mul_(2),
    lambda w: w.flatten().chunk(2)[1].mul_(2),
    lambda w: w.mT.diagonal().zero_(),
    lambda w: next(iter(w)).zero_(),
    lambda w: w.unsqueeze_(0),
    lambda w: torch.add(torch.ones(w.shape), 1, out=w),
    lambda w: torch.ones(w.numel(), out=w.view(-1)),
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", ["matrix", "transposed", "stack", "filters"])
def test_every_write_is_refused_with_the_fix(kind, mode):
    weight = packed_weight(kind)
    before = weight.dequantize()
    for write in WRITES:
        with mode(), pytest.raises(UsageError, match=r"packed weight cannot .*LoRA.*keep_fp32"):
            write(weight)
    with pytest.raises(ValueError, match="read-only"):
        weight.numpy()[0] = 1
    assert torch.equal(weight, before)


def test_a_model_moves_and_casts_while_a_graph_holds_its_weights():
    model, twin = with_twin(nn.Sequential(nn.Linear(64, 64)), runtime("fp32"))
    weight = model[0].weight
    inputs = torch.randn(2, 64, requires_grad=True)
    loss = model(inputs).sum()
    model.to("cpu", torch.bfloat16).float().share_memory()
    assert model[0].weight is weight
    assert weight.codes.is_shared()
    with pytest.raises(UsageError, match="prepared with no optimiser"):
        torch.optim.SGD(model.parameters())
    loss.backward()
    torch.testing.assert_close(inputs.grad[0], twin[0].weight.sum(0))
    assert type(model.double()[0].weight) is nn.Parameter
    assert torch.equal(weight, twin[0].weight.double())


def standardised(weight):
    return (weight - weight.mean(1, keepdim=True)) / weight.std(1, keepdim=True) / 8


def written_copy(weight):
    scaled = weight * 2
    earlier = scaled + 1
    scaled[:8].zero_()
    return (scaled + earlier).unsqueeze_(0)[0]


def by_weight(use):
    return lambda: Call(lambda self, x: use(x, self.layer.weight), layer=nn.Linear(64, 96))


def over_positions(make, axes):
    return lambda: Call(lambda self, x: self.layer(x.mT.reshape(2, 64, *axes)), layer=make())


LAYERS = {
    "linear": lambda: nn.Linear(64, 96),
    "strided batch": by_weight(lambda x, w: F.linear(x.transpose(0, 1), w)),
    "scaled": by_weight(lambda x, w: F.linear(x, (w * 0.5).bfloat16().to(x))),
    "scaled by the input": by_weight(lambda x, w: F.linear(x, w * x[0, 0])),
    "standardised": by_weight(lambda x, w: F.linear(x, standardised(w))),
    "rearranged": by_weight(lambda x, w: x @ w.view(3, 32, 64).permute(2, 1, 0).reshape(64, 96)),
    "joined": by_weight(lambda x, w: F.linear(x, torch.cat([w, w]))),
    "einsum": by_weight(lambda x, w: torch.einsum("bth,ngh->btgn", x, w.view(3, 32, 64))),
    "on the left": by_weight(lambda x, w: w @ x.mT),
    "elementwise": by_weight(lambda x, w: x[0, 0] * w),
    "attention": lambda: Call(lambda self, x: self.layer(x, 2 * x, x)[0], layer=nn.MultiheadAttention(64, 4)),
    "conv1d": over_positions(lambda: nn.Conv1d(64, 48, 3, groups=2), [4]),
    "conv2d": over_positions(lambda: nn.Conv2d(64, 48, 3, padding=1, padding_mode="reflect"), [2, 2]),
    "conv3d": over_positions(lambda: nn.Conv3d(64, 48, 2, padding=1), [1, 2, 2]),
    "transposed conv": over_positions(lambda: nn.ConvTranspose2d(64, 16, 2, stride=2), [2, 2]),
}


def saved_shapes(model, inputs):
    """Of the plain tensors that backward keeps, and that are as large as a weight."""
    shapes = []

    def note(tensor):
        if type(tensor) is torch.Tensor and tensor.numel() >= 4096:
            shapes.append(tensor.shape)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(inputs)
    return shapes


@pytest.mark.parametrize("device_kind", ["native", "widened", "fp32", "bf16-minimal"])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_pass_and_no_copy_is_kept(name, device_kind, monkeypatch):
    pretend_native(monkeypatch, *["bf16"] * (device_kind != "widened"))
    model, twin = with_twin(LAYERS[name](), runtime(device_kind if device_kind in mezzo.policy.PRESETS else "bf16"))
    assert any(isinstance(weight, PackedWeight) for weight in model.parameters())
    inputs = torch.randn(2, 4, 64, requires_grad=True)
    results = []
    for each in (model, twin):
        output = each(inputs)
        (first,) = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
        results.append([output, first, *torch.autograd.grad(first.square().sum(), inputs)])
    for value, exact in zip(*results, strict=True):
        assert relative_error(value, exact) < (1e-5 if device_kind == "fp32" else 2**-4)
    assert saved_shapes(model, inputs) == []


def test_a_copy_that_a_model_makes_may_be_written_to():
    model, twin = with_twin(by_weight(lambda x, w: F.linear(x, written_copy(w)))(), runtime("fp32"))
    inputs = torch.randn(3, 64)
    torch.testing.assert_close(model(inputs), twin(inputs))
    transposed = by_weight(lambda x, w: x @ (w * 2).t_())
    model, twin = with_twin(transposed(), runtime("fp32"))
    torch.testing.assert_close(model(inputs), twin(inputs))


def test_its_values_may_be_given_to_a_parameter_that_trains():
    model, twin = with_twin(by_weight(lambda made, w: made.append(nn.Parameter(w.clone())))(), runtime())
    made = [nn.Parameter(torch.zeros(96, 64))]
    made[0].data = model.layer.weight.data
    model(made)
    for weight in made:
        assert (type(weight), weight.requires_grad) == (nn.Parameter, True)
        assert torch.equal(weight, twin.layer.weight)
    assert len(made) == 2


def block():
    return nn.Sequential(nn.Linear(64, 96), nn.Tanh(), nn.Unflatten(-1, (32, 3)), nn.Conv1d(32, 48, 3), nn.Flatten())


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_changes_no_gradient(is_reentrant):
    def forward(self, x, recomputes):
        return checkpoint(self.block, x, use_reentrant=is_reentrant) if recomputes else self.block(x)

    model = runtime().prepare(Call(forward, block=nn.Sequential(block(), nn.Linear(48, 64), LAYERS["scaled"]())))
    inputs = [torch.ones(4, 64, requires_grad=True) for _ in range(2)]
    for recomputes, x in enumerate(inputs):
        model(x, recomputes).square().sum().backward()
    assert torch.equal(inputs[0].grad, inputs[1].grad)


def test_it_compiles_whole_and_keeps_no_copy():
    model = runtime().prepare(
        nn.Sequential(
            block(),
            nn.Linear(48, 64),
            by_weight(lambda x, w: torch.einsum("bh,ngh->bng", x @ w[:64].mT, w.view(3, 32, 64)))(),
        )
    )
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    inputs = torch.randn(4, 64, requires_grad=True)
    results = [[y := each(inputs), *torch.autograd.grad(y.square().sum(), inputs)] for each in (compiled, model)]
    for value, exact in zip(*results, strict=True):
        assert relative_error(value, exact) < 2**-7
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        compiled(inputs)
    assert saved
    assert not [tensor.shape for tensor in saved if tensor.is_floating_point() and tensor.numel() >= 2048]
    model.to("cpu", torch.bfloat16)


def test_a_view_crosses_a_graph_break_and_still_refuses_writes():
    def use(x, weight):
        view = weight.view(3, 32, 64).unbind()[1][:, :48]
        torch._dynamo.graph_break()
        return x @ view

    model = runtime("fp32").prepare(by_weight(use)())
    inputs = torch.randn(4, 32)
    assert torch.equal(torch.compile(model, backend="aot_eager")(inputs), model(inputs))
    with pytest.raises(RuntimeError, match="packed weight cannot be written to"):
        torch.compile(lambda: model.layer.weight.view(-1).zero_().sum(), backend="aot_eager")()


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(600, 64)
        self.body = nn.Linear(64, 64)
        self.adapter = nn.Linear(64, 64)
        self.head = nn.Linear(64, 600, bias=False)
        self.head.weight = self.table.weight
        nn.init.normal_(self.table.weight, std=0.2)
        self.requires_grad_(False).adapter.requires_grad_()

    def forward(self, tokens, is_chunked=False):
        hidden = self.body(self.adapter(self.table(tokens)).tanh())
        if is_chunked:
            return mezzo.linear_cross_entropy(hidden, self.head.weight, tokens)
        return F.cross_entropy(self.head(hidden), tokens)


@pytest.mark.parametrize(("is_chunked", "count"), [(False, 64), (True, 64), (True, 2048)])
@pytest.mark.parametrize("preset", mezzo.policy.PRESETS)
def test_any_preset_packs_what_is_frozen(preset, is_chunked, count):
    if "fp8" in preset:
        pytest.importorskip("torchao")
    rt = runtime(preset, "int8")
    model, twin = with_twin(Tiny(), rt)
    twin.adapter.requires_grad_()
    tokens = torch.randint(600, (count,))
    with torch.set_grad_enabled(rt.policy.trains):
        loss, exact = model(tokens, is_chunked), twin(tokens)
    assert relative_error(loss, exact) < 2**-7
    if rt.policy.trains:
        optimizer = rt.prepare(torch.optim.AdamW(model.parameters()))
        loss.backward()
        exact.backward()
        assert relative_error(model.adapter.weight.grad, twin.adapter.weight.grad) < 2**-4
        optimizer.step()
        assert relative_error(model.adapter.weight, twin.adapter.weight) > 2**-8
    assert model.head.weight is model.table.weight
    assert [model.head.weight.bits, model.body.weight.bits] == [8, 8]
    assert model.adapter.weight.dtype is rt.policy.weights


@pytest.mark.parametrize("preset", ["fp32", "bf16", "fp16"])
def test_the_chunked_loss_never_unpacks_the_whole_head(preset, monkeypatch):
    head, twin = with_twin(nn.Linear(64, 8192, bias=False), runtime(preset, "int8"))
    hidden, targets = torch.randn(256, 64, requires_grad=True), torch.randint(8192, (256,))
    (exact,) = torch.autograd.grad(F.cross_entropy(twin(hidden), targets), hidden)
    sizes = []
    plain = PackedWeight.dequantize
    monkeypatch.setattr(PackedWeight, "dequantize", lambda own, *args: sizes.append(own.numel()) or plain(own, *args))
    (grad,) = torch.autograd.grad(mezzo.linear_cross_entropy(hidden, head.weight, targets), hidden)
    assert relative_error(grad, exact) < 2**-6
    assert max(sizes, default=0) <= head.weight.numel() // 4
