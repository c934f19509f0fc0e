import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import mezzo
from mezzo.tools.run.table import Launch
from tests.support import Call, OpLog, flat, output_dtypes, pretend_native, relative_error, small_network
from tests.tools.run.support import (
    BF16,
    FP16,
    FP32,
    each_precision,
    gradient_of,
    launched,
    loss_of,
    matmul_dtype,
    old_spellings,
    train,
)

pytestmark = old_spellings


@each_precision
def test_a_script_with_no_autocast_multiplies_in_the_precision_both_ways(precision, dtype, monkeypatch):
    pretend_native(monkeypatch, "bf16", "fp16")
    with launched(precision):
        model = small_network().cuda()
        with OpLog() as log:
            train(model, torch.optim.AdamW(model.parameters()), [0])
    assert log.matmuls == [dtype] * 5
    assert flat(model.parameters()).dtype is gradient_of(model).dtype is FP32


@each_precision
def test_the_scripts_regions_are_overridden(precision, dtype):
    with launched(precision):
        regions = [torch.autocast("cuda"), torch.autocast("cuda", BF16), torch.cuda.amp.autocast()]
        regions += [torch.amp.autocast(device_type="cuda:0", dtype=FP16), torch.autocast("cpu")]
        for region in regions:
            with region:
                assert matmul_dtype() is dtype
        assert torch.autocast("cuda", FP16)(matmul_dtype)() is dtype
        assert matmul_dtype() is dtype


@each_precision
def test_the_scripts_casts_are_overridden(precision, dtype):
    with launched(precision):
        x = torch.ones(2).cuda()
        casts = [x.half(), x.bfloat16(), x.to(FP16), x.to("cuda", BF16), x.to(dtype=torch.half), x.type(FP16)]
        casts += [x.type(torch.cuda.HalfTensor), x.type("torch.HalfTensor"), torch.cuda.HalfTensor([1])]
        casts += [torch.ones(1, dtype=FP16, device="cuda"), torch.zeros_like(x, dtype=BF16), x.new_ones(1, dtype=FP16)]
        assert [cast.dtype for cast in casts] == [dtype] * len(casts)
        assert (x.double().dtype, x.half().float().dtype, x.view(dtype=FP16).dtype) == (torch.float64, FP32, FP16)


@each_precision
def test_a_model_cast_to_half_trains_with_fp32_weights(precision, dtype):
    with launched(precision):
        model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).cuda().half()
        seen = output_dtypes(model)
        train(model, torch.optim.Adam(model.parameters()), [0])
    assert (seen["0"], model[0].weight.dtype, model[1].running_var.dtype) == (dtype, FP32, FP32)


def test_fp32_rounds_nothing_through_16_bits():
    layer, x = nn.Linear(8, 8), torch.randn(2, 8)
    with launched("fp32"):
        torch.set_default_dtype(FP16)
        default = torch.get_default_dtype()
        torch.set_default_dtype(FP32)
        y = copy.deepcopy(layer).half().cuda()(x.half().cuda()).bfloat16()
    assert default is FP32
    assert torch.equal(y, layer(x))


@each_precision
def test_the_scripts_scaler_works_only_in_fp16(precision, dtype):
    model = small_network()
    reference = copy.deepcopy(model)
    train(reference, torch.optim.SGD(reference.parameters(), 0.1), [0])
    with launched(precision) as launch:
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.cuda.amp.GradScaler(init_scale=1024.0)
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == (1024 if dtype is FP16 else 1)
    assert relative_error(gradient_of(model), gradient_of(reference)) < 0.02
    assert "the loss was scaled" not in launch.summary()


def test_a_scaler_saved_in_bf16_loads_in_fp16():
    with launched("bf16"):
        state = torch.amp.GradScaler("cuda", enabled=False).state_dict()
    with launched("fp16"):
        (scaler := torch.amp.GradScaler("cuda", init_scale=4.0)).load_state_dict(state)
    assert scaler.get_scale() == 4


@each_precision
def test_a_region_with_autocast_off_stays_in_fp32(precision, dtype):
    with launched(precision):
        with torch.autocast("cuda", enabled=False):
            assert matmul_dtype() is FP32
            assert Call(lambda _: matmul_dtype())() is FP32
            with torch.autocast("cuda"):
                assert matmul_dtype() is dtype
        with torch.cuda.amp.autocast(False):
            assert matmul_dtype() is FP32
        with torch.autocast("cuda", dtype=torch.float32):
            assert matmul_dtype() is FP32
        assert matmul_dtype() is dtype


def test_a_setting_that_leaves_autocast_off_is_overridden_only_outside_a_model():
    def region(_=None, amp=False):
        with torch.autocast("cuda", enabled=amp):
            return matmul_dtype()

    class Guarded(nn.Module):
        def method(self, amp=False):
            with torch.autocast("cuda", enabled=amp):
                return matmul_dtype()

    with launched("bf16"):
        assert (region(), Call(region)(), Guarded().method()) == (BF16, FP32, FP32)


def test_initial_weights_angles_and_optimiser_steps_are_not_lowered():
    class Orthogonal(nn.Module):
        def __init__(self):
            super().__init__()
            self.dtype = matmul_dtype(trains=False)

    class Preconditioned(torch.optim.Optimizer):
        def step(self):
            return matmul_dtype()

    with launched("bf16"):
        positions, frequencies = torch.arange(300.0), torch.ones(2)
        assert Orthogonal().dtype is FP32
        assert torch.einsum("i,j->ij", positions, frequencies).dtype is FP32
        assert (positions[:, None] @ frequencies[None]).dtype is FP32
        assert Preconditioned([nn.Parameter(torch.ones(1))], {}).step() is FP32
        assert matmul_dtype() is BF16


def test_a_step_that_raises_does_not_turn_the_precision_off():
    def step():  # A function of the script's own, which only its name makes like an optimiser's.
        return matmul_dtype()

    with launched("bf16"):
        model = nn.Embedding(2, 2, sparse=True)
        model(torch.tensor([0])).sum().backward()
        with pytest.raises(RuntimeError, match="sparse"):
            torch.optim.Adam(model.parameters()).step()
        assert step() is BF16


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_code_written_for_fp32_survives_16_bit_results(precision):
    with launched(precision):
        y, index = nn.Linear(2, 2)(torch.ones(2, 2)).half(), torch.tensor([0, 1])
        assert y.masked_fill(torch.eye(2).bool(), -1e9).softmax(-1).tolist() == [[0, 1], [1, 0]]
        assert y.detach().cpu().numpy().tolist() == y.tolist()
        assert torch.fft.rfft(y).shape == (2, 2)
        assert F.binary_cross_entropy(y.sigmoid(), torch.ones(2, 2)).isfinite()
        assert torch.zeros(2, 2).index_add(0, index, y).tolist() == y.tolist()


@pytest.mark.parametrize(
    "write",
    [
        lambda out, index, y: out.__setitem__(index, y),
        lambda out, index, y: out.index_add_(0, index, y),
        lambda out, index, y: out.scatter_add_(0, index[:, None].expand(2, 2), y),
    ],
    ids=["setitem", "index_add_", "scatter_add_"],
)
def test_a_lowered_result_can_be_written_into_an_fp32_buffer(write):
    with launched("bf16"):
        y, out = nn.Linear(2, 2)(torch.ones(2, 2)).half(), torch.zeros(2, 2, device="cuda")
        write(out, torch.tensor([0, 1]), y)
    assert out.tolist() == y.tolist()


@each_precision
@pytest.mark.parametrize("cast_inputs", [None, FP32])
def test_custom_functions_see_one_precision_both_ways(precision, dtype, cast_inputs):
    seen = []
    with launched(precision):

        class Double(torch.autograd.Function):
            @staticmethod
            @torch.amp.custom_fwd(device_type="cuda", cast_inputs=cast_inputs)
            def forward(context, x):
                seen.extend([x.dtype, matmul_dtype()])
                return x * 2

            @staticmethod
            @torch.amp.custom_bwd(device_type="cuda")
            def backward(context, grad):
                seen.append(matmul_dtype())
                return grad * torch.full((), 2, device="cuda")

        loss_of(Call(lambda self, x: Double.apply(self.layer(x)), layer=nn.Linear(8, 4))).backward()
    assert len(seen) >= 3  # Backward is repeated while the loss scale is too high.
    assert set(seen) == {cast_inputs or dtype}


@each_precision
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_in_the_same_precision(precision, dtype, reentrant):
    seen = []

    def block(x):
        with torch.autocast("cuda", enabled=False):
            exact = matmul_dtype()
        seen.append((matmul_dtype(), exact))
        return model[2](F.dropout(x).half() + torch.ones(16, device="cuda"))

    def gradient(call):
        torch.manual_seed(1)
        model.zero_grad()
        (loss_of(lambda x: call(model[0](x))) / 16).backward()
        return gradient_of(model)

    with launched(precision):
        model = small_network().cuda()
        assert torch.equal(gradient(lambda x: checkpoint(block, x, use_reentrant=reentrant)), gradient(block))
    assert gradient_of(model).any()
    assert seen == [(dtype, FP32)] * 3


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_fp32_equals_the_script_edited_by_hand_bit_for_bit():
    def script(edited):
        device = "cpu" if edited else "cuda"
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        model = nn.Sequential(nn.Embedding(9, 16), nn.TransformerEncoder(layer, 2), nn.Linear(16, 9)).to(device)
        optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.01), torch.amp.GradScaler(enabled=not edited)
        losses = []
        for _ in range(3):
            tokens = torch.randint(9, (4, 6), device=device)
            with torch.autocast(device, enabled=not edited):
                logits = model(tokens)
                loss = F.cross_entropy((logits if edited else logits.half()).flatten(0, 1), tokens.flatten())
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            losses.append(loss)
        with torch.no_grad():
            padded = model.eval()[1](model[0](tokens), src_key_padding_mask=torch.arange(6).expand(4, 6) > 3)
            return flat([*losses, model(tokens), padded, *model.parameters()])

    with launched("fp32"):
        unedited = script(edited=False)
    assert torch.equal(unedited, script(edited=True))


def test_with_no_precision_the_scripts_choices_stand():
    with launched():
        assert (matmul_dtype(), torch.ones(1).half().dtype) == (FP32, FP16)
        assert nn.Linear(2, 2).cuda().bfloat16().weight.dtype is BF16
        assert torch.amp.GradScaler("cuda").is_enabled()
        with torch.autocast("cuda"):
            assert (matmul_dtype(), torch.is_autocast_enabled()) == (FP16, True)
            with torch.autocast("cuda", BF16):
                assert (matmul_dtype(), torch.get_autocast_dtype("cuda")) == (BF16, BF16)
        assert (matmul_dtype(), torch.is_autocast_enabled()) == (FP32, False)


def test_with_no_precision_16_bit_matmuls_take_the_fast_route(monkeypatch):
    pretend_native(monkeypatch)
    with launched():
        x = torch.ones(64, 64, device="cuda").half()
        with OpLog() as log:
            y = x @ x
    assert (y.dtype, log.matmuls) == (FP16, [FP32])


def test_with_no_precision_a_scripts_own_mismatch_is_still_an_error():
    with launched(), pytest.raises(RuntimeError, match="dtype"):
        torch.ones(2, 2).cuda().half() @ torch.ones(2, 2).cuda()


@pytest.mark.parametrize("precision", ["tf32", "fp8"])
@pytest.mark.usefixtures("fp8_at_any_width")
def test_emulated_formats_give_what_a_runtime_gives(precision):
    if precision == "fp8":
        pytest.importorskip("torchao")
    model, x = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 32), nn.Linear(32, 16)), torch.randn(16, 16)
    expected = mezzo.Runtime(precision, device="cpu").prepare(copy.deepcopy(model))(x)
    assert not torch.equal(expected.float(), model(x))
    with launched(precision):
        y = model.cuda()(x.cuda())
    assert torch.equal(y.float(), expected.float())


@pytest.mark.parametrize(("preset", "weights"), [("bf16", FP32), ("bf16-true", BF16)])
def test_a_policy_file_keeps_the_layers_that_it_names(preset, weights, tmp_path):
    mezzo.Policy.parse(preset).replace(keep_fp32="2").save(tmp_path / "policy.json")
    with launched(str(tmp_path / "policy.json")):
        model = small_network().cuda()
        seen = output_dtypes(model)
        train(model, torch.optim.AdamW(model.parameters()), [0])
    assert (seen["0"], seen["2"], model[0].weight.dtype, model[2].weight.dtype) == (BF16, FP32, weights, FP32)


@each_precision
def test_a_scripts_own_runtime_is_given_the_device_and_the_precision(precision, dtype):
    def script(runtime):
        torch.manual_seed(0)
        model = small_network()
        seen = output_dtypes(model)
        model, optimizer = runtime.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        runtime.updater(optimizer)(loss_of(model) / 4)
        return seen["0"], flat(model.parameters()).tolist()

    with launched(precision):
        overridden = script(mezzo.Runtime("bf16-true", device="cuda"))
    assert overridden[0] is dtype
    assert overridden == script(mezzo.Runtime(precision, device="cpu"))


def test_an_in_place_exponential_has_the_range_that_it_had_in_fp32():
    features = torch.nn.functional.normalize(torch.randn(4, 8), dim=1)
    with Launch("cpu", "fp16").applied():
        scores = (features.half() @ features.T).div_(0.07)
        assert scores.dtype is torch.float16
        scores.exp_()
    torch.testing.assert_close(scores, (features @ features.T / 0.07).exp(), rtol=0.03, atol=0)
