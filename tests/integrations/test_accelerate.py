import copy
import functools
import itertools
import math
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator, DistributedType, cpu_offload, dispatch_model
from accelerate.utils import TorchDynamoPlugin
from safetensors.torch import load_model
from torch import nn

from mezzo import Runtime, checkpoint
from mezzo.errors import UsageError
from tests.integrations.accelerate_loop import (
    ORDERS,
    TOKENS,
    build,
    forget_settings,
    isolated,
    llama,
    share_of_change,
    train,
    weights,
)
from tests.support import LEAN_PRESETS, TRAINING_PRESETS, Call, flat, relative_error, small_network
from tests.test_docs import run_code

both_orders = pytest.mark.parametrize("order", ORDERS)


def in_turns(*presets):
    return pytest.mark.parametrize(("precision", "order"), list(zip(presets, itertools.cycle(ORDERS))))


@pytest.fixture(autouse=True)
def own_settings():
    with isolated():
        yield


@functools.cache
def in_fp32(lr):
    run = build(None, lr=lr)
    return train(run), weights(run)


def prepare(order, rt, accelerator, model):
    return accelerator.prepare(rt.prepare(model)) if order == "mezzo first" else rt.prepare(accelerator.prepare(model))


def product_dtype(model, layer):
    seen = []
    with layer.register_forward_hook(lambda layer, args, output: seen.append(output.dtype)):
        model(TOKENS[:1].to(layer.weight.device))
    return seen[0]


@in_turns(*TRAINING_PRESETS, "fp8")
@pytest.mark.usefixtures("fp8_at_any_width")
def test_the_loop_clips_and_learns_as_in_fp32(precision, order):
    exact_norms, exact = in_fp32(1e-3)
    run = build(precision, order, mixed="bf16", checkpointing=True)
    assert relative_error(train(run), exact_norms) < {"fp32": 1e-6, "fp8": 2**-3}.get(precision, 2**-6)
    assert 0.85 < share_of_change(weights(run), exact) < 1.15


@both_orders
def test_small_updates_survive(order):
    _, exact = in_fp32(1e-5)
    run = build("bf16-true", order, mixed="bf16", lr=1e-5)
    train(run)
    assert 0.85 < share_of_change(weights(run), exact) < 1.15


@both_orders
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("fp16", torch.float16)])
def test_the_policy_decides_the_matmuls_however_often_the_model_is_unwrapped(precision, dtype, order):
    run = build(precision, order, mixed="bf16")
    model = run.model
    for _ in range(2):
        with run.accelerator.autocast():
            assert product_dtype(model, model.lm_head) is dtype
        model = run.accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            assert product_dtype(same, same.lm_head) is dtype
        model = run.accelerator.prepare_model(model, evaluation_mode=True)
    assert model(TOKENS[:1], return_dict=False)[0].dtype is torch.float32


@both_orders
def test_a_model_that_the_user_compiled_keeps_its_policy_when_unwrapped(order):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    compiled = prepare(order, Runtime("fp16", "cpu"), accelerator, torch.compile(llama(), backend="eager"))
    model = accelerator.unwrap_model(compiled, keep_fp32_wrapper=False, keep_torch_compile=False)
    assert product_dtype(model, model.lm_head) is torch.float16
    assert model(TOKENS[:1]).logits.dtype is torch.float32


def test_an_accelerator_whose_settings_are_gone_is_passed_over():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    rt = Runtime("fp32", "cpu")
    _, model = accelerator.prepare(rt.prepare(small_network()), llama())
    forget_settings()
    assert product_dtype(rt.prepare(model), model.lm_head) is torch.float32


def test_a_wrapper_that_was_put_over_accelerates_stays_and_runs_in_the_policy():
    model = Accelerator(cpu=True, mixed_precision="bf16").prepare(nn.Linear(8, 8))
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda x: -inner(x))
    x = torch.randn(2, 8)
    assert torch.equal(Runtime("fp32", "cpu").prepare(model)(x), -F.linear(x, model.weight, model.bias))


def test_a_model_that_was_never_prepared_keeps_accelerates_autocast():
    accelerator = Accelerator(cpu=True, mixed_precision="bf16")
    ours, theirs = accelerator.prepare(Runtime("fp32", "cpu").prepare(llama()), llama())
    assert [product_dtype(model, model.lm_head) for model in (ours, theirs)] == [torch.float32, torch.bfloat16]


def test_the_optimiser_of_a_copy_is_refused_unless_accelerate_runs_that_copy():
    accelerator = Accelerator(cpu=True)
    model, twin = Runtime("bf16", "cpu").prepare(small_network()), small_network()
    optimizer = torch.optim.AdamW(twin.parameters())
    with pytest.raises(UsageError, match="live parameters"):
        accelerator.prepare(model, optimizer)
    accelerator.prepare(small_network(), optimizer)  # Neither was ever prepared.
    accelerator.prepare(twin)
    accelerator.prepare(model, optimizer)


def test_accelerate_may_be_imported_after_prepare():
    script = """
import sys, torch, mezzo
model = mezzo.Runtime("fp32", "cpu").prepare(torch.nn.Linear(8, 8))
assert "accelerate" not in sys.modules
x = torch.randn(2, 8)
before = model(x)
from accelerate import Accelerator
assert torch.equal(Accelerator(cpu=True, mixed_precision="bf16").prepare(model)(x), before)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@both_orders
def test_generation_gives_what_it_gives_without_accelerate(order):
    run = build("bf16-true", order, mixed="bf16")
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    models = run.accelerator.unwrap_model(run.model), run.rt.prepare(llama())
    assert torch.equal(*(torch.cat(model.generate(TOKENS[:1], **settings).logits) for model in models))


@in_turns("bf16", "bf16-true")
def test_the_scheduler_waits_on_a_skipped_step(precision, order):
    run = build(precision, order, mixed="bf16", batch=16)
    before = weights(run)
    train(run, factor=math.nan)
    assert run.accelerator.optimizer_step_was_skipped
    assert run.scheduler.get_last_lr() == [1e-3]
    assert torch.equal(weights(run), before)
    train(run)
    assert not run.accelerator.optimizer_step_was_skipped
    assert run.scheduler.get_last_lr() < [1e-3]


@both_orders
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16-true"])
def test_accelerates_grad_scaler_does_no_harm(cuda, precision, order):
    exact_norms, exact = in_fp32(1e-3)
    run = build(precision, order, mixed="fp16", device=cuda)
    assert run.accelerator.scaler.is_enabled()
    assert product_dtype(run.model, run.model.lm_head) is run.rt.policy.compute
    assert relative_error(train(run), exact_norms) < 2**-6
    assert 0.85 < share_of_change(weights(run), exact) < 1.15
    before = weights(run)
    train(run, factor=math.inf)
    assert run.accelerator.optimizer_step_was_skipped
    assert torch.equal(weights(run), before)
    assert train(run).isfinite().all()
    assert not run.accelerator.optimizer_step_was_skipped


@in_turns("fp16", *LEAN_PRESETS)
def test_load_state_resumes_bit_for_bit(precision, order, tmp_path):
    def finish(run):
        # fp16 flushes gradients this small to zero or not, according to the scale.
        return train(run, factor=2**-12), weights(run)

    whole = build(precision, order, mixed="bf16", batch=8)
    train(whole, factor=2**10)  # It lowers fp16's scale.
    whole.accelerator.save_state(tmp_path)
    expected = finish(whole)
    resumed = build(precision, order, mixed="bf16", batch=8)
    resumed.accelerator.load_state(tmp_path)
    torch.testing.assert_close(finish(resumed), expected, rtol=0, atol=0)


@pytest.mark.parametrize("precision", ["fp16", *LEAN_PRESETS])
def test_what_accelerate_saves_goes_on_training_without_mezzo(precision, tmp_path):
    run = build(precision, mixed="bf16", batch=8)
    train(run)
    run.accelerator.save_state(tmp_path)
    run.accelerator.save_model(run.model, tmp_path / "model")
    saved = weights(run)
    train(run)
    change = weights(run) - saved

    model = llama()
    load_model(model, tmp_path / "model/model.safetensors")
    assert torch.equal(flat(model.state_dict().values()).double(), saved)
    assert b"mezzo." not in (tmp_path / "optimizer.bin").read_bytes()
    plain = build(None, batch=8)
    plain.accelerator.load_state(tmp_path)
    train(plain)
    assert {int(state["step"]) for state in plain.optimizer.state.values()} == {4}
    assert relative_error(weights(plain) - saved, change) < 2**-2


def test_an_optimiser_that_has_stepped_is_handed_to_accelerate():
    found = []
    for hand_over in (lambda optimizer: optimizer, Accelerator(cpu=True).prepare):
        torch.manual_seed(0)
        model = small_network()
        model, optimizer = Runtime("bf16-compact", "cpu").prepare(model, torch.optim.AdamW(model.parameters()))
        for number in range(3):
            optimizer = hand_over(optimizer) if number == 1 else optimizer
            model(torch.ones(8)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        found.append(flat(model.parameters()))
    assert torch.equal(*found)


def test_the_updater_and_mezzos_checkpoints_take_accelerates_objects(tmp_path):
    def start():
        run = build("bf16-compact", "accelerate first", mixed="bf16")
        update = run.rt.updater(run.optimizer, accumulate=2, clip_norm=0.5, scheduler=run.scheduler)
        return run, update, {"model": run.model, "optimizer": run.optimizer, "update": update}

    def epoch(run, update):
        for tokens in run.loader:
            update(run.model(tokens, labels=tokens).loss)
        return weights(run)

    _, exact = in_fp32(1e-3)
    run, update, state = start()
    assert 0.85 < share_of_change(epoch(run, update), exact) < 1.15
    run.rt.save(tmp_path / "last", **state)
    expected = epoch(run, update)
    run, update, state = start()
    run.rt.load(tmp_path / "last", **state)
    assert torch.equal(epoch(run, update), expected)


def test_a_checkpoint_that_holds_the_wrapper_as_an_object_loads(tmp_path):
    run = build("bf16", batch=16)
    train(run)
    checkpoint.save(tmp_path / "last", {"optimizer": run.optimizer}, policy=run.rt.policy, models=[], options=None)
    resumed = build("bf16", batch=16)
    resumed.rt.load(tmp_path / "last", optimizer=resumed.optimizer)
    torch.testing.assert_close(*(each.optimizer.state_dict()["state"] for each in (run, resumed)), rtol=0, atol=0)


@both_orders
@pytest.mark.parametrize("regional", [False, True])
def test_a_compiled_model_runs_compiled_and_in_the_policy(order, regional):
    def forward(model, x):
        for block in model.blocks:
            x = block(x)
        return F.dropout(x, training=model.training)

    def network():
        torch.manual_seed(0)
        return Call(forward, blocks=nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)))

    torch.compiler.reset()
    plugin = TorchDynamoPlugin(backend="aot_eager", use_regional_compilation=regional)
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", dynamo_plugin=plugin)
    rt = Runtime("fp16", "cpu")
    model = prepare(order, rt, accelerator, network()).eval()
    x = torch.randn(4, 8)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        model(x)
    expected = rt.prepare(network()).eval()(x)
    assert torch.equal(model(x), expected)
    assert torch.equal(accelerator.unwrap_model(model, False, keep_torch_compile=False).eval()(x), expected)


@both_orders
@pytest.mark.parametrize(
    ("setting", "value", "name"),
    [
        ("distributed_type", DistributedType.DEEPSPEED, "DeepSpeed"),
        ("distributed_type", DistributedType.MEGATRON_LM, "Megatron-LM"),
        ("distributed_type", DistributedType.FSDP, "Accelerate's FSDP"),
        ("distributed_type", DistributedType.XLA, "XLA"),
        ("parallelism_config", mock.Mock(spec=[], tp_enabled=True), "tensor parallelism"),
        ("parallelism_config", mock.Mock(spec=[], cp_enabled=True), "context parallelism"),
        ("_mixed_precision", "fp8", "Accelerate's fp8"),
        ("device", torch.device("cuda", 1), "Accelerator is on cuda:1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(order, setting, value, name):
    """None of these can start here, so the setting is changed between the two calls."""
    accelerator = Accelerator(cpu=True)
    rt = Runtime("bf16-true", "cpu")
    first, second = (rt, accelerator) if order == "mezzo first" else (accelerator, rt)
    model = first.prepare(small_network())
    with mock.patch.object(accelerator.state, setting, value), pytest.raises(UsageError, match=name):
        second.prepare(model)


def test_the_code_on_the_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_code("docs/accelerate.md")["model"][0].weight.dtype is torch.bfloat16
    assert (tmp_path / "runs/last/optimizer.bin").exists()


def test_a_prepared_model_can_be_offloaded_for_inference():
    model = Runtime("bf16-true", "cpu").prepare(small_network())
    x = torch.randn(2, 8)
    expected = model(x)
    assert torch.equal(cpu_offload(model, torch.device("cpu"))(x), expected)


def test_a_device_map_works_on_the_runtimes_device_and_is_refused_elsewhere():
    rt = Runtime("bf16-true", "cpu")
    model = small_network()
    x = torch.randn(2, 8)
    expected = rt.prepare(copy.deepcopy(model))(x)
    assert torch.equal(rt.prepare(dispatch_model(model, {"": "cpu"}, force_hooks=True))(x), expected)
    with pytest.raises(UsageError, match="device_map"):
        rt.prepare(cpu_offload(small_network(), torch.device("cpu")))
