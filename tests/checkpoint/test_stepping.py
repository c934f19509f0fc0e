"""A checkpoint that no step could follow is refused, and one that is merely unusual is not."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from mezzo.errors import UsageError
from tests.checkpoint.support import Holder, fingerprint, load, network, save, states, train
from tests.checkpoint.test_optimizers import OPTIMIZERS, matrices
from tests.support import cpu_runtime


class Run:
    def __init__(self, precision="fp32", kind=torch.optim.AdamW, calls=0, **settings):
        self.rt = cpu_runtime(precision)
        model = nn.Linear(3, 2)
        self.model, self.optimizer = self.rt.prepare(model, kind(model.parameters(), **settings))
        self.scheduler = lr_scheduler.MultiStepLR(self.optimizer, [2])
        self.ema = self.rt.ema(self.model, 0.9, warmup=True)
        self.update = self.rt.updater(self.optimizer, accumulate=2, scheduler=self.scheduler, ema=self.ema)
        self.parts = {"model": self.model, "optimizer": self.optimizer, "update": self.update}
        self.train(calls)

    @property
    def group(self):
        return self.optimizer.param_groups[0]

    @property
    def state(self):
        return self.optimizer.state[self.model.weight]

    def train(self, calls=2):
        steps = [self.update(self.model(torch.ones(3)).square().mean() / 64) for _ in range(calls)]
        return any(step.stepped for step in steps)

    def save(self, path, **parts):
        self.rt.save(path, **self.parts | parts)

    def load(self, path):
        self.rt.load(path, **self.parts)
        return self

    def refuses(self, path, message):
        before = states(*self.parts.values())
        with pytest.raises(UsageError, match=message):
            self.load(path)
        assert states(*self.parts.values()) == before
        assert self.train()


def named(value):
    return type(value).__name__ if not isinstance(value, str) else value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", "0.1"),
        ("lr", [0.1]),
        ("lr", torch.ones(2)),
        ("eps", 1j),
        ("weight_decay", 16**5000),
        ("maximize", {}),
        ("betas", 0.9),
        ("betas", (0.9,)),
        ("betas", (0.9, "x")),
        ("betas", {"a": 0.9, "b": 0.9}),
    ],
    ids=named,
)
def test_a_setting_that_cannot_work_is_refused(tmp_path, name, value):
    source = Run(calls=3)
    source.group[name] = value
    source.save(tmp_path)
    Run().refuses(tmp_path, f"Cannot load 'optimizer'.* the {name} of group 0 is ")


@pytest.mark.parametrize("precision", ["fp32", "bf16-compact", "bf16-minimal"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("step", torch.ones(2)),
        ("step", torch.tensor(-1.0)),
        ("step", torch.tensor(math.nan)),
        ("step", torch.tensor(1e30)),
        ("step", [1]),
        ("exp_avg", torch.zeros(2, 3, dtype=torch.int8)),
    ],
    ids=named,
)
def test_state_that_cannot_work_is_refused(tmp_path, precision, name, value):
    source = Run(precision, calls=3)
    source.state[name] = value
    source.save(tmp_path)
    Run(precision).refuses(tmp_path, f"Cannot load 'optimizer'.* the {name} of 'weight' is ")


@pytest.mark.parametrize("scales", [torch.zeros(1, 2), torch.zeros(2, 2, dtype=torch.int16)], ids=["dtype", "shape"])
@pytest.mark.parametrize("precision", ["bf16-compact", "bf16-minimal"])
def test_scales_that_do_not_fit_their_codes_are_refused(tmp_path, precision, scales):
    source = Run(precision, calls=3)
    source.state["exp_avg_scales"] = scales
    source.save(tmp_path)
    Run(precision).refuses(tmp_path, "the table of scales for the exp_avg of 'weight' is ")


@pytest.mark.parametrize("precision", ["bf16-minimal", "bf16-compact", "fp32"])
@pytest.mark.parametrize(
    "damage",
    [{"four_bit_shape": torch.Size((3, 2))}, {"codes": torch.zeros(2, dtype=torch.uint8)}],
    ids=["shape", "codes"],
)
def test_4_bit_codes_that_do_not_fit_their_parameter_are_refused(tmp_path, precision, damage):
    source = Run("bf16-minimal", calls=3)
    source.state["exp_avg"] = dict.get(source.state, "exp_avg")._replace(**damage)
    source.save(tmp_path)
    Run(precision).refuses(tmp_path, "Cannot load 'optimizer'")


@pytest.mark.parametrize("name", sorted(OPTIMIZERS.keys() - {"LBFGS", "Muon", "SGD"}))
def test_each_part_of_the_state_that_pytorch_makes_is_needed(tmp_path, name):
    model = matrices()
    source, target = (OPTIMIZERS[name](model.parameters()) for _ in range(2))
    train(model, source, steps=1)
    whole = source.state[model[0].weight]
    assert len(whole) > 1
    for key in whole:
        source.state[model[0].weight] = {other: whole[other] for other in whole if other != key}
        save(tmp_path, optimizer=source, models=[model])
        with pytest.raises(UsageError, match=rf"the {key} of '0\.weight' is missing"):
            load(tmp_path, optimizer=target, models=[model])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("per_rank/group/calls", -1, "the group's calls"),
        ("per_rank/group/total", [1.0], "the group's total"),
        ("per_rank/group/loss_sum", torch.ones(1), "the group's loss_sum"),
        ("per_rank/group/largest", None, "the group's largest"),
        ("per_rank/group/scale", math.nan, "the group's loss scale"),
        ("loss_scale/value", 0, "the loss scale"),
        ("loss_scale/good_steps", "x", "the loss scale's good_steps"),
        ("averages/0/updates", -10, "the average's number of updates"),
        ("averages/0/weights/bias", torch.ones(2, dtype=torch.int32), "the average of 'bias'"),
        ("schedulers/0/state/gamma", [0.1], "the gamma of MultiStepLR"),
        ("schedulers/0/state/milestones", {2: []}, "the milestones of MultiStepLR"),
        ("schedulers/0/state/last_epoch", "1", "the last_epoch of MultiStepLR"),
    ],
    ids=named,
)
def test_a_bad_field_of_the_updater_is_refused(tmp_path, path, value, message):
    source = Run("fp16", calls=3)
    node = state = source.update.state_dict()
    *parents, last = path.split("/")
    for key in parents:
        node = node[int(key) if key.isdigit() else key]
    node[last] = value
    source.save(tmp_path, update=Holder(state))
    Run("fp16").refuses(tmp_path, f"Cannot load 'update'.*: {message} is ")


def test_a_refused_scheduler_keeps_no_attribute_of_the_checkpoint(tmp_path):
    def build():
        optimizer = torch.optim.SGD(network().parameters())
        inner = lr_scheduler.ExponentialLR(optimizer, 0.9)
        return inner, lr_scheduler.SequentialLR(optimizer, [lr_scheduler.LinearLR(optimizer), inner], [2])

    inner, source = build()
    _, target = build()
    inner.gamma = "x"
    inner.note = 1
    source.note = 2
    save(tmp_path, scheduler=source)
    before = states(target)
    with pytest.raises(UsageError, match="the gamma of ExponentialLR is 'x'"):
        load(tmp_path, scheduler=target)
    assert states(target) == before


RATES = [1, 0.5, torch.tensor(0.5), torch.tensor([0.5]), np.float32(0.5), np.array(0.5)]


@pytest.mark.parametrize("saved", RATES, ids=named)
def test_any_sort_of_rate_loads_over_any_other(tmp_path, saved):
    Run(lr=saved, foreach=False).save(tmp_path)
    for live in RATES:
        target = Run(lr=live, foreach=False).load(tmp_path)
        assert fingerprint(target.group["lr"]) == fingerprint(saved)


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("betas", [0.8, 0.9], (0.9, 0.99)),
        ("betas", (torch.tensor(0.8), np.float32(0.9)), np.array([0.9, 0.99])),
        ("betas", torch.tensor([0.8, 0.9]), None),
        ("lr", None, 0.1),
        ("eps", torch.full((3,), 1e-8), 1e-8),
        ("maximize", 0, False),
        ("gamma", np.float64(0.5), 1),
        ("milestones", [], {3: 1}),
        ("note", "warm-up", 3),
        ("note", [1, 2], 0.5),
    ],
    ids=named,
)
def test_unusual_settings_load_in_both_directions(tmp_path, name, one, other):
    for saved, live in [(one, other), (other, one)]:
        source, target = Run(), Run()
        source.group[name] = vars(source.scheduler)[name] = saved
        target.group[name] = vars(target.scheduler)[name] = live
        source.save(tmp_path)
        target.load(tmp_path)
        assert fingerprint(target.group[name]) == fingerprint(vars(target.scheduler)[name]) == fingerprint(saved)


@pytest.mark.parametrize(
    ("precision", "kind", "change"),
    [
        ("fp32", torch.optim.AdamW, lambda run: run.state.clear()),
        ("fp32", torch.optim.AdamW, lambda run: run.state.update(step=0, note="x")),
        ("fp32", torch.optim.SGD, lambda run: (run.state.update(momentum_buffer=None), run.group.update(momentum=0.9))),
        ("bf16-true", torch.optim.AdamW, lambda run: run.group.update(amsgrad=True)),
        ("bf16-true", torch.optim.AdamW, lambda run: run.state.pop("exp_avg")),
    ],
    ids=["reset", "edited", "late momentum", "late amsgrad", "dropped moment"],
)
def test_state_that_the_next_step_completes_loads(tmp_path, precision, kind, change):
    source = Run(precision, kind, calls=2)
    change(source)
    source.save(tmp_path)
    target = Run(precision, kind).load(tmp_path)
    assert [source.train(), target.train()] == [True, True]
    assert states(target.model) == states(source.model)


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.bfloat16), ("bf16-split", torch.float64)], ids=str)
def test_moments_of_another_width_reach_a_fused_step_in_its_own(tmp_path, precision, dtype):
    source = Run(precision, calls=2)
    source.state["exp_avg"] = source.state["exp_avg"].to(dtype)
    source.save(tmp_path)
    target = Run(precision).load(tmp_path)
    assert fingerprint(target.state["exp_avg"]) == fingerprint(source.state["exp_avg"].float())
    assert target.train()


def test_a_subclass_may_give_pytorchs_names_other_meanings(tmp_path):
    class Own(torch.optim.RMSprop):
        pass

    class OwnSchedule(lr_scheduler.ExponentialLR):
        pass

    model = network()
    optimizers = [Own(model.parameters()) for _ in range(2)]
    source, target = [{"optimizer": optimizer, "scheduler": OwnSchedule(optimizer, 0.9)} for optimizer in optimizers]
    source["optimizer"].param_groups[0]["lr"] = source["scheduler"].gamma = "auto"
    source["optimizer"].state[model[0].weight] = {"step": [1, 2]}
    save(tmp_path, **source)
    load(tmp_path, **target)
    assert states(*target.values()) == states(*source.values())


def test_a_hook_may_mend_what_would_be_refused(tmp_path):
    source, target = Run(calls=2), Run()
    source.group["lr"] = "0.25"
    source.save(tmp_path)
    target.optimizer.register_load_state_dict_post_hook(lambda _: target.group.update(lr=float(target.group["lr"])))
    assert target.load(tmp_path).group["lr"] == 0.25
