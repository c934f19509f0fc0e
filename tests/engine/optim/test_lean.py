"""The presets with bf16 weights, through the user's own optimiser."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import StepLR

from mezzo import MezzoError
from mezzo.engine.optim.weights import remainder_of
from tests.support import LEAN_PRESETS, cpu_runtime, flat, relative_error, small_network


class SharedScale(optim.Optimizer):
    """A third-party optimiser with a count and a statistic that all of its parameters share."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "count": 0})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["count"] += 1
            size = flat(p.grad for p in group["params"]).square().mean().sqrt()
            for p in group["params"]:
                if not self.state[p]:
                    self.state[p]["sum"] = torch.zeros_like(p)
                p.sub_(self.state[p]["sum"].add_(p.grad / size), alpha=group["lr"] / group["count"])


class SignAdam(optim.Adam):
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.grad.sign_()
        return super().step(closure)


FUSED = {
    "AdamW": lambda p, lr: optim.AdamW(p, lr, weight_decay=0.1),
    "Adam": lambda p, lr: optim.Adam(p, lr, weight_decay=0.1, amsgrad=True, maximize=True),
    "SGD": optim.SGD,
    "Nesterov": lambda p, lr: optim.SGD(p, lr, momentum=0.9, nesterov=True, weight_decay=0.1),
}
NAMES = ("Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "Muon", "NAdam", "RAdam", "RMSprop", "Rprop")
GENERAL = {**{name: getattr(optim, name) for name in NAMES}, "SharedScale": SharedScale, "SignAdam": SignAdam}


def matrices():
    return nn.ParameterList([torch.randn(48, 64), torch.randn(64, 32).T])


def feed(model, optimizer, steps):
    """Step on gradients that bf16 holds exactly, and that point the same way on average."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = (1 + torch.randn(p.shape, generator=generator)).bfloat16().to(p.dtype)
        optimizer.step()


def travel(precision, make, lr, steps):
    torch.manual_seed(0)
    rt = cpu_runtime(precision)
    model = matrices()
    model, optimizer = rt.prepare(model, make(model.parameters(), lr))
    start = flat(rt.full_state_dict(model).values()).double()
    feed(model, optimizer, range(steps))
    return flat(rt.full_state_dict(model).values()).double() - start


@pytest.mark.parametrize("name", FUSED | GENERAL)
def test_split_takes_the_steps_of_fp32(name):
    found, exact = (travel(precision, (FUSED | GENERAL)[name], 1e-2, 8) for precision in ("bf16-split", "fp32"))
    assert relative_error(found, exact) < 1e-5


@pytest.mark.parametrize(
    ("precision", "name"),
    [
        *(("bf16-true", name) for name in (*FUSED, "NAdam", "RMSprop", "SharedScale")),
        *(("bf16-compact", name) for name in FUSED),
    ],
)
def test_updates_far_below_one_ulp_arrive_on_average(precision, name):
    lr = 2e-5 if name == "Nesterov" else 2e-4
    found, exact = (travel(preset, (FUSED | GENERAL)[name], lr, 60) for preset in (precision, "fp32"))
    assert (found @ exact / (exact @ exact)).item() == pytest.approx(1, abs=0.05)


def test_plain_bf16_loses_those_updates():
    model = matrices().bfloat16()
    start = flat(model.parameters())
    feed(model, optim.AdamW(model.parameters(), 2e-4), range(60))
    assert (flat(model.parameters()) == start).float().mean() > 0.85


@pytest.mark.parametrize(
    ("precision", "size"), [("bf16-split", 14), ("bf16-true", 8), ("bf16-compact", 6), ("bf16-minimal", 5.125)]
)
def test_bytes_per_parameter(precision, size):
    model = nn.Linear(256, 256, bias=False)
    model, optimizer = cpu_runtime(precision).prepare(model, optim.AdamW(model.parameters()))
    feed(model, optimizer, [0])
    held = [model.weight, model.weight.grad, *optimizer.state_dict()["state"][0].values()]
    held += [remainder_of(model.weight)] if precision == "bf16-split" else []
    assert size <= sum(tensor.nbytes for tensor in held) / model.weight.numel() < size + 0.16


@pytest.mark.parametrize(
    ("precision", "name"), [("bf16-true", "AdamW"), ("bf16-true", "NAdam"), ("bf16-compact", "AdamW")]
)
def test_replicas_round_alike_and_leave_the_random_stream_alone(precision, name):
    original = matrices()
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = torch.get_rng_state()
        model = copy.deepcopy(original)
        feed(*cpu_runtime(precision).prepare(model, (FUSED | GENERAL)[name](model.parameters(), 1e-3)), range(3))
        assert torch.equal(torch.get_rng_state(), before)
        results.append(flat(model.parameters()))
    assert torch.equal(*results)


@pytest.mark.parametrize("precision", LEAN_PRESETS)
@pytest.mark.parametrize("name", ["AdamW", "Nesterov"])
def test_a_hand_made_checkpoint_resumes_bit_for_bit(precision, name):
    def build():
        model = matrices()
        return cpu_runtime(precision).prepare(model, FUSED[name](model.parameters(), 1e-3))

    first = build()
    second = build()
    file = io.BytesIO()
    feed(*first, range(3))
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file), strict=True):
        part.load_state_dict(state)
    for run in (first, second):
        feed(*run, range(3, 6))
    assert torch.equal(*(flat(cpu_runtime(precision).full_state_dict(run[0]).values()) for run in (first, second)))


@pytest.mark.parametrize("precision", LEAN_PRESETS)
def test_a_hand_made_checkpoint_loads_under_fp32_weights(precision):
    model = matrices()
    twin = matrices()
    model, optimizer = cpu_runtime(precision).prepare(model, optim.AdamW(model.parameters()))
    twin, wide = cpu_runtime("bf16").prepare(twin, optim.AdamW(twin.parameters()))
    feed(model, optimizer, [0])
    wide.load_state_dict(optimizer.state_dict())
    assert set(wide.state[twin[0]]) == {"step", "exp_avg", "exp_avg_sq"}
    error = relative_error(wide.state[twin[0]]["exp_avg"], 0.1 * model[0].grad.float())
    assert error < (2**-2 if precision == "bf16-minimal" else 2**-4)


def test_a_pickled_optimiser_takes_the_same_steps():
    model = matrices()
    first = cpu_runtime("bf16-compact").prepare(model, optim.AdamW(model.parameters(), 1e-4))
    feed(*first, [0])
    second = pickle.loads(pickle.dumps(first))
    for run in (first, second):
        feed(*run, [1, 2])
    assert torch.equal(*(flat(run[0].parameters()) for run in (first, second)))


@pytest.mark.parametrize("fused", [None, True])
def test_a_deep_copy_goes_on_in_fp32_from_the_same_point(fused):
    model = matrices()
    first = cpu_runtime("bf16-split").prepare(model, optim.AdamW(model.parameters(), fused=fused))
    feed(*first, [0])
    second = copy.deepcopy(first)
    for run in (first, second):
        feed(*run, [1, 2])
    assert second[0][0].dtype is torch.float32
    assert relative_error(*(flat(run[0].state_dict().values()) for run in (first, second))) < 1e-6


def test_a_step_of_its_own_gets_its_arguments():
    class Shift(optim.Optimizer):
        def step(self, closure=None, *, by):
            self.param_groups[0]["params"][0].data += by

    model = nn.ParameterList([torch.zeros(1)])
    cpu_runtime("bf16-split").prepare(model, Shift(model.parameters(), {}))[1].step(by=2)
    assert model[0].item() == 2


@pytest.mark.parametrize("made", ["before", "after"])
def test_schedulers_hooks_and_closures_work_as_before(made):
    rt = cpu_runtime("bf16-split")
    model = nn.ParameterList([torch.zeros(2)])
    calls = []
    optimizer = optim.SGD(model.parameters(), lr=1)
    optimizer.register_step_post_hook(lambda *_: calls.append(None))
    scheduler = StepLR(optimizer, 1, 0.5) if made == "before" else None
    rt.prepare(model, optimizer)
    scheduler = scheduler or StepLR(optimizer, 1, 0.5)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            optimizer.zero_grad()
            assert optimizer.step(lambda: model[0].sum().backward() or "loss") == "loss"
            scheduler.step()
    assert (model[0].tolist(), len(calls)) == ([-1.75] * 2, 3)


@pytest.mark.parametrize("precision", ["bf16-split", "bf16-true"])
def test_lbfgs_converges(precision):
    model = nn.ParameterList([torch.zeros(8)])
    target = torch.randn(8)
    model, optimizer = cpu_runtime(precision).prepare(model, optim.LBFGS(model.parameters()))

    def closure():
        optimizer.zero_grad()
        loss = (model[0] - target).square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    assert model[0].dtype is torch.bfloat16
    assert relative_error(model[0], target) < 2**-7


@pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam, optim.Adagrad])
def test_sparse_gradients(kind):
    results = []
    for precision in ("bf16-split", "fp32"):
        torch.manual_seed(0)
        rt = cpu_runtime(precision)
        model = nn.Embedding(6, 4, sparse=True)
        update = rt.updater(rt.prepare(model, kind(model.parameters(), lr=0.1))[1], accumulate=2, clip_norm=1)
        for _ in range(4):
            update(model(torch.tensor([1, 1, 4])).sum())
        results.append(rt.full_state_dict(model)["weight"])
    assert relative_error(*results) < 1e-6


@pytest.mark.parametrize("kind", [optim.AdamW, optim.RMSprop, SharedScale])
def test_kept_unfrozen_and_added_parameters_all_train_and_are_clipped_alike(kind):
    results = []
    for precision in ("bf16-split", "fp32"):
        rt = cpu_runtime(precision, ("0",))
        model = nn.ParameterList([torch.ones(4) for _ in range(3)])
        model[2].requires_grad_(False)
        optimizer = kind(model.parameters(), lr=1e-4)
        update = rt.updater(rt.prepare(model, optimizer)[1], clip_norm=1e-8)
        model[2].requires_grad_()
        optimizer.add_param_group({"params": model.append(torch.ones(4))[3]})
        for _ in range(3):
            update(sum(p.float().sum() for p in model))
        results.append(flat(rt.full_state_dict(model).values()) - 1)
    assert results[0].all()
    assert relative_error(*results) < 1e-2


def test_preparing_again_in_fp32_goes_on_from_the_same_point():
    model, twin = (torch.manual_seed(0) and matrices() for _ in range(2))
    optimizer = optim.AdamW(model.parameters())
    plain = optim.AdamW(twin.parameters())
    for precision, steps in (("fp32", [0]), ("bf16-split", [1, 2]), ("fp32", [3])):
        feed(*cpu_runtime(precision).prepare(model, optimizer), steps)
    feed(twin, plain, range(4))
    assert relative_error(flat(model.parameters()), flat(twin.parameters())) < 1e-6


@pytest.mark.parametrize(
    ("precision", "make", "message"),
    [
        ("fp16-true", optim.AdamW, "for inference.*fp16, bf16, bf16-split"),
        ("bf16-compact", SignAdam, "not those of SignAdam. Use bf16-true"),
        ("bf16-true", lambda p: optim.Adam(p, differentiable=True), "Adam with differentiable=True"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_changes(precision, make, message):
    rt = cpu_runtime(precision)
    model = small_network()
    for refuse in (lambda optimizer: rt.prepare(model, optimizer), rt.updater):
        with pytest.raises(MezzoError, match=message):
            refuse(make(model.parameters()))
    assert model[0].weight.dtype is torch.float32
