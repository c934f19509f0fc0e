import json
import random
from pathlib import Path

import pytest
import torch

from mezzo import MezzoError, Runtime
from mezzo.checkpoint import tensor_files
from tests.checkpoint.support import Holder
from tests.distributed.support import ALL_PRESETS, STRATEGIES, Job, assert_identical, change_error

BATCHES = [(8, 24, 16), (32, 0, 16), (5, 6, 7), (16, 1, 30)] * 2


def resumed_inside_a_group(strategy, precision, path):
    options = {"precision": precision, "keep": ("*.norm",), "accumulate": 2, "ema": True}
    straight = Job(strategy, **options)
    straight.feed(BATCHES[:5])
    noise = torch.Generator().manual_seed(straight.rt.rank)
    straight.rt.save(path, **straight.state, noise=noise, epoch=3)
    straight.feed(BATCHES[5:], first=5)
    draws = torch.rand(1), torch.rand(1, generator=noise)

    job, noise = Job(strategy, seed=7, **options), torch.Generator()
    assert job.rt.load(path, **job.state, noise=noise) == {"epoch": 3}
    job.feed(BATCHES[5:], first=5)
    assert_identical(draws, (torch.rand(1), torch.rand(1, generator=noise)))
    assert_identical(straight.weights(), job.weights())
    with straight.ema.applied(), job.ema.applied():
        assert_identical(straight.weights(), job.weights())


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("precision", ALL_PRESETS)
def test_three_ranks_resume_bit_for_bit(on_ranks, tmp_path, strategy, precision):
    on_ranks(3, resumed_inside_a_group, strategy, precision, tmp_path)


def halves(job):
    return [{1: (40,), 2: (9, 31), 3: (20, 0, 20)}[job.rt.world_size]] * 2


def save_and_go_on(strategy, precision, path):
    job = Job(strategy, precision, ema=True)
    job.feed(halves(job))
    job.rt.save(path, **job.state)
    return go_on(job)


def load_and_go_on(strategy, precision, path):
    job = Job(strategy, precision, ema=True, seed=5)
    job.rt.load(path, **job.state)
    return go_on(job)


def go_on(job):
    before, draws = job.weights(), (torch.rand(1).item(), random.random())
    with job.ema.applied():
        average = job.weights()
    job.feed(halves(job), first=2)
    return before, job.weights(), (average, draws)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16-split", 0.03), ("bf16-compact", 0.2), ("bf16-minimal", 0.3)]
)
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (("fsdp", 3), ("fsdp", 2)),
        (("fsdp", 2), ("ddp", 3)),
        (("fsdp", 3), ("single", 1)),
        (("ddp", 2), ("fsdp", 3)),
        (("single", 1), ("fsdp", 2)),
    ],
    ids=str,
)
def test_a_checkpoint_moves_between_strategies_and_sizes(on_ranks, tmp_path, source, target, precision, tolerance):
    def run(function, strategy, size):
        arguments = (strategy, precision, tmp_path)
        return on_ranks(size, function, *arguments) if size > 1 else [function(*arguments)]

    saved, loaded = run(save_and_go_on, *source)[0], run(load_and_go_on, *target)
    assert_identical((saved[0], saved[2][0]), *((before, average) for before, _, (average, _) in loaded))
    assert change_error(loaded[0], saved) < tolerance  # So the moments and the schedule came too.
    draws = [draws for _, _, (_, draws) in loaded]
    assert len({*draws, saved[2][1]}) == 1 + target[1]
    assert draws == [draws for _, _, (_, draws) in run(load_and_go_on, *target)]


def save_mid_group(strategy, path):
    job = Job(strategy, accumulate=3)
    job.feed([(2, 3)])
    job.rt.save(path, **job.state)
    return job.weights()


def refusal_of_the_updater(strategy, path):
    job = Job(strategy, accumulate=3, seed=4)
    before = job.weights()
    with pytest.raises(MezzoError) as refusal:
        job.rt.load(path, **job.state)
    assert_identical(before, job.weights())
    job.rt.load(path, model=job.model, optimizer=job.optimizer)
    return str(refusal.value), job.weights()


def test_a_half_finished_group_cannot_be_dealt_anew(on_ranks, tmp_path):
    weights, _ = on_ranks(2, save_mid_group, "fsdp", tmp_path)
    others = [*on_ranks(3, refusal_of_the_updater, "fsdp", tmp_path), refusal_of_the_updater("single", tmp_path)]
    assert all("2 ranks were 1 calls into an accumulation group" in message for message, _ in others)
    assert "under another strategy" in on_ranks(2, refusal_of_the_updater, "ddp", tmp_path)[1][0]
    assert_identical(weights, *(loaded for _, loaded in others))


def test_each_rank_writes_its_own_rows_in_the_first_format(on_ranks, tmp_path):
    weights, _ = on_ranks(2, save_mid_group, "fsdp", tmp_path)
    document = json.loads((tmp_path / "mezzo-manifest.json").read_text())
    assert (document["version"], document["ranks"], len(list(tmp_path.iterdir()))) == (3, 2, 3)
    chunks = document["tensors"]["model/values/tokens.weight"]["chunks"]
    assert [(c["offset"], c["shape"], c["file"][23:28]) for c in chunks] == [
        ([0, 0], [12, 16], "00000"),
        ([12, 0], [11, 16], "00001"),
    ]
    assert "model/values/head.weight" not in document["tensors"]
    assert weights["head.weight"].data_ptr() == weights["tokens.weight"].data_ptr()
    assert {type(value) for value in weights.values()} == {torch.Tensor}


class Refusing(Holder):
    def load_state_dict(self, state):
        if state == "saved" and torch.distributed.get_rank() == 1:
            raise KeyError("no")
        self.state = state


def failing_on_rank_1(strategy, path):
    job = Job(strategy)
    rt, saved = job.rt, job.weights()
    rt.save(path, **job.state, extra=Refusing("saved"))
    files = sorted(path.iterdir())
    job.feed([(2, 3)])

    def full_disk(file, tensors):
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MezzoError, match="No space left"):  # noqa: PT012
        if rt.rank:
            patch.setattr(tensor_files, "write", full_disk)
        rt.save(path, **job.state)
    with pytest.raises(MezzoError, match="of type object"):
        rt.save(path, **job.state, note=object() if rt.rank else None)
    with pytest.raises(MezzoError, match="Save the same on all"):
        rt.save(path, **{f"name{rt.rank}": 1})
    with pytest.raises(MezzoError, match="one folder"):
        rt.save(Path(f"{path}-{rt.rank}"), **job.state)
    assert sorted(path.iterdir()) == files

    trained, extra = job.weights(), Refusing("live")
    with pytest.raises(MezzoError, match="KeyError"):
        rt.load(path, **job.state, extra=extra)
    assert_identical(trained, job.weights())
    assert extra.state == "live"
    rt.load(path, **job.state)
    assert_identical(saved, job.weights())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_failure_on_one_rank_is_raised_on_all_and_loses_nothing(on_ranks, tmp_path, strategy):
    on_ranks(2, failing_on_rank_1, strategy, tmp_path / "last")


def restarted_for_each_step(strategy):
    """As a new process would be, from the weights alone. Each step is a sixteenth of the gap above 1."""
    weights = {"weight": torch.ones(64, 64)}
    for _ in range(16):
        rt, layer = Runtime("bf16-true", "cpu", strategy), torch.nn.Linear(64, 64, bias=False)
        layer.load_state_dict(weights)
        layer, optimizer = rt.prepare(layer, torch.optim.SGD(layer.parameters(), lr=2**-11))
        layer(-torch.ones(64)).sum().backward()
        optimizer.step()
        weights = rt.full_state_dict(layer)
    return (weights["weight"].double() - 1) * 2**7


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_ranks_that_start_again_from_saved_weights_round_anew_and_alike(on_ranks, strategy):
    gaps, others = on_ranks(2, restarted_for_each_step, strategy)
    assert_identical(gaps, others)
    assert (gaps.mean().item(), gaps.var().item()) == pytest.approx((1, 15 / 16), rel=0.15)
