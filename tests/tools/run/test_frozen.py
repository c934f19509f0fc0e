import copy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from mezzo import MezzoError, Runtime
from mezzo.engine.frozen.tensor import PackedWeight
from tests.support import relative_error
from tests.tools.run.support import launched

each_preset = pytest.mark.parametrize("preset", ["int8", "int4"])


def network():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32))


def packed_bits(model):
    return [weight.bits for weight in model.parameters() if isinstance(weight, PackedWeight)]


@each_preset
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_script_that_only_samples_gets_what_prepare_gives(preset, mode):
    model, x = network().eval(), torch.randn(3, 64)
    expected = Runtime(preset, "cpu").prepare(copy.deepcopy(model))(x)
    with launched(preset), mode():
        found = model.half().cuda()(x.cuda().half())
        again = model.cpu().cuda()(x.cuda().half())
    assert packed_bits(model) == [int(preset[-1])] * 2
    assert torch.equal(found, again)
    assert relative_error(found, expected) < 0.01


@each_preset
def test_a_head_trains_on_a_packed_base(preset):
    model, x = network(), torch.randn(64, 64)
    targets = model[1](model[0](x)).detach() @ torch.randn(96, 32) / 10
    model[0].requires_grad_(False)
    losses = []
    with launched(preset):
        model.cuda()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
        for _ in range(30):
            losses.append(nn.functional.mse_loss(model(x.cuda()), targets.cuda()))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert packed_bits(model) == [int(preset[-1])]
    assert losses[-1] < 0.1 * losses[0]


def test_a_script_loads_and_saves_the_state_of_a_packed_model(tmp_path):
    model, other, x = network().eval(), network(), torch.randn(3, 64)
    with launched("int8"):
        model(x)
        model.load_state_dict(other.state_dict())
        found = model(x)
        save_file(model.state_dict(), tmp_path / "weights")
    assert packed_bits(model) == [8, 8]
    assert relative_error(found, other(x)) < 0.02
    assert relative_error(load_file(tmp_path / "weights")["0.weight"], other[0].weight) < 0.01


def test_a_script_that_trains_what_it_first_only_ran_is_refused():
    model = network().eval()
    with launched("int4"):
        model(torch.randn(2, 64))
        with pytest.raises(MezzoError, match="weights that cannot train"):
            torch.optim.AdamW(model.parameters())


SCRIPT = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(64, 64)).cuda()
{line}
model(torch.ones(2, 64).cuda())
torch.save(model.state_dict(), "weights.pt")
"""


@pytest.mark.parametrize(
    ("line", "remark"),
    [("model.eval()", "4,096 frozen parameters were packed"), ("", "nothing was frozen, so nothing was packed")],
)
def test_the_summary_says_what_was_packed_and_the_weights_save_as_plain_ones(mezzo_command, line, remark):
    result = mezzo_command(SCRIPT.format(line=line), "run --device cpu --precision int8 main.py")
    assert (result.code, remark in result.err) == (0, True)
    assert type(torch.load("weights.pt")["0.weight"]) is torch.Tensor


def test_the_doctor_finds_no_fault_in_a_packed_model(mezzo_command):
    result = mezzo_command(SCRIPT.format(line="model.eval()"), "doctor --device cpu --precision int4 main.py")
    assert result.code == 0, result


MERGING = """
import peft, torch
base = torch.nn.Sequential(torch.nn.Linear(64, 64))
model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"], init_lora_weights=False))
x = torch.randn(8, 64)
adapted = model(x)
assert base[0].base_layer.weight.bits == 4
assert (model.merge_and_unload()(x) - adapted).norm() < 0.01 * adapted.norm()
"""


def test_a_script_merges_its_adapter(tmp_path):
    """In a process of its own, where no `prepare` has hooked into peft."""
    pytest.importorskip("peft")
    (tmp_path / "main.py").write_text(MERGING)
    command = [sys.executable, "-m", "mezzo", "run", "--device", "cpu", "--precision", "int4", tmp_path / "main.py"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
