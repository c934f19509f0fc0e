"""The user's own code on lean weights gives what it gives on fp32 ones."""

import copy
import functools
import io
import itertools
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime
from mezzo.engine.lean_weights import arithmetic
from mezzo.engine.optim.weights import remainder_of
from tests.support import LEAN_PRESETS, Call, cpu_runtime, flat, relative_error

SMALL, MILLION = 16, 1024
RATE = 2**-11  # An eighth of bf16's gap, or less, so each change alone would be rounded away.
STEPS = 8


def network(width=SMALL, seed=0):
    """Its weights are bf16 numbers, so every preset starts from the same ones."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)).bfloat16().float()


def values(tensors):
    tensors = tensors.parameters() if isinstance(tensors, nn.Module) else tensors
    return flat(tensor.detach().double().cpu() for tensor in tensors)


def bytes_per_weight(layer):
    remainder = remainder_of(layer.weight)
    return (layer.weight.nbytes + (0 if remainder is None else remainder.nbytes)) / layer.weight.numel()


def each(change):
    def apply(average, model):
        with torch.no_grad():
            for a, p in zip(average.parameters(), model.parameters(), strict=True):
                change(a, p)

    return apply


def through_state_dicts(average, model):
    for a, p in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
        a.copy_((1 - RATE) * a + RATE * p)


def by_loading(average, model):
    ours, theirs = average.state_dict(), model.state_dict()
    average.load_state_dict({key: (1 - RATE) * ours[key] + RATE * theirs[key] for key in ours})


@torch.no_grad()
def as_lists(average, model):
    torch._foreach_mul_(list(average.parameters()), 1 - RATE)
    torch._foreach_add_(list(average.parameters()), list(model.parameters()), alpha=RATE)


@torch.no_grad()
def as_vectors(average, model):
    ours, theirs = (parameters_to_vector(net.parameters()) for net in (average, model))
    vector_to_parameters(ours.lerp(theirs, RATE), average.parameters())


def by_halves(a, p):
    for ours, theirs in zip(a.view(-1).chunk(2), p.view(-1).chunk(2), strict=True):
        ours += RATE * (theirs - ours)


def by_index(a, p):
    everywhere = torch.ones_like(a, dtype=torch.bool)
    a[everywhere] += RATE * (p - a)[everywhere]


AVERAGES = {
    "in place": each(lambda a, p: a.mul_(1 - RATE).add_(p, alpha=RATE)),
    "lerp": each(lambda a, p: a.lerp_(p, RATE)),
    "data in place": each(lambda a, p: a.data.sub_(RATE * (a.data - p.data))),
    "data copy": each(lambda a, p: a.data.copy_(RATE * p.data + (1 - RATE) * a.data)),
    "data assigned": each(lambda a, p: setattr(a, "data", a.data * (1 - RATE) + p.data * RATE)),
    "detached": each(lambda a, p: a.detach().add_(p.detach().float() - a.detach().float(), alpha=RATE)),
    "cast back": each(lambda a, p: a.data.copy_((a.float() * (1 - RATE) + RATE * p).to(a.dtype))),
    "cast and assigned": each(lambda a, p: setattr(a, "data", torch.lerp(a.data, p.data, RATE).type_as(a))),
    "copied": each(lambda a, p: a.data.copy_(a * (1 - RATE) + p * RATE)),
    "assigned": each(lambda a, p: setattr(a, "data", a * (1 - RATE) + p * RATE)),
    "large steps": each(lambda a, p: a.mul_(0.5).add_(p, alpha=RATE / (2 - 2 * RATE)).mul_(2 - 2 * RATE)),
    "out": each(lambda a, p: torch.add(a, p - a, alpha=RATE, out=a)),
    "views": each(by_halves),
    "index": each(by_index),
    "lists": as_lists,
    "vectors": as_vectors,
    "state dicts": through_state_dicts,
    "loading": by_loading,
}


def averaged(prepare, follow, width, is_frozen=False):
    average = prepare(network(width).requires_grad_(not is_frozen))
    model = prepare(network(width, seed=1))
    start = values(average)
    for _ in range(STEPS):
        follow(average, model)
    return values(average) - start, model


@pytest.mark.parametrize("name", AVERAGES)
@pytest.mark.parametrize(
    ("precision", "width"), [("bf16-split", SMALL), ("bf16-compact", SMALL), ("bf16-true", MILLION)]
)
def test_a_prepared_model_follows_another_as_in_fp32(precision, width, name):
    found, model = averaged(cpu_runtime(precision).prepare, AVERAGES[name], width, is_frozen=width == SMALL)
    exact, _ = averaged(lambda model: model, AVERAGES[name], width)
    assert relative_error(found, exact) < 1e-3
    assert model[0].weight.dtype is torch.bfloat16
    assert bytes_per_weight(model[0]) == (4 if precision == "bf16-split" else 2)


@pytest.mark.parametrize("name", ["in place", "data copy", "lists", "state dicts"])
def test_it_does_so_on_a_device(cuda, name):
    found, _ = averaged(Runtime("bf16-true", cuda).prepare, AVERAGES[name], SMALL)
    exact, _ = averaged(lambda model: model, AVERAGES[name], SMALL)
    assert relative_error(found, exact) < 1e-3


COPIES = {
    "clone": lambda model: [p.detach().clone() for p in model.parameters()],
    "data": lambda model: [torch.clone(p.data) for p in model.parameters()],
    "deepcopy": lambda model: [p.data for p in copy.deepcopy(model).parameters()],
    "state dict": lambda model: list(copy.deepcopy(model.state_dict()).values()),
    "zeros_like": lambda model: [torch.zeros_like(p).add_(p.data) for p in model.parameters()],
    "new_empty": lambda model: [p.new_empty(p.shape).copy_(p.data) for p in model.parameters()],
    "parameter": lambda model: [nn.Parameter(p.to("cpu", copy=True)).data for p in model.parameters()],
    "new": lambda model: [p.data.new(*p.shape).copy_(p.data) for p in model.parameters()],
    "product": lambda model: [1 * p.data for p in model.parameters()],
    "moved": lambda model: [p.detach().to("cpu", copy=True) for p in model.parameters()],
    "pickled": lambda model: [p.data for p in pickle.loads(pickle.dumps(model)).parameters()],
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize(("precision", "width"), [("bf16-split", SMALL), ("bf16-true", MILLION)])
def test_a_copy_takes_small_changes(precision, width, name):
    model = cpu_runtime(precision).prepare(network(width))
    start = values(model)
    copies = COPIES[name](model)
    for tensor in copies * STEPS:
        tensor *= 1 - RATE
    assert relative_error(values(copies) - start, start * ((1 - RATE) ** STEPS - 1)) < 1e-3
    assert torch.equal(values(model), start)
    assert bytes_per_weight(model[0]) == (4 if precision == "bf16-split" else 2)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_pytorchs_averaged_model_follows(precision):
    moves = []
    for prepare in (cpu_runtime(precision).prepare, lambda model: model):
        average = AveragedModel(prepare(network()), multi_avg_fn=get_ema_multi_avg_fn(1 - RATE))
        average.update_parameters(prepare(network()))
        for _ in range(STEPS):
            average.update_parameters(prepare(network(seed=1)))
        moves.append(values(average) - values(network()))
    assert relative_error(*moves) < 1e-3


class Momentum(nn.Module):
    def __init__(self, follow):
        super().__init__()
        self.follow = follow
        self.query = network(seed=1)
        self.key = network().requires_grad_(False)

    def update(self):
        self.follow(self.key, self.query)

    def forward(self, x):
        self.update()
        return self.query(x) * self.key(x)


IN_A_MODEL = ["in place", "lerp", "data copy", "data assigned", "data in place", "lists", "copied", "assigned"]


@pytest.mark.parametrize(
    ("where", "name"),
    [
        *itertools.product(["method", "forward", "evaluation", "forward and backward"], [*IN_A_MODEL, "state dicts"]),
        *itertools.product(["compiled", "compiled method"], ["in place", "data copy", "lists"]),
    ],
)
def test_an_average_inside_a_model_follows(where, name):
    moves = []
    for prepare in (lambda model: model, cpu_runtime("bf16-true").prepare):
        model = prepare(Momentum(AVERAGES[name]))
        call = model.update if "method" in where else functools.partial(model, torch.ones(SMALL))
        call = torch.compile(call, backend="aot_eager") if "compiled" in where else call
        model.train(where != "evaluation")
        torch.compiler.reset()
        for step in range(1 + STEPS):
            if step == 1:  # With no `.data`, the first write in `forward` is what shows the weight to be a state.
                start = values(model.key)
            output = call()
            if where in ("forward and backward", "compiled"):
                output.sum().backward()
        moves.append(values(model.key) - start)
    assert relative_error(*moves) < 1e-2
    assert model.query[0].weight.dtype is torch.bfloat16


def by_hand(model, x):
    model.zero_grad()
    model(x).sin().sum().backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 1e-6 * p.grad


def in_hooks(model, x):
    def descend(p):
        p.data.add_(p.grad, alpha=-1e-6)
        p.grad = None

    hooks = [p.register_post_accumulate_grad_hook(descend) for p in model.parameters()]
    model(x).sin().sum().backward()
    for hook in hooks:
        hook.remove()


def by_inner_step(model, x):
    fast = dict(model.named_parameters())
    grads = torch.autograd.grad(torch.func.functional_call(model, fast, x).sin().sum(), list(fast.values()))
    model.load_state_dict({name: p - 1e-6 * g for (name, p), g in zip(fast.items(), grads, strict=True)})


@pytest.mark.parametrize("step", [by_hand, in_hooks, by_inner_step])
@pytest.mark.parametrize(("precision", "width"), [("bf16-split", SMALL), ("bf16-true", MILLION)])
def test_a_step_by_hand_goes_as_far_as_in_fp32(precision, width, step):
    moves = []
    for model in (network(width), cpu_runtime(precision).prepare(network(width))):
        x = torch.randn(4, width, generator=torch.Generator().manual_seed(0))
        for _ in range(2):
            step(model, x)
        moves.append(values(model) - values(network(width)))
    assert relative_error(*moves) < 0.03
    assert model[0].weight.dtype is torch.bfloat16


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop])
def test_a_stochastic_step_takes_up_the_users_change_and_frees_its_remainder(make):
    model = network(MILLION)
    model, optimizer = cpu_runtime("bf16-true").prepare(model, make(model.parameters(), lr=0))
    start = values(model[0])
    for _ in range(STEPS):
        for p in model.parameters():
            p.data *= 1 - RATE
            p.grad = torch.zeros_like(p)
        optimizer.step()
    assert (values(model[0]) - start) @ start / (start @ start) == pytest.approx(-STEPS * RATE, rel=0.02)
    assert bytes_per_weight(model[0]) == 2


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_gradients_that_autograd_returns_add_up(precision):
    layer = cpu_runtime(precision).prepare(nn.Linear(1, 1))
    total = sum(torch.autograd.grad(layer(torch.ones(1)).sum(), layer.weight)[0] for _ in range(300))
    assert total.item() == 300  # A sum in bf16 stops at 256.


def test_a_run_that_is_saved_between_a_write_and_a_step_resumes_exactly():
    def start(seed):
        model = network(seed=seed)
        return cpu_runtime("bf16-true").prepare(model, torch.optim.AdamW(model.parameters()))

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.ones(SMALL)).sin().sum().backward()
            optimizer.step()
            model[0].weight.data *= 1 - RATE
        return values(model)

    first, second = start(0), start(1)
    train(*first)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert torch.equal(train(*first), train(*second))


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: nn.init.normal_(layer.weight, std=0.02),
        lambda layer: layer.weight.data.mul_(torch.rand(MILLION) < 0.5),
        lambda layer: layer.load_state_dict({k: v * 1.001 for k, v in network(MILLION)[0].state_dict().items()}),
    ],
)
def test_a_new_value_costs_no_memory(overwrite):
    model = cpu_runtime("bf16-true").prepare(network(MILLION))
    for _ in range(2):
        overwrite(model[0])
    assert bytes_per_weight(model[0]) == 2


def test_loading_an_average_over_a_checkpoint_costs_no_memory(tmp_path):
    rt = cpu_runtime("bf16-true")
    model = rt.prepare(network())
    rt.save(tmp_path / "last", model=model)
    rt.load(tmp_path / "last", model=model)
    model.load_state_dict({key: 1.001 * value for key, value in network().state_dict().items()})
    assert bytes_per_weight(model[0]) == 2


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_weights_that_are_swapped_out_come_back_whole(precision):
    model = cpu_runtime(precision).prepare(nn.Linear(SMALL, SMALL))
    model.weight.data *= 1 - RATE
    before = values(model)
    for backup in (model.weight.data, model.weight.data.clone()):
        model.weight.data = torch.zeros(SMALL, SMALL)
        assert model(torch.ones(SMALL)).tolist() == pytest.approx(model.bias.tolist(), rel=2**-8)
        model.weight.data = backup
        assert torch.equal(values(model), before)


def test_a_view_a_move_and_a_cast_have_the_dtype_that_pytorch_gives_them():
    weight = cpu_runtime("bf16-split").prepare(nn.Linear(4, 4)).weight
    same = [weight.data, weight.T, weight[0], weight.T.contiguous(), weight.T.reshape(-1), weight.to("cpu", copy=True)]
    assert {tensor.dtype for tensor in [*same, torch.ones(1).type_as(weight)]} == {torch.bfloat16}
    assert [weight.half().dtype, weight.double().dtype] == [torch.float16, torch.float64]
    assert torch.equal(weight.T.contiguous().float().T, weight.float())
    assert not torch.equal(weight.float(), weight.float().bfloat16().float())
    assert weight.detach().numpy().tolist() == weight.float().tolist()
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 0
    with pytest.raises(RuntimeError, match="leaf Variable"):
        weight += 1


def through_a_file(model):
    return safetensors.torch.load(safetensors.torch.save(model.state_dict()))


@pytest.mark.parametrize("width", [SMALL, MILLION])
@pytest.mark.parametrize(
    "take",
    [
        nn.Module.state_dict,
        through_a_file,
        lambda model: pickle.loads(pickle.dumps({name: p.detach().cpu() for name, p in model.named_parameters()})),
        lambda model: copy.deepcopy(model).state_dict(),
        lambda model: pickle.loads(pickle.dumps(model)).state_dict(),
        lambda model: model.to(torch.float32).state_dict(),
        lambda model: {name: p.float() for name, p in model.named_parameters()},
    ],
)
def test_split_weights_leave_with_all_their_bits(take, width):
    plain = nn.Linear(width, width)
    model = cpu_runtime("bf16-split").prepare(copy.deepcopy(plain))
    assert model.weight.dtype is torch.bfloat16
    torch.testing.assert_close(dict(take(model)), dict(plain.state_dict()), rtol=0, atol=0)


def test_a_state_dict_that_is_kept_follows_the_weights_as_in_pytorch():
    model = nn.Linear(4, 4)
    model, optimizer = cpu_runtime("bf16-split").prepare(model, torch.optim.SGD(model.parameters(), lr=1e-5))
    state = model.state_dict()
    before = state["weight"].clone()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(state["weight"], before - 1e-5, rtol=0, atol=1e-7)
    state["bias"][1] = 0.1234567
    model.bias.data[2].fill_(0.7654321)
    assert model.bias.float()[1:3].tolist() == state["bias"][1:3].tolist() == pytest.approx([0.1234567, 0.7654321])


def share(model):
    model[0].weight.data = model[1].weight.data
    return model


def share_a_part(model):
    model[0].weight.data = model[1].weight.data.T.T[:]
    model[1].bias.data = model[1].weight.data[0]
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda prepare, model: prepare(share(model)),
        lambda prepare, model: share(prepare(model)),
        lambda prepare, model: prepare(share_a_part(model)),
    ],
)
@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_shared_memory_stays_shared_and_takes_both_steps(precision, build):
    moves = []
    for prepare in (lambda model: model, cpu_runtime(precision).prepare):
        torch.manual_seed(0)
        model = build(prepare, nn.Sequential(*(nn.Linear(SMALL, SMALL) for _ in range(3))))
        start = values(model[:2])
        model(torch.ones(SMALL)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        moves.append(values(model[:2]) - start)
    assert model[0].weight.data_ptr() == model[1].weight.data_ptr()
    assert model[2].weight.dtype is torch.bfloat16
    assert relative_error(*moves) < 0.03


def test_parameters_that_are_cut_from_one_buffer_are_narrowed():
    model = network()
    vector_to_parameters(parameters_to_vector(model.parameters()).detach(), model.parameters())
    assert cpu_runtime("bf16-true").prepare(model)[0].weight.dtype is torch.bfloat16


def test_master_weights_of_the_users_own_take_the_models_gradients():
    model = cpu_runtime("bf16-true").prepare(nn.Linear(4, 1, bias=False))
    master = nn.Parameter(model.weight.detach().clone())
    model(torch.ones(4)).sum().backward()
    master.grad = model.weight.grad
    torch.optim.SGD([master], lr=1e-5).step()
    torch.testing.assert_close(master, model.weight - 1e-5)


@pytest.mark.parametrize(
    "change",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_layer_can_be_parametrised_after_prepare(change):
    outputs = []
    for model in (network(), cpu_runtime("bf16-true").prepare(network())):
        torch.manual_seed(0)
        change(model[0])
        outputs.append(model(torch.ones(SMALL)))
        outputs[-1].sin().sum().backward()
    assert relative_error(*outputs) < 0.03


def test_a_parametrisation_may_have_a_narrow_part_and_a_small_wide_one():
    plain = parametrizations.weight_norm(nn.Linear(MILLION, MILLION))
    model = cpu_runtime("bf16-true").prepare(copy.deepcopy(plain))
    assert {p.dtype for p in model.parametrizations.parameters()} == {torch.float32, torch.bfloat16}
    assert relative_error(model(torch.ones(MILLION)), plain(torch.ones(MILLION))) < 2**-7


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(weight)
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        return grad @ ctx.saved_tensors[0].T, None


@pytest.mark.parametrize(
    "head",
    [
        F.linear,
        Scale.apply,
        lambda x, weight: checkpoint(lambda x: (x * weight.sum(0)) @ weight, x, use_reentrant=False),
        lambda x, weight: x + weight.square().sum(),
    ],
)
def test_a_weight_can_be_used_outside_its_model(head):
    grads = []
    for model in (network(), cpu_runtime("bf16-true").prepare(network())):
        head(model(torch.ones(SMALL)), model[0].weight).square().sum().backward()
        grads.append(model[0].weight.grad)
    assert relative_error(*grads) < 0.05


def test_a_layer_makes_new_tensors_like_its_weight():
    def forward(self):
        return self.weight.data.new(2).zero_().dtype, self.weight.new_tensor([1]).dtype, self.weight.new_ones(1).dtype

    model = cpu_runtime("bf16-true").prepare(Call(forward, weight=nn.Parameter(torch.ones(2))))
    assert model()[1:] == (torch.bfloat16, torch.bfloat16)


def test_a_compiled_layer_does_so_too():
    model = Call(lambda self: self.weight * self.weight.new_tensor([2.0]), weight=nn.Parameter(torch.ones(2)))
    compiled = torch.compile(cpu_runtime("bf16-true").prepare(model), backend="aot_eager", fullgraph=True)
    assert compiled().tolist() == [2, 2]


def test_a_parameter_that_is_made_of_a_lean_weight_takes_lean_steps():
    weight = nn.Parameter(cpu_runtime("bf16-true").prepare(network(MILLION))[0].weight.data)
    start = weight.float()
    weight.grad = torch.ones(MILLION, MILLION, dtype=torch.bfloat16)
    torch.optim.Adam([weight], lr=1e-5).step()
    assert (start - weight).mean().item() == pytest.approx(1e-5, rel=0.02)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_parameter_that_is_made_later_in_the_models_dtype_takes_lean_steps(is_inside):
    model = cpu_runtime("bf16-split").prepare(network()).requires_grad_(False)
    added = nn.Parameter(torch.ones(SMALL, dtype=model[0].weight.dtype))
    if is_inside:
        model[0].bias = added
    optimizer = torch.optim.Adam([added], lr=2**-10)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(torch.ones(SMALL) if is_inside else added)[0].backward()
        optimizer.step()
    assert (added - 1).abs().mean().item() == pytest.approx(STEPS * 2**-10, rel=0.1)


@pytest.mark.parametrize("is_early", [True, False])
def test_a_hook_may_mask_a_gradient_with_an_fp32_tensor(is_early):
    model = nn.Linear(2, 1)
    prepare = cpu_runtime("bf16-true").prepare
    mask = torch.zeros_like((model if is_early else prepare(model)).weight).index_fill_(1, torch.tensor(0), 1)
    model.weight.register_hook(lambda grad: grad * mask)
    prepare(model)(torch.ones(2)).sum().backward()
    assert model.weight.grad.tolist() == [[1, 0]]


def test_what_is_made_from_a_weight_meets_bf16_tensors_in_any_op():
    model = cpu_runtime("bf16-true").prepare(nn.Linear(2, 2, bias=False))
    model(torch.ones(2)).sum().backward()
    weight = model.weight
    assert torch.zeros_like(weight).lerp_(weight.grad, 0.5).tolist() == [[0.5, 0.5]] * 2
    assert weight.grad.flatten() @ parameters_to_vector([weight]) == weight.sum()
    table = torch.zeros(2, 2, dtype=weight.dtype)
    table[[0, 1]] = weight.data[[0, 1]]
    assert torch.equal(table, weight)


def test_forward_mode_derivatives_pass_through_the_weights():
    model = cpu_runtime("bf16-split").prepare(nn.Linear(2, 1, bias=False))
    weights = {"weight": model.weight.detach()}
    tangents = {"weight": torch.ones_like(model.weight)}
    _, slope = torch.func.jvp(lambda w: torch.func.functional_call(model, w, torch.ones(2)), (weights,), (tangents,))
    assert slope.item() == 2


class ThroughAliases(torch.optim.Optimizer):
    def __init__(self, model, teacher):
        super().__init__(model.parameters(), {})
        self.pairs = [(p.data, t) for p, t in zip(model.parameters(), teacher.parameters(), strict=True)]

    @torch.no_grad()
    def step(self):
        for alias, taught in self.pairs:
            alias.mul_(1 - RATE)
            taught.lerp_(alias, RATE)


def test_an_optimisers_own_step_may_write_through_aliases_and_to_other_models():
    moves = []
    for prepare in (cpu_runtime("bf16-split").prepare, lambda model: model):
        models = nn.ModuleList([prepare(network()), prepare(network(seed=1).requires_grad_(False))])
        start = values(models)
        optimizer = ThroughAliases(*models)
        for _ in range(STEPS):
            optimizer.step()
        moves.append(values(models) - start)
    assert relative_error(*moves) < 1e-3


def test_no_op_of_a_layer_is_intercepted(monkeypatch):
    model = network()
    model, optimizer = cpu_runtime("bf16-true").prepare(model, torch.optim.AdamW(model.parameters()))
    seen = []
    handler_of = arithmetic._handler_of
    monkeypatch.setattr(arithmetic, "_handler_of", lambda op: seen.append(op) or handler_of(op))
    model(torch.ones(2, SMALL)).sum().backward()
    optimizer.step()
    assert seen == []
    model[0].weight.sum()
    assert seen == [torch.ops.aten.sum.default]


@pytest.mark.parametrize("preset", LEAN_PRESETS)
@pytest.mark.parametrize("upcast", [lambda p: p.data.to(torch.float32), lambda p: p.float()])
def test_a_weight_that_is_replaced_by_its_own_upcast_stays_in_its_optimiser(preset, upcast):
    model = network()
    model, optimizer = cpu_runtime(preset).prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    model[0].weight = nn.Parameter(upcast(model[0].weight))
    before = values([model[0].weight])
    model(torch.randn(2, SMALL))[0, 0].backward()
    optimizer.step()
    assert model[0].weight.dtype is torch.bfloat16
    assert relative_error(values([model[0].weight]), before) > 0.1


@pytest.mark.parametrize(
    "replace",
    [
        lambda p: p.detach().clone(),  # As when it is untied.
        lambda p: p.detach().to(torch.float32, copy=True),
        lambda p: p.detach().float().mul_(2),
        lambda p: p.detach().float().T,
        lambda p: p.detach().float()[:4],
    ],
)
def test_any_other_replacement_takes_a_weights_place(replace):
    model = cpu_runtime("bf16-true").prepare(network())
    new = nn.Parameter(replace(model[0].weight))
    model[0].weight = new
    assert model[0].weight is new
