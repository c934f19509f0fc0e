"""PyTorch's tracers and its own checks work under the doctor as they do without it."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import mezzo
from mezzo._torch import patch_points
from tests.tools.doctor.support import BF16, assert_blames, assert_silent, examine, ones


def shifted(x):
    return (x * 1.1 - x.mean()).exp()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="torch 2.16 removed torch.jit.trace.")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_function_with_a_constant():
    def program():
        x = torch.randn(4)
        traced = torch.jit.trace(shifted, x)
        assert "1.1" in str(traced.graph)
        assert torch.equal(traced(x), shifted(x))

    assert_silent(program)


def test_fake_tensors_as_sharding_uses_them():
    def program():
        with FakeTensorMode():
            assert (torch.ones(4, 2).bfloat16() @ torch.ones(2, 1).bfloat16()).detach().shape == (4, 1)

    assert_silent(program)


def test_none_of_its_own_ops_enter_a_graph():
    def nodes():
        return [node.target for node in make_fx(shifted)(torch.randn(4).bfloat16()).graph.nodes]

    seen = []
    assert_silent(lambda: seen.extend(nodes()))
    assert seen == nodes()


def test_a_foreach_step_still_outdates_a_graph():
    def program():
        weight = nn.Parameter(torch.ones(3))
        loss = weight.square().sum()
        loss.backward(retain_graph=True)
        torch.optim.SGD([weight], lr=0.1, foreach=True).step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    assert_silent(program)


def test_a_default_device_hides_no_fault():
    def program():
        with torch.device("cpu"):
            weight = ones(8, BF16)
            optimizer = torch.optim.SGD([weight], lr=1e-4)
            for _ in range(8):
                weight.grad = torch.ones_like(weight)
                optimizer.step()  # blamed

    assert "_device.py" not in assert_blames(examine(program), "lost-update", program)


@pytest.mark.parametrize("name", ["_engine_run_backward", "_call_impl", "autocast_increment_nesting"])
def test_a_function_that_pytorch_no_longer_calls_is_refused(name, monkeypatch):
    names_used_by = patch_points._names_used_by
    monkeypatch.setattr(patch_points, "_names_used_by", lambda module: names_used_by(module) - {name})
    with pytest.raises(mezzo.MezzoError, match=f"cannot hook into .*{name}"), mezzo.diagnose():
        pytest.fail("The block ran unexamined.")


def test_a_custom_backward_that_bypasses_the_patch_is_refused(monkeypatch):
    unused = patch_points.PatchPoint(torch.autograd.function.BackwardCFunction, "apply_jvp")
    monkeypatch.setattr(patch_points, "custom_backward_entry", lambda: unused)
    patch_points.check_custom_backward_entry.cache_clear()
    with pytest.raises(mezzo.MezzoError, match="cannot hook into BackwardCFunction"), mezzo.diagnose(quiet=True):
        torch.amp.GradScaler("cpu").scale(ones().sum())
