import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mezzo import MezzoError, Runtime
from mezzo.engine.shards import held
from tests.distributed.support import STRATEGIES, Job, assert_identical, change_error, sgd, train
from tests.support import relative_error

pytestmark = pytest.mark.parametrize("strategy", STRATEGIES)


class Traffic(TorchDispatchMode):
    """Each collective's name, with the dtype and size of the largest tensor in it."""

    def __init__(self):
        super().__init__()
        self.messages = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            largest = max(filter(torch.is_tensor, torch.utils._pytree.tree_leaves(args)), key=torch.numel)
            self.messages.append((func.__name__, largest.dtype, largest.numel()))
        return func(*args, **(kwargs or {}))


def traffic_of_each_call(strategy, precision):
    job, calls = Job(strategy, precision, accumulate=3), []
    for number in range(6):
        with Traffic() as traffic:
            job.update(*job.loss(number, (4, 4)))
        calls.append(traffic.messages)
    return calls, sum(p.numel() for p in job.model.parameters() if p.requires_grad)


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_gradients_travel_in_fp32_and_under_ddp_once_a_group(on_ranks, strategy, precision):
    (calls, parameters), _ = on_ranks(2, traffic_of_each_call, strategy, precision)
    large = [(name, dtype, size) for name, dtype, size in calls[5] if size > 100]
    assert {dtype for name, dtype, _ in large if "reduce" in name} == {torch.float32}
    if strategy == "ddp":
        assert [bool(messages) for messages in calls] == [False, False, True] * 2
        assert sum(size for *_, size in large) == pytest.approx(parameters, abs=2)
    else:
        block = min(size * dtype.itemsize for name, dtype, size in large if "gather" in name)
        assert block < 2.3 * (2 * 16 * 32 + 80)  # Its two matrices come in 16 bits.


def sum_of_a_long_group(strategy):
    rt = Runtime("bf16-true", "cpu", strategy)
    model, seen = nn.Linear(8, 4, bias=False), []
    model, optimizer = rt.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    update = rt.updater(optimizer, accumulate=300, before_step=lambda: seen.append(held(model.weight.grad).clone()))
    inputs = torch.rand(300, 2, 1, 8, generator=torch.Generator().manual_seed(1)).bfloat16().float()
    for x in inputs[:, rt.rank]:
        update(model(x).sum())
    return relative_error(seen[0], inputs.double().mean((0, 1)).expand_as(seen[0]))


def test_bf16_gradients_add_up_in_fp32(on_ranks, strategy):
    assert max(on_ranks(2, sum_of_a_long_group, strategy)) < 1e-5  # In bf16 the sum would be 3% out.


def scale_of(job):
    return (job.update.state_dict()["loss_scale"] or {"value": 1})["value"]


def with_a_bad_batch_on_one_rank(strategy, precision, poison):
    job = Job(strategy, precision, accumulate=2, ema=True)
    job.feed([(64, 64)] * 8)
    before, scale, rate = job.weights(), scale_of(job), job.scheduler.get_last_lr()
    loss, weight = job.loss(9, (4, 4))
    job.update(loss * (poison if job.rt.rank == 1 else 1), weight)
    (step,) = job.feed([(4, 4)])
    assert_identical(before, job.weights())
    assert job.scheduler.get_last_lr() == rate
    return step.skipped, scale_of(job) / scale, job.feed([(64, 64)] * 2)[-1].stepped


@pytest.mark.parametrize(
    ("precision", "poison", "scaled"), [("bf16-true", math.nan, 1), ("fp16", 1e6, 0.5), ("fp16", math.nan, 1)]
)
def test_every_rank_skips_together(on_ranks, strategy, precision, poison, scaled):
    assert on_ranks(2, with_a_bad_batch_on_one_rank, strategy, precision, poison) == [(True, scaled, True)] * 2


def with_weights_times(strategy, unit):
    job = Job(strategy, "fp16", stepper=sgd, accumulate=2)
    for number, sizes in enumerate([(40, 90), (70, 20)] * 4):
        loss, weight = job.loss(number, sizes)
        job.update(loss, torch.tensor(weight * unit) if job.rt.rank else weight * unit)
    return job.weights()


def test_the_unit_of_the_weights_changes_nothing(on_ranks, strategy):
    assert_identical(*(on_ranks(2, with_weights_times, strategy, unit)[0] for unit in (1.0, 2.0**100)))


def with_no_loss_on_rank_1(strategy):
    job = Job(strategy, stepper=sgd)
    before, (loss, weight) = job.weights(), job.loss(0, (5, 0))
    try:
        job.update(loss if weight else torch.zeros(()), weight)
    except MezzoError as error:
        return str(error)
    return before, job.weights(), None


def test_a_rank_without_a_loss_hangs_nobody(on_ranks, strategy):
    for result in on_ranks(2, with_no_loss_on_rank_1, strategy):
        if strategy == "fsdp":
            assert "pass weight=0" in result
        else:
            assert change_error(result, train("single", [(5, 0)], stepper=sgd)) < 1e-5


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.even, self.odd = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, which):
        return (self.odd if which else self.even)(x)


def each_with_its_own_expert(strategy):
    rt, model = Runtime("fp32", "cpu", strategy), Experts()
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    x, update = torch.randn(2, 3, 4), rt.updater(optimizer, accumulate=2 // rt.world_size)
    for which in range(rt.rank, 2, rt.world_size):
        update(model(x[which], which).square().mean())
    return rt.full_state_dict(model)


def test_ranks_may_reach_different_parameters(on_ranks, strategy):
    alone = each_with_its_own_expert("single")
    torch.testing.assert_close(on_ranks(2, each_with_its_own_expert, strategy), [alone] * 2)


def adversaries(strategy):
    rt = Runtime("fp32", "cpu", strategy)
    maker, critic = (nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, out)) for out in (4, 1))
    data = torch.randn(3, 2, 6, 2, 4)
    rt.prepare(maker, critic)
    make, judge = (rt.updater(sgd(model.parameters())) for model in (maker, critic))  # Optimisers made afterwards.
    for real, noise in (batch.chunk(rt.world_size, 1)[rt.rank] for batch in data):
        fake = maker(noise)
        judge(F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(real)).mean())
        make(F.softplus(-critic(fake)).mean())
    return rt.full_state_dict(maker), rt.full_state_dict(critic)


def test_two_updaters_stay_apart(on_ranks, strategy):
    alone = adversaries("single")
    torch.testing.assert_close(on_ranks(2, adversaries, strategy), [alone] * 2)


def by_hand(strategy, precision):
    job = Job(strategy, precision, stepper=sgd)
    before = job.weights()
    for number in range(3):
        job.optimizer.zero_grad()
        job.loss(number, (6, 6))[0].backward()
        job.optimizer.step()
    return before, job.weights(), None


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16-split", 0.02)])
def test_a_loop_with_no_updater_still_averages(on_ranks, strategy, precision, tolerance):
    first, second = on_ranks(2, by_hand, strategy, precision)
    assert_identical(first[1], second[1])
    assert change_error(first, by_hand("single", precision)) < tolerance


def with_a_callback(strategy):
    def before_step():
        job.model.blocks[0].up.weight.grad.mul_(3)
        job.model.offset.grad = None

    job = Job(strategy, stepper=sgd, before_step=before_step, clip_norm=0.1)
    before = job.weights()
    job.feed([(2, 7)])
    job.model.frozen.requires_grad_(True)
    job.model.blocks[1].requires_grad_(False)
    job.feed([(5, 1)] * 2)
    return before, job.weights(), None


def test_the_model_shows_its_gradients_and_may_be_unfrozen(on_ranks, strategy):
    assert change_error(on_ranks(2, with_a_callback, strategy)[0], with_a_callback("single")) < 1e-5


def with_batch_norm(strategy, precision):
    rt = Runtime(precision, "cpu", strategy)
    model = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    model.register_buffer("table", torch.tensor([1 / 3, -math.inf]))
    model, optimizer = rt.prepare(model, sgd(model.parameters()))
    batches = (1000.3 + torch.randn(12, 4)).split([2, 10, 0])
    rt.updater(optimizer)(model(batches[rt.rank]).square().mean(), len(batches[rt.rank]))
    state = rt.full_state_dict(model)
    torch.testing.assert_close(state["0.running_mean"], torch.cat(batches).mean(0), rtol=1e-6, atol=0)
    assert state["table"].tolist() == torch.tensor([1 / 3, -math.inf]).tolist()
    return state


@pytest.mark.parametrize("precision", ["bf16", "bf16-true"])
def test_running_statistics_are_weighted_means_and_no_buffer_or_input_is_cast(on_ranks, strategy, precision):
    assert_identical(*on_ranks(3, with_batch_norm, strategy, precision))


def means(strategy):
    rt = Runtime("fp32", "cpu", strategy)
    assert (rt.rank, rt.world_size) == (dist.get_rank(), 3)
    assert f"rank {rt.rank} of 3" in str(rt)
    return rt.mean(torch.tensor([[1.0, 2], [5, 6], [math.nan] * 2])[rt.rank], weight=[1, 3, 0][rt.rank]).tolist()


def test_a_mean_is_weighted_over_ranks(on_ranks, strategy):
    assert on_ranks(3, means, strategy) == [[4, 5]] * 3


def averaged(strategy, precision):
    job = Job(strategy, precision, stepper=sgd, ema=True)
    before = job.weights()
    job.feed([(3, 5)] * 3)
    job.loss(0, (3, 5))  # With no backward, this leaves the model's own weights gathered.
    trained = job.weights()
    job.loss(0, (3, 5))
    with job.ema.applied(), torch.no_grad():
        outputs, inside = job.model(torch.arange(5)), job.weights()
    assert_identical(trained, job.weights())
    return before, inside, outputs


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16-split", 0.02)])
def test_the_average_is_one_processs(on_ranks, strategy, precision, tolerance):
    run, alone = on_ranks(2, averaged, strategy, precision)[0], averaged("single", precision)
    assert change_error(run, alone) < tolerance
    assert relative_error(run[2], alone[2]) < tolerance


def compiled(strategy):
    job = Job(strategy, "bf16", stepper=sgd)
    before, model = job.weights(), job.model
    job.model = torch.compile(model, backend="aot_eager")
    job.feed([(4, 4)] * 2)
    torch._dynamo.reset()
    return before, job.weights(), None


def test_a_compiled_model_trains(on_ranks, strategy):
    alone = train("single", [(4, 4)] * 2, precision="bf16", stepper=sgd)
    assert change_error(on_ranks(2, compiled, strategy)[0], alone) < 0.02


def with_plain_passes_and_a_generator(strategy, precision, pauses):
    job = Job(strategy, precision, stepper=sgd, accumulate=2, clip_norm=0.5)
    gain = job.rt.prepare(nn.Linear(1, 1))
    update_other = job.rt.updater(torch.optim.SGD(gain.parameters(), lr=0))
    before, seen = job.weights(), []
    job.optimizer.register_step_pre_hook(
        lambda *_: seen.append(nn.utils.get_total_norm([job.model.blocks[0].up.weight.grad]).item())
    )
    for number in range(4):
        with job.rt.no_sync(job.model) if pauses else nullcontext():
            job.loss(10 + number, (4, 4))[0].backward()
        update_other(job.loss(20 + number, (4, 4))[0] + gain(torch.ones(1)).sum())
        job.update(*job.loss(number, (0, 9) if number == 1 else (7, 2)))
    return before, job.weights(), seen


@pytest.mark.parametrize(("precision", "pauses"), [("fp32", False), ("fp32", True), ("bf16-split", True)])
def test_plain_passes_join_the_step_and_another_updaters_do_not(on_ranks, strategy, precision, pauses):
    alone = with_plain_passes_and_a_generator("single", precision, pauses)
    runs = on_ranks(2, with_plain_passes_and_a_generator, strategy, precision, pauses)
    tolerance = 1e-4 if precision == "fp32" else 2**-5
    assert_identical(runs[0][1], runs[1][1])
    assert change_error(runs[0], alone) < tolerance
    assert runs[0][2] == pytest.approx(alone[2], rel=tolerance)
