"""The fused steps against PyTorch's optimisers, and the faults of plain bf16 that they avoid."""

import functools
import os
import platform
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from mezzo import MezzoError, hardware
from mezzo.buckets import as_bytes
from mezzo.kernels import steps
from mezzo.kernels.cpu import steps as cpu_steps
from mezzo.kernels.steps import Key, Packed, Slot, batched, plain
from tests.pretend_cuda import counters
from tests.support import relative_error

FORMATS = ("split", "true", "compact")
GPU = hardware.devices()[0]
# Whether PyTorch's kernels round the result of a multiplication before adding it is up to the compiler that built them.
TORCH_FUSES = platform.system() == "Linux" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")

ADAM = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "maximize": False}
SGD = {"lr": 1e-2, "momentum": 0.9, "dampening": 0.0, "nesterov": False, "weight_decay": 0.0, "maximize": False}


def adam(slots, **settings):
    steps.adam(slots, **{"decoupled": True, "grad_factor": 1.0} | ADAM | settings)


def sgd(slots, **settings):
    steps.sgd(slots, **{"grad_factor": 1.0} | SGD | settings)


RULES = {"adam": (adam, 2), "amsgrad": (adam, 3), "sgd": (sgd, 1), "bare sgd": (functools.partial(sgd, momentum=0), 0)}


def make_slot(stored, values, moments=2, parameter=0):
    """A slot before its first step, whose gradient is the weight in bf16."""
    weight, remainder = steps.split(values)
    if stored == "compact":
        zeros = tuple(steps.packed_zeros(values.shape, values.device) for _ in range(moments))
    else:
        zeros = tuple(torch.zeros_like(values if stored == "split" else weight) for _ in range(moments))
    return Slot(weight, remainder if stored == "split" else None, weight.clone(), zeros, Key(7, 1, parameter), 1)


def at_step(slot, step, grad):
    return slot._replace(grad=grad, key=slot.key._replace(step=step), step=step)


def widened(slot):
    """The weight and the moments in fp32."""
    weight = slot.weight.float() if slot.remainder is None else steps.join(slot.weight, slot.remainder)
    moments = (steps.unpack(m, i == 0) if isinstance(m, Packed) else m.float() for i, m in enumerate(slot.moments))
    return [weight, *moments]


def assert_same_values(actual, expected, exact=TORCH_FUSES):
    """If not exact, allow for last bits of fp32 and for the rare rounding that those tip the other way."""
    for ours, theirs in zip(actual, expected, strict=True):
        if exact:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            is_close = torch.isclose(ours.cpu(), theirs, rtol=1e-5, atol=1e-6, equal_nan=True)
            assert (~is_close).sum() <= 1e-3 * is_close.numel()


def use_route(monkeypatch, run):
    """On every device."""
    monkeypatch.setattr(cpu_steps, "run", run)
    monkeypatch.setattr(batched, "run", run)


def train(rule, stored, shapes, device="cpu"):
    """The weights and moments after three steps, at a changing rate.

    Gradients are fp32. In bf16 one may cancel a moment exactly, and a last bit then decides its block's shift.
    """
    step, moments = RULES[rule]
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    slots = [make_slot(stored, draw(shape).to(device), moments, index) for index, shape in enumerate(shapes)]
    for count in (1, 2, 3):
        slots = [at_step(slot, count, draw(slot.weight.shape).to(device)) for slot in slots]
        step(slots, lr=1e-2 / count, weight_decay=0.1, grad_factor=0.3)
    return [values for slot in slots for values in widened(slot)]


def assert_split_follows(step, make_optimizer, state_names, grad_dtype):
    # PyTorch treats the elements beyond its last whole vector differently, so the size leaves none.
    parameter = torch.randn(144)
    slot = make_slot("split", parameter, len(state_names))
    optimizer = make_optimizer([parameter], fused=True)
    for count in range(1, 5):
        grad = torch.randn(144).to(grad_dtype)
        parameter.grad = grad.float() * 0.3
        optimizer.step()
        step([at_step(slot, count, grad)], grad_factor=0.3)
    assert_same_values(widened(slot), [parameter, *(optimizer.state[parameter][name] for name in state_names)])


common = {
    "lr": st.sampled_from([0.0, 2e-6, 1e-3, 0.1]),
    "weight_decay": st.sampled_from([0.0, 0.1]),
    "maximize": st.booleans(),
}
grad_dtypes = st.sampled_from([torch.bfloat16, torch.float32])
betas = st.tuples(st.sampled_from([0.0, 0.3, 0.5, 0.9]), st.sampled_from([0.0, 0.95, 0.999]))


@given(st.fixed_dictionaries(common | {"betas": betas}), st.booleans(), st.booleans(), grad_dtypes)
def test_split_takes_the_steps_of_fp32_adam(settings, decoupled, amsgrad, grad_dtype):
    assert_split_follows(
        functools.partial(adam, decoupled=decoupled, **settings),
        functools.partial(torch.optim.AdamW if decoupled else torch.optim.Adam, amsgrad=amsgrad, **settings),
        ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + amsgrad],
        grad_dtype,
    )


@given(
    st.fixed_dictionaries(common),
    st.sampled_from([{}, {"momentum": 0.0}, {"dampening": 0.2}, {"nesterov": True}]),
    grad_dtypes,
)
def test_split_takes_the_steps_of_fp32_sgd(settings, style, grad_dtype):
    settings = SGD | settings | style
    names = ["momentum_buffer"] if settings["momentum"] else []
    step, make_optimizer = (functools.partial(function, **settings) for function in (sgd, torch.optim.SGD))
    assert_split_follows(step, make_optimizer, names, grad_dtype)


def test_sgd_without_momentum_leaves_an_old_buffer_alone():
    slot = make_slot("split", torch.ones(3), moments=1)
    sgd([slot], lr=0.25, momentum=0.0, dampening=0.5)
    assert [values.tolist() for values in widened(slot)] == [[0.75] * 3, [0.0] * 3]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stored", ["true", "compact"])
def test_a_rounded_step_is_the_fp32_step_rounded(rule, stored):
    step, moments = RULES[rule]
    slot = make_slot(stored, torch.randn(70, 301), moments)
    step([slot])
    slot = at_step(slot, 2, torch.randn(70, 301).bfloat16())
    weight, *moments = widened(slot)
    exact = Slot(*steps.split(weight), slot.grad, tuple(moments), slot.key, slot.step)
    step([slot, exact], weight_decay=0.1)

    def rounded(values, stream):
        if stream and stored == "compact":
            return steps.unpack(steps.pack(values, stream == 1, slot.key, stream), stream == 1)
        return steps.round_stochastically(values, slot.key, stream).float()

    assert_same_values(widened(slot), [rounded(values, i) for i, values in enumerate(widened(exact))], exact=True)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stored", FORMATS)
def test_the_kernel_agrees_with_the_reference(rule, stored, monkeypatch):
    shapes = [(), (0, 4), (128,), (3, 43), (16385,)]
    results = train(rule, stored, shapes)
    use_route(monkeypatch, plain.run)
    # `torch.sqrt` is not always correctly rounded.
    assert_same_values(results, train(rule, stored, shapes), exact=False)


def stored_bytes(slots):
    parts = [part for slot in slots for m in slot.moments for part in (m.parts if isinstance(m, Packed) else [m])]
    parts += [part for slot in slots for part in (slot.weight, slot.remainder) if part is not None]
    return [as_bytes(part).cpu().numpy().tobytes() for part in parts]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("stored", FORMATS)
@pytest.mark.parametrize("bucket_blocks", [3, batched.BUCKET_BLOCKS])
def test_the_batched_route_stores_the_bits_of_the_reference(rule, stored, bucket_blocks, device, monkeypatch):
    """With buckets of three blocks, some parameters share one, some fill one and some are sliced."""
    step, moments = RULES[rule]
    shapes = [(), (0, 4), (5,), (128,), (3, 43), (384,), (7,), (9, 131), (2, 384), (1,), (31,)]
    monkeypatch.setattr(batched, "BUCKET_BLOCKS", bucket_blocks)
    results = []
    for run in (batched.run, plain.run):
        use_route(monkeypatch, run)
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
        slots = [make_slot(stored, draw(shape).to(device), moments, index) for index, shape in enumerate(shapes)]
        for count in (1, 2, 3):
            # Parameters differ in their counts, as when some sit steps out, and in their gradients' dtypes.
            for index, slot in enumerate(slots):
                grad = draw(slot.weight.shape).to(device, torch.bfloat16 if index % 4 else torch.float32)
                slots[index] = at_step(slot, count + index % 3, grad * 10.0 ** (index - 5))
            step(slots, weight_decay=0.1, grad_factor=0.3)
        results.append(stored_bytes(slots))
    assert results[0] == results[1]


def test_the_batched_route_makes_no_tensor_larger_than_a_bucket(monkeypatch):
    sizes = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not op.is_view:
                sizes.append(result.numel())
            return result

    slots = [make_slot("true", torch.ones(size)) for size in (5000, *[100] * 30)]
    monkeypatch.setattr(batched, "BUCKET_BLOCKS", 4)
    use_route(monkeypatch, batched.run)
    with Recording():
        adam(slots)
    assert max(sizes) == 4 * 128


@pytest.mark.parametrize("stored", FORMATS)
def test_the_thread_count_changes_no_bit(stored, monkeypatch):
    results = []
    for threads in (1, 3):
        monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
        results.append(train("adam", stored, [(70001,), (5,), (40000,)]))
    assert_same_values(*results, exact=True)


@pytest.mark.parametrize("stored", FORMATS)
def test_a_step_writes_its_targets_and_nothing_else(stored):
    arena = torch.ones(300, dtype=torch.bfloat16)
    slot = make_slot(stored, torch.ones(131))._replace(weight=arena[3:134])
    versions = (arena._version, slot.grad._version)
    random_state = torch.get_rng_state()
    adam([slot], lr=0.5, grad_factor=2.0)
    assert arena.tolist() == [1] * 3 + [0.5] * 131 + [1] * 166
    assert (slot.grad == 1).all()
    assert (arena._version, slot.grad._version) == (versions[0] + 1, versions[1])
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("stored", FORMATS)
def test_a_nan_gradient_or_an_infinite_weight_stays_in_its_own_element(stored):
    slot = make_slot(stored, torch.tensor([1.0, -torch.inf, 1.0]))
    # The first is the NaN that CUDA makes, which one more in its pattern would turn into zero.
    grad = torch.tensor([0x7FFFFFFF, 0, 0], dtype=torch.int32).view(torch.float32)
    for count in (1, 2):
        adam([at_step(slot, count, grad)])
    weight, *moments = widened(slot)
    assert weight[1:].tolist() == [-torch.inf, 1]
    assert all(values.isnan().tolist() == [True, False, False] for values in (weight, *moments))


def race(start, grads, **settings):
    """The distance moved and the second moment, in each format and under PyTorch's AdamW in float64 and in bf16."""
    slots = {stored: make_slot(stored, start) for stored in FORMATS}
    parameters = {"float64": start.double(), "plain": start.bfloat16()}
    optimizer = torch.optim.AdamW(parameters.values(), fused=True, **ADAM | settings)
    for count, grad in enumerate(grads, start=1):
        parameters["plain"].grad = grad.bfloat16()
        parameters["float64"].grad = parameters["plain"].grad.double()
        optimizer.step()
        adam([at_step(slot, count, parameters["plain"].grad) for slot in slots.values()], **settings)
    ends = {stored: widened(slot)[::2] for stored, slot in slots.items()}
    ends |= {name: (p, optimizer.state[p]["exp_avg_sq"]) for name, p in parameters.items()}
    moved = {name: start.double() - weight for name, (weight, _) in ends.items()}
    return moved, {name: moment.double() for name, (_, moment) in ends.items()}


def assert_means_follow_float64(results, tolerance, where=...):
    for stored in FORMATS:
        ratio = results[stored][where].mean() / results["float64"][where].mean()
        assert abs(ratio - 1) < tolerance, stored


def test_updates_far_below_a_bf16_step_add_up():
    moved, _ = race(torch.ones(16384), (torch.randn(16384) + 1 for _ in range(500)), lr=2e-6)
    assert not moved["plain"].any()
    assert_means_follow_float64(moved, 0.05)


def test_the_second_moment_decays():
    grads = (torch.randn(1024) * (1 if count < 200 else 0.01) for count in range(2500))
    _, second_moments = race(torch.zeros(1024), grads)
    assert second_moments["plain"].mean() > 8 * second_moments["float64"].mean()
    assert_means_follow_float64(second_moments, 0.03)


def test_outliers_do_not_change_their_neighbours_steps():
    scale = torch.ones(3, 512)
    scale[:, ::128] = torch.tensor([[1e2], [1e4], [1e8]])
    moved, _ = race(torch.zeros(3, 512), ((torch.randn(3, 512) + 0.5) * scale for _ in range(2000)))
    for row in range(3):
        assert_means_follow_float64(moved, 0.06, where=row)


def test_rarely_touched_rows_beside_busy_ones_step_as_far_as_in_float64():
    def grads():
        for count in range(3050):
            grad = torch.randn(64, 32) + 1
            grad[::2] *= 1e-3 * (count % 3000 < 10)
            yield grad

    moved, second_moments = race(torch.zeros(64, 32), grads())
    rare = slice(None, None, 2)
    assert_means_follow_float64(moved, 0.05, where=rare)
    assert relative_error(moved["compact"][rare], moved["float64"][rare]) < 0.25
    assert (second_moments["compact"] > second_moments["float64"] / 8).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grad": torch.ones(4, 4).half()}, "16 of torch.float16"),
        ({"weight": torch.ones(4, 4)}, "16 of torch.float32"),
        ({"remainder": torch.zeros(15, dtype=torch.int16)}, "got 15"),
        ({"remainder": torch.zeros(16, dtype=torch.int16, device="meta")}, "on meta"),
        ({"grad": torch.ones(4, 4).t()}, "not contiguous"),
        ({"moments": (Packed(torch.zeros(16).byte(), torch.zeros(0).short()),) * 2}, "Expected 2 values"),
        ({"moments": ()}, "2 or 3 moments"),
        ({"step": 0}, "from 1"),
    ],
)
def test_a_wrong_slot_is_refused_before_anything_is_written(change, message):
    good, bad = (make_slot("split", torch.ones(4, 4)) for _ in range(2))
    with pytest.raises(MezzoError, match=message):
        adam([good, bad._replace(**change)], lr=0.5)
    assert (good.weight == 1).all()


def test_numba_loads_with_the_first_call_and_kernels_are_cached_on_disk():
    steps.split(torch.ones(1))
    script = """
import sys, torch
from mezzo.kernels import steps
assert not {"numba", "torch._dynamo"} & set(sys.modules)
steps.split(torch.ones(1))
assert "torch._dynamo" not in sys.modules
"""
    log = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"NUMBA_DEBUG_CACHE": "1"})
    assert b"data loaded" in log
    assert b"data saved" not in log


@pytest.mark.gpu
@pytest.mark.parametrize("rule", ["adam", "sgd"])
@pytest.mark.parametrize("stored", FORMATS)
def test_a_gpu_takes_the_steps_of_the_cpu(rule, stored):
    shapes = [(), (100,), (300, 301)]
    assert_same_values(train(rule, stored, shapes, GPU), train(rule, stored, shapes), exact=False)


@pytest.mark.parametrize("stored", FORMATS)
def test_a_cuda_step_never_waits_for_the_device(stored, cuda):
    slots = [make_slot(stored, torch.randn(size, device=cuda)) for size in (3000, 5001)]
    with counters.waits() as waits:
        adam(slots)
    assert waits == []


@pytest.mark.parametrize("stored", FORMATS)
def test_more_small_parameters_launch_no_more_kernels(stored, cuda):
    launches = []
    for count in (2, 40):
        slots = [make_slot(stored, torch.randn(size + 1, device=cuda)) for size in range(count)]
        with counters.kernels() as launched:
            adam([at_step(slot, index + 1, slot.grad) for index, slot in enumerate(slots)])
        launches.append(launched)
    assert launches[0] == launches[1]


def test_a_step_under_a_dispatch_mode_is_the_same_step(device):
    expected = train("adam", "compact", [(5,), (300,)], device)
    with FlopCounterMode(display=False):
        assert_same_values(train("adam", "compact", [(5,), (300,)], device), expected, exact=True)
