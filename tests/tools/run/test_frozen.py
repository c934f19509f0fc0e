import copy

import pytest
import torch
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
