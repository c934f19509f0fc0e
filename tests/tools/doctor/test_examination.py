import collections
import contextlib
import gc
import multiprocessing.process
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import optimizer as optimizers
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

import mezzo
from mezzo.errors import UsageError
from mezzo.tools.doctor.detectors.overflow import Overflow
from tests.support import cpu_runtime
from tests.tools.doctor.support import (
    BF16,
    FP16,
    FP32,
    assert_blames,
    assert_silent,
    every_optimizer_form,
    examine,
    ones,
)

OPS = {
    "add": lambda x, y: x + y,
    "subtract in place": lambda x, y: x.clone().sub_(y),
    "add to itself": lambda x, y: (z := x.clone()).add_(z),
    "write a row": lambda x, y: x.clone().index_copy_(0, torch.tensor([1]), y[:1].to(x.dtype)),
    "divide": lambda x, y: x / y,
    "grow": lambda x, y: x * 300,
    "shrink": lambda x, y: x * 1e-5,
    "exp": lambda x, y: x.exp(),
    "log": lambda x, y: x.log(),
    "sin": lambda x, y: (x + torch.arange(1000, 1004).to(x.dtype)).sin(),
    "matmul": lambda x, y: x @ y.to(x.dtype),
    "transpose": lambda x, y: x.T,
    "softmax": lambda x, y: x.softmax(-1),
    "scan": lambda x, y: x.cumsum(0),
    "sort": lambda x, y: x.sort().values,
    "centre": lambda x, y: x - x.mean(),
    "dropout": lambda x, y: F.dropout(x),
    "draw": lambda x, y: x * (torch.rand_like(x) < 0.5),
    "noise": lambda x, y: x + torch.empty_like(x).normal_(),
    "rrelu": lambda x, y: F.rrelu(x.bfloat16(), training=True),
    "foreach": lambda x, y: torch._foreach_mul([x, y], [2.0, 3.0])[1],
    "bf16": lambda x, y: x.bfloat16(),
    "fp16": lambda x, y: x.half(),
    "fp32": lambda x, y: x.float(),
}


def overflow():
    return torch.full((4,), 300.0, dtype=FP16).square()  # blamed


def assert_undisturbed(program):
    """`program` returns tensors. They and the random stream have the same bits with the doctor as without."""
    outcomes = []

    def run():
        torch.manual_seed(0)
        outcomes.append([*program(), torch.get_rng_state()])

    run()
    examine(run)
    plain, examined = (
        [(t.dtype, t.shape, t.detach().reshape(-1).contiguous().view(torch.uint8).tolist()) for t in tensors]
        for tensors in outcomes
    )
    assert plain == examined


@given(st.lists(st.sampled_from(list(OPS)), min_size=1, max_size=6), st.sampled_from([BF16, FP16]), st.booleans())
def test_any_ops_give_the_same_bits(names, dtype, autocast):
    def program():
        values = [torch.randn(4, 4, dtype=dtype, requires_grad=True) for _ in range(2)]
        with torch.autocast("cpu", dtype, enabled=autocast):
            for name in names:
                values.append(OPS[name](values[-1], values[-2]))
        return [*values, *torch.autograd.grad(values[-1].sum(), values[:2], materialize_grads=True)]

    assert_undisturbed(program)


@every_optimizer_form
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["autocast", "bf16"])
def test_training_gives_the_same_bits(form, dtype):
    def program():
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 2)).to(dtype)
        optimizer = torch.optim.AdamW(model.parameters(), **form)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", BF16, enabled=dtype is FP32):
                loss = model(torch.randn(8, 4, dtype=dtype)).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=form.get("foreach"))
            optimizer.step()
        state = [value for entry in optimizer.state.values() for value in entry.values()]
        return [loss, *model.state_dict().values(), *(weight.grad for weight in model.parameters()), *state]

    assert_undisturbed(program)


def test_a_generator_of_the_scripts_own_is_drawn_from_once():
    def program():
        generator = torch.Generator().manual_seed(1)
        p = torch.rand(4, 8, dtype=BF16, generator=generator)
        return p.bernoulli(generator=generator), p.multinomial(1, generator=generator), generator.get_state()

    assert_undisturbed(program)


def test_unusual_tensors_pass_through():
    def program():
        x = torch.randn(4, 4).bfloat16()
        assert (x.to("meta") * 2).is_meta
        sparse = (x.to_sparse() * 2).to_dense()
        waves = torch.fft.fft(x.float()).abs()
        return (
            sparse,
            waves,
            x[:0].exp(),
            x[0, 0].cumsum(0),
            x.to(torch.float8_e4m3fn).float(),
            torch.vmap(torch.sin)(x),
        )

    assert_undisturbed(program)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "bf16-true"])
def test_a_loop_written_with_the_runtime_has_no_fault(precision):
    def program():
        runtime = cpu_runtime(precision)
        x = torch.randn(16, 8)
        model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
        model, optimizer = runtime.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
        update = runtime.updater(optimizer, accumulate=2, clip_norm=1.0)
        for _ in range(16):
            with runtime.autocast():
                loss = F.cross_entropy(model(x), torch.arange(16) % 4)
            update(loss)

    text = str(assert_silent(program))
    assert "optimiser steps" in text
    assert "No op ran in 16 bits" not in text


def surroundings():
    owners = [torch, torch.autograd, torch.cuda.amp.common, torch.autocast, torch.amp.GradScaler, threading.Thread]
    owners += [multiprocessing.process.BaseProcess, torch.autograd.function.BackwardCFunction]
    functions = {(owner, name): value for owner in owners for name, value in vars(owner).items() if callable(value)}
    hooks = dict(optimizers._global_optimizer_pre_hooks), dict(optimizers._global_optimizer_post_hooks)
    return functions, hooks, _get_current_dispatch_mode_stack(), torch._dynamo.eval_frame._stance.stance


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt, SystemExit])
def test_however_the_block_ends_the_report_is_filled_and_every_patch_undone(ending):
    before = surroundings()

    def program():
        assert all(now != then for now, then in zip(surroundings(), before, strict=True))
        overflow()
        if ending:
            raise ending

    report = examine(program, raises=ending)
    assert surroundings() == before
    assert_blames(report, "overflow", overflow)
    assert ("raised ValueError" in str(report)) == (ending is ValueError)
    assert ("Interrupted" in str(report)) == (ending is KeyboardInterrupt)


def test_one_examination_inside_another_is_refused():
    def program():
        with pytest.raises(UsageError, match="already examining"), mezzo.diagnose():
            pass
        overflow()

    assert_blames(examine(program), "overflow", overflow)


def test_a_detector_that_fails_is_reported_and_the_code_goes_on(monkeypatch):
    monkeypatch.setattr(Overflow, "see", lambda self, op: 1 / 0)
    with mezzo.diagnose(quiet=True) as report:
        result = torch.ones(2, dtype=FP16) + 1
    assert result.tolist() == [2, 2]
    assert "Could not examine `add`, which is a fault in mezzo: ZeroDivisionError" in str(report)


def test_the_record_does_not_grow_with_the_steps():
    def held():
        gc.collect()
        kinds = collections.Counter(map(type, gc.get_objects()))
        own = sum(count for kind, count in kinds.items() if str(kind.__module__).startswith("mezzo.tools.doctor"))
        return own + kinds[torch.Tensor]

    counts = []

    def program():
        weight = ones(8, BF16)
        total = torch.zeros((), dtype=BF16)
        optimizer = torch.optim.SGD([weight], lr=1e-4, momentum=0.9)
        for step in range(1, 65):
            optimizer.zero_grad()
            with torch.autocast("cpu", BF16):
                loss = (weight * torch.rand(8, dtype=BF16)).sum()
            loss.backward()
            optimizer.step()
            total = total + loss.detach()
            if step in (32, 64):
                counts.append(held())

    gc.freeze()  # Leaves only the new objects to count.
    try:
        examine(program)
    finally:
        gc.unfreeze()
    assert 0 < counts[1] <= counts[0] + 8


def test_no_tensor_or_module_is_kept_alive():
    def program():
        layer = nn.Linear(4, 4)
        x = torch.full((2, 4), 300.0)
        with torch.autocast("cpu", FP16):
            hidden = layer(x)
            infinite = hidden * 6e4
        infinite.sum().backward()
        tensors = [x, hidden, infinite, layer.weight, layer.weight.grad]
        return [weakref.ref(value) for value in (layer, *tensors, *(t.untyped_storage() for t in tensors))]

    with mezzo.diagnose(quiet=True) as report:
        alive = [reference() is not None for reference in program()]
    assert report.faults
    assert not any(alive)


def test_threads_are_examined():
    def program():
        with ThreadPoolExecutor(3) as pool:
            for future in [pool.submit(overflow) for _ in range(12)]:
                assert future.result().isinf().all()

    report = examine(program)
    assert_blames(report, "overflow", overflow)
    assert len(report.findings) == 1


def test_nodes_that_two_threads_number_alike_keep_their_own_lines():
    def doubled():
        x = ones(4, FP16)
        return (x + x).sum()

    def steep():
        x = torch.full((4,), 1e-5, dtype=FP16, requires_grad=True)
        return x.log().sum()  # blamed

    def program():
        with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
            losses = [first.submit(doubled).result(), second.submit(steep).result()]
        sum(losses).backward()

    assert_blames(examine(program), "overflow", steep)


def test_a_thread_may_outlive_the_examination():
    with ThreadPoolExecutor(1) as pool:
        report = examine(lambda: pool.submit(torch.ones, 2).result())
        assert pool.submit(overflow).result().isinf().all()
    assert str(report).endswith("no fault in 1 op.")


@pytest.mark.parametrize("wrapped", [False, True])
def test_steps_leaves_the_block_past_the_codes_own_handlers(wrapped):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            inner.step()

    weight = ones()
    weight.grad = torch.ones(8)
    inner = torch.optim.SGD([weight], lr=1)
    optimizer = Wrapper([weight], {}) if wrapped else inner

    def program():
        for _ in range(10):
            with contextlib.suppress(Exception):
                optimizer.step()

    text = str(examine(program, steps=3))
    assert weight[0] == 1 - 3
    assert "Stopped at the number of steps" in text
    assert text.endswith("and 3 optimiser steps.")


@pytest.mark.parametrize("steps", [0, -1, 1.5, True, "3"])
def test_steps_must_be_a_count(steps):
    with pytest.raises(UsageError, match="steps must be a whole number"), mezzo.diagnose(steps=steps):
        pass
