"""Released gradients with `clip_norm` give what the updater gives when it keeps them."""

import collections
import functools
import math
import weakref

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

import mezzo
from mezzo.engine.guard import SKIP_LIMIT
from mezzo.training import stepping
from tests.support import LEAN_PRESETS, cpu_runtime, flat, watching_gradients


class Network(nn.Module):
    def __init__(self, reentrant=None, repeats=1, **options):
        super().__init__()
        self.embed = nn.Embedding(6, 8)
        self.shift = nn.Parameter(torch.randn(6, 8))
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.25), nn.Linear(8, 8))
        self.head = nn.Linear(8, 6)
        self.head.weight = self.embed.weight
        self.repeats = repeats
        self.options = None if reentrant is None else {"use_reentrant": reentrant, **options}

    def forward(self):
        hidden = (self.embed(torch.arange(6))[None] + self.shift[None])[0]
        for _ in range(self.repeats):
            hidden = self.block(hidden) if self.options is None else checkpoint(self.block, hidden, **self.options)
        return self.head(hidden).square().mean()


class Run:
    def __init__(self, precision, release, kind=optim.AdamW, build=Network, stepped=nn.Module.parameters, scale=256.0):
        torch.manual_seed(0)
        self.rt = cpu_runtime(precision) if isinstance(precision, str) else mezzo.Runtime(precision, "cpu")
        if self.rt.policy.scale_loss:  # Kept gradients repeat a pass that overflows, recomputation and all.
            self.rt._engine.loss_scale.value = scale
        self.model = self.rt.prepare(build())
        made = kind(stepped(self.model))
        self.optimizers = made if isinstance(made, list) else [made]
        self.scheduler = optim.lr_scheduler.ExponentialLR(self.optimizers[0], 0.9)
        self.average = self.rt.ema(self.model, 0.5)
        self.update = self.rt.updater(
            self.optimizers, clip_norm=0.05, scheduler=self.scheduler, ema=self.average, release_gradients=release
        )

    def state(self):
        states = [state for each in self.optimizers for _, state in sorted(each.state_dict()["state"].items())]
        saved = [value.to_dense() for state in states for value in state.values() if torch.is_tensor(value)]
        with self.average.applied():
            averaged = flat(self.model.parameters())
        weights = self.rt.full_state_dict(self.model).values()
        return [*flat([*weights, averaged, *saved]).tolist(), self.scheduler.last_epoch]


@pytest.fixture(autouse=True)
def same_norm(monkeypatch):
    """The two add their squares in different orders, so the last bits of the norm are left out of the factor."""
    exact = stepping.clip_factor
    monkeypatch.setattr(stepping, "clip_factor", lambda norm, limit: exact(float(f"{norm:.2g}"), limit))


def assert_same(make, step=lambda run: run.update(run.model())):
    results = []
    for release in (False, True):
        run = make(release=release)
        steps = [step(run) for _ in range(3)]
        assert all(each.stepped and each.grad_norm > 0.05 for each in steps)
        results.append((run.state(), torch.rand(1).item(), [each.grad_norm for each in steps]))
    assert results[1] == (*results[0][:2], pytest.approx(results[0][2], rel=1e-6))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16", *LEAN_PRESETS])
def test_it_takes_the_same_steps(precision, reentrant):
    assert_same(functools.partial(Run, precision, build=lambda: Network(reentrant)))


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
@pytest.mark.parametrize("options", [{"repeats": 3}, {"preserve_rng_state": False}], ids=str)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_may_share_weights_and_draw_anew(precision, reentrant, options):
    assert_same(functools.partial(Run, precision, build=lambda: Network(reentrant, **options)))


def two_optimizers(parameters):
    parameters = list(parameters)
    return [optim.SGD(parameters[:4], 0.1, momentum=0.9), optim.RMSprop(parameters[3:])]


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_several_optimisers_share_one_norm(precision):
    assert_same(functools.partial(Run, precision, kind=two_optimizers))


class Sparse(nn.Embedding):
    def forward(self):
        return super().forward(torch.tensor([0, 1, 1, 3])).square().sum()


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16-true"])
def test_sparse_gradients_are_clipped(precision):
    kind = functools.partial(optim.SGD, lr=0.1)
    assert_same(functools.partial(Run, precision, kind=kind, build=lambda: Sparse(4, 8, sparse=True)))


def test_the_first_step_in_fp16_finds_its_loss_scale():
    assert_same(functools.partial(Run, "fp16", scale=2.0**16), lambda run: run.update(run.model() * 100))


def test_what_a_plain_backward_has_left_counts_once():
    def step(run):
        run.model.shift.square().sum().backward()
        return run.update(run.model())

    assert_same(functools.partial(Run, "fp32"), step)


@pytest.mark.parametrize("precision", ["fp32", "fp16", *LEAN_PRESETS])
def test_a_skipped_step_changes_nothing(precision):
    disturbed, undisturbed = (Run(precision, release=True) for _ in range(2))
    for run in (disturbed, undisturbed):
        run.model.eval()
        for _ in range(2):
            if run is disturbed:
                step = run.update(run.model() + run.model.shift.sum() * math.nan)
                assert (step.stepped, step.skipped) == (False, True)
                assert not run.update(run.model(), weight=torch.tensor(0)).stepped
            run.update(run.model())
    assert disturbed.state() == undisturbed.state()


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_other_tensors_get_their_gradient_once(precision, reentrant):
    found = []
    for release in (False, True):
        run = Run(precision, release, build=lambda: Network(reentrant), stepped=lambda model: model.head.parameters())
        scale = torch.ones((), requires_grad=True)
        for _ in range(2):
            loss = run.model()
            loss.retain_grad()
            run.update(loss * scale)
        found.append(flat([scale.grad, loss.grad, run.model.block[0].weight.grad]))
    assert torch.equal(*found)


def hook_everywhere(model, hook):
    """`hook(place, gradient)`, on a parameter before and after accumulation, on an activation, and on a module."""

    def on_output(module, inputs, output):
        if output.requires_grad:
            output.register_hook(lambda grad: hook("activation", grad))

    model.block[0].weight.register_hook(lambda grad: hook("parameter", grad))
    model.block[3].weight.register_post_accumulate_grad_hook(lambda weight: hook("accumulated", weight.grad))
    model.block[0].register_forward_hook(on_output)
    model.block[3].register_full_backward_hook(lambda module, inputs, outputs: hook("module", inputs[0]))


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16-true"])
@pytest.mark.parametrize("count", [None, 2], ids=["all stepped", "some stepped"])
def test_a_hook_that_only_looks_gets_each_gradient_once(precision, reentrant, count):
    found = []
    for release in (False, True):
        run = Run(precision, release, build=lambda: Network(reentrant), stepped=lambda m: [*m.parameters()][:count])
        found.append(collections.defaultdict(list))
        hook_everywhere(run.model, lambda place, grad: found[-1][place].append(grad.data.tolist()))
        run.update(run.model())
    assert len(found[1]) == 4
    assert found[1] == found[0]


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_hook_that_changes_a_gradient_changes_it_in_both_passes(precision, reentrant):
    def triple_unseen(place, grad):
        grad.data.mul_(3)

    def make(release):
        run = Run(precision, release, build=lambda: Network(reentrant))
        hook_everywhere(run.model, triple_unseen)
        run.model.shift.register_hook(lambda grad: -grad)
        return run

    assert_same(make)


class Detaching(Network):
    def forward(self):
        return self.block(self.embed.weight @ self.block[3].weight.detach().T).square().mean()


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_a_weight_that_backward_reads_again_is_stepped_last(precision):
    assert_same(functools.partial(Run, precision, build=Detaching))


class Deep(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(64))
        self.reentrant = reentrant

    def forward(self):
        hidden = torch.randn(4, 8, requires_grad=True)
        for layer in self.layers:
            is_plain = self.reentrant is None
            hidden = layer(hidden) if is_plain else checkpoint(layer, hidden, use_reentrant=self.reentrant)
        return hidden[:, 0].sum()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_neither_pass_holds_the_gradients_or_what_it_has_recomputed(reentrant):
    run = Run("fp32", release=True, build=lambda: Deep(reentrant))
    made = []
    alive = []

    def note(module, inputs):
        made.append(weakref.ref(inputs[0].untyped_storage()))
        alive.append(sum(reference() is not None for reference in made))

    for layer in run.model.layers:
        layer[1].register_forward_pre_hook(note)
    with watching_gradients(run.model) as shares:
        loss = run.model()
        assert run.update(loss).stepped
    assert max(shares) < 2 / 64
    assert reentrant is None or max(alive) <= 2
    assert not any(reference() for reference in made)


@pytest.fixture
def compiling():
    torch.compiler.reset()
    with torch._functorch.config.patch(donated_buffer=True):
        yield functools.partial(torch.compile, backend="aot_eager")
    torch.compiler.reset()


def test_compiled_blocks_take_the_same_steps(compiling):
    def make(release):
        torch.compiler.reset()
        run = Run("bf16-true", release, build=Deep)
        run.model.layers = run.model.layers[:2]
        for layer in run.model.layers:
            layer.forward = compiling(layer.forward)
        return run

    assert_same(make)


def test_a_graph_that_was_compiled_for_one_pass_is_refused_and_a_whole_one_warns(compiling):
    rt = cpu_runtime("fp32")
    model = rt.prepare(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)))
    loss = compiling(lambda: model(torch.ones(4, 8)).square().sum())
    loss().backward()
    model.zero_grad()
    update = rt.updater(optim.SGD(model.parameters()), clip_norm=1.0, release_gradients=True)
    with pytest.warns(UserWarning, match="Compile each block"), pytest.raises(mezzo.MezzoError, match=r"reset\(\)"):
        update(loss())
    torch.compiler.reset()
    assert [update(loss()).stepped for _ in range(2)] == [True, True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_only_the_graphs_of_its_models_stop_donating_buffers(compiling, dynamic):
    def make():
        return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))

    def donates(result):
        return bool(result.grad_fn._forward_cls.metadata.bw_donated_idxs)

    rt = cpu_runtime("fp32")
    model, stranger = rt.prepare(make()), make()
    update = rt.updater(optim.SGD(model.parameters()), clip_norm=1.0, release_gradients=True)
    loss = compiling(lambda hidden: hidden.tanh().sin().sum(), dynamic=dynamic)(model(torch.ones(4, 8)))
    assert not donates(loss)
    assert update(loss).stepped
    assert donates(compiling(lambda: stranger(torch.ones(4, 8)).sum())())


class DetachingInCheckpoint(nn.Module):
    """Its checkpoint reads a weight whose gradient comes from a later op, inside it or after it."""

    def __init__(self, reentrant, is_inside):
        super().__init__()
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 8)
        self.reentrant, self.is_inside = reentrant, is_inside

    def block(self, hidden):
        hidden = nn.functional.linear(hidden, self.last.weight.detach()).tanh()
        return self.last(hidden) if self.is_inside else hidden

    def forward(self):
        hidden = checkpoint(self.block, self.first(torch.eye(8)), use_reentrant=self.reentrant)
        return (hidden if self.is_inside else self.last(hidden)).square().sum()


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize(("reentrant", "is_inside"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_weight_that_a_checkpoint_reads_detached_is_stepped_last(precision, reentrant, is_inside):
    torch.compiler.reset()
    kind = functools.partial(optim.SGD, lr=1.0)
    assert_same(functools.partial(Run, precision, kind=kind, build=lambda: DetachingInCheckpoint(reentrant, is_inside)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_one_pass_that_is_an_error_but_a_hook_may_look_at_a_weight(reentrant):
    torch.compiler.reset()
    rt = cpu_runtime("bf16-true")
    model = rt.prepare(DetachingInCheckpoint(reentrant, is_inside=False))
    with pytest.raises(mezzo.MezzoError, match=r"read last\.weight after its step"):
        rt.updater(optim.SGD(model.parameters()), release_gradients=True)(model())
    seen = []
    hidden = checkpoint(model.first, torch.eye(8, requires_grad=True), use_reentrant=reentrant)
    hidden.register_hook(lambda _: seen.append(model.last.weight.norm()))
    assert rt.updater(optim.SGD(model.parameters()), release_gradients=True)(model.last(hidden).sum()).stepped
    assert seen


class Language(Network):
    def forward(self):
        hidden = self.block(self.embed(torch.arange(6)))
        return mezzo.linear_cross_entropy(hidden, self.head.weight, torch.arange(6).flip(0))


@pytest.mark.parametrize("precision", ["fp16", "bf16-true"])
def test_the_chunked_loss_and_int8_activations_bear_a_second_pass(precision):
    policy = mezzo.Policy.parse(precision).replace(activations="int8")
    assert_same(functools.partial(Run, policy, build=Language))


def test_endless_skips_name_the_parameter():
    run = Run("fp32", release=True, build=Deep)
    run.update._guard.skips_in_a_row = SKIP_LIMIT - 1
    with pytest.raises(mezzo.MezzoError, match=r"first parameter with one is layers\.5\.1\.bias"):
        run.update(run.model() + run.model.layers[5][1].bias.sum() * math.nan)
