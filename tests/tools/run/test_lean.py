import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from mezzo.engine.optim.weights import remainder_of
from tests.support import LEAN_PRESETS, OpLog, flat, relative_error, small_network
from tests.tools.run.support import BF16, FP16, FP32, launched, loss_of, train

each_preset = pytest.mark.parametrize("preset", LEAN_PRESETS)


def tensors_within(value):
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in tensors_within(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def made(kind=torch.optim.AdamW):
    model = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 4))
    return model, kind(model.parameters(), 1e-3)


@pytest.mark.parametrize(
    ("preset", "size"),
    [("bf16", 16), ("bf16-split", 14), ("bf16-true", 8), ("bf16-compact", 6), ("bf16-minimal", 5.125)],
)
def test_bytes_per_parameter(preset, size):
    with launched(preset):
        model = nn.Linear(256, 256, bias=False).cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        model(torch.ones(2, 256).cuda()).sum().backward()
        optimizer.step()
    tensors = [model.weight, model.weight.grad, *tensors_within(optimizer.state_dict()["state"])]
    tensors += [remainder_of(model.weight)] if preset == "bf16-split" else []
    assert sum(tensor.nbytes for tensor in tensors) / 256**2 == pytest.approx(size, abs=0.2)
    assert type(optimizer) is torch.optim.AdamW


@each_preset
def test_small_updates_are_not_lost(preset):
    with launched(preset):
        model = nn.Linear(64, 64, bias=False).cuda()
        nn.init.constant_(model.weight, 1.5)
        optimizer = torch.optim.AdamW(model.parameters(), 5e-4, weight_decay=0)
        for _ in range(32):
            optimizer.zero_grad()
            model(torch.ones(1, 64)).sum().backward()
            optimizer.step()
    assert model.weight.dtype is BF16
    assert 1.5 - model.weight.float().mean().item() == pytest.approx(32 * 5e-4, rel=0.1)


@each_preset
@pytest.mark.parametrize("model_first", [False, True], ids=["loaded last", "loaded before the optimiser"])
def test_the_scripts_own_checkpoint_resumes_bit_for_bit(preset, model_first, tmp_path):
    with launched(preset):
        model, optimizer = made()
        train(model, optimizer, range(2))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
        train(model, optimizer, range(2, 4))
    with launched(preset):
        weights, state = torch.load(tmp_path / "saved.pt", map_location="cuda")
        resumed = nn.Sequential(nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 4)).cuda()
        if model_first:
            resumed.load_state_dict(weights)
        optimizer = torch.optim.AdamW(resumed.parameters(), 1e-3)
        if not model_first:
            resumed.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(resumed, optimizer, range(2, 4))
    assert torch.equal(flat(resumed.parameters()), flat(model.parameters()))


@each_preset
def test_the_scripts_own_checkpoint_loads_without_mezzo(preset, tmp_path):
    with launched(preset):
        model, optimizer = made()
        train(model, optimizer, range(2))
        torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved.pt")
    plain, _ = made()
    plain.load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True)[0])
    assert torch.equal(flat(plain.parameters()), flat(model.parameters()).float())


@each_preset
def test_an_fp32_checkpoint_resumes_in_a_lean_preset(preset):
    model, optimizer = made()
    train(model, optimizer, range(2))
    weights, state = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, range(2, 6))
    with launched(preset):
        resumed, optimizer = made()
        resumed.load_state_dict(weights)
        optimizer.load_state_dict(state)
        train(resumed, optimizer, range(2, 6))
    assert optimizer.state[resumed[0].weight]["step"] == 6
    assert relative_error(flat(resumed.parameters()), flat(model.parameters())) < 0.01


def by_hand(average, model, rate):
    for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
        kept.data.mul_(1 - rate).add_(weight.data, alpha=rate)


def by_lerp(average, model, rate):
    for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
        kept.detach().lerp_(weight.detach(), rate)


def by_state_dict(average, model, rate):
    weights = model.state_dict()
    average.load_state_dict({name: (1 - rate) * x + rate * weights[name] for name, x in average.state_dict().items()})


def assert_follows(average, model, update):
    """Each update is far below what a bf16 weight can resolve."""
    before = flat(average.parameters()).float()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.01)
        for _ in range(4):
            average.eval()(torch.ones(8))
            update()
    gap = flat(model.parameters()).float() - before
    assert relative_error(flat(average.parameters()).float() - before, 4e-3 * gap) < 0.2


@pytest.mark.parametrize("update", [by_hand, by_lerp, by_state_dict])
@pytest.mark.parametrize("when", ["before", "after", "after a step"])
def test_a_moving_average_still_moves(when, update):
    with launched("bf16-true"):
        model = small_network().cuda()
        average = copy.deepcopy(model) if when == "before" else None
        optimizer = torch.optim.AdamW(model.parameters())
        train(model, optimizer, [0] * (when == "after a step"))
        average = average or copy.deepcopy(model)
        assert_follows(average, model, lambda: update(average, model, 1e-3))
    assert model[0].weight.dtype is BF16


@pytest.mark.parametrize(
    "options",
    [{"multi_avg_fn": get_ema_multi_avg_fn(0.999)}, {"avg_fn": lambda kept, new, _: kept + 1e-3 * (new - kept)}],
    ids=["foreach", "single"],
)
def test_pytorchs_averaged_model_still_moves(options):
    with launched("bf16-true"):
        model = small_network().cuda()
        torch.optim.AdamW(model.parameters())
        (average := AveragedModel(model, **options)).update_parameters(model)
        assert_follows(average, model, lambda: average.update_parameters(model))


def test_gradients_accumulate_in_fp32():
    with launched("bf16-true"):
        model = nn.Linear(8, 8, bias=False).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 1 / 256)
        nn.init.zeros_(model.weight)
        for size in (256, 1, 1, 1, 1):  # In bf16, 256 + 1 is 256.
            model(torch.full((8,), float(size))).sum().backward()
        assert model.weight.grad.unique().tolist() == [260]
        optimizer.step()
        optimizer.zero_grad()
        assert model.weight.unique().tolist() == [-260 / 256]
        model(torch.ones(8)).sum().backward()
    assert model.weight.grad.dtype is BF16


def test_a_schedule_and_a_group_added_later_are_obeyed():
    with launched("bf16-true"):
        model = small_network().cuda()
        optimizer = torch.optim.AdamW(model[0].parameters(), 0.1)
        optimizer.add_param_group({"params": model[2].parameters()})
        torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 0, lambda _: 1])
        first, last = flat(model[0].parameters()), flat(model[2].parameters())
        train(model, optimizer, [0])
    assert torch.equal(flat(model[0].parameters()), first)
    assert (flat(model[2].parameters()) - last).abs().mean().item() == pytest.approx(0.1, rel=0.1)


@pytest.mark.parametrize(("preset", "dtype"), [("bf16-true", BF16), ("fp16-true", FP16), ("bf16", FP32)])
@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_a_model_that_only_runs_is_stored_as_the_preset_says(preset, dtype, context):
    model = small_network().eval()
    expected = loss_of(model)
    with launched(preset), context():
        loss = loss_of(model.cuda())
    assert model[0].weight.dtype is dtype
    assert 0 < relative_error(loss, expected) < 0.02


@each_preset
def test_a_trip_to_the_host_between_steps_changes_nothing(preset):
    def script(travels):
        torch.manual_seed(0)
        with launched(preset):
            model = small_network().cuda()
            train(model, optimizer := torch.optim.AdamW(model.parameters()), range(2))
            if travels:
                model.cpu().cuda()
            train(model, optimizer, range(2, 4))
        return flat(model.parameters())

    assert torch.equal(script(travels=True), script(travels=False))


@each_preset
def test_a_cast_after_the_optimiser_is_made_leaves_the_model_lean(preset):
    with launched(preset):
        model = small_network()
        optimizer = torch.optim.AdamW(model.parameters())
        train(model.cuda().half(), optimizer, [0])
    assert model[0].weight.dtype is BF16


def test_a_scripts_model_and_its_own_functions_save_int8_activations():
    with launched("bf16-minimal"), OpLog() as log:
        model, _ = made()
        hidden = model[1](model[0](torch.randn(8, 8)))
        counts = [len(log.dtypes("to_int8"))]
        model(torch.randn(8, 8)).sum().backward()
        counts.append(len(log.dtypes("to_int8")))
        ((hidden + 1) @ model[2].weight.T).sum().backward()
        counts.append(len(log.dtypes("to_int8")))
    assert counts == [0, 1, 2]
