"""Moves between the CPU and a CUDA device."""

import weakref

import pytest
import torch
from torch import nn

from mezzo import MezzoError, Policy, Runtime
from mezzo.engine import weight_cache
from mezzo.engine.optim.weights import remainder_of
from mezzo.integrations.diffusers import models_of
from tests.support import cpu_runtime

CPU = torch.device("cpu")


@pytest.fixture
def device(cuda):
    return cuda


def tied_model():
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 6)})
    model.head.weight = model.embed.weight
    model.embed.register_buffer("angles", torch.rand(4), persistent=False)
    model.head.register_buffer("angles", model.embed.angles)
    return model


def tensors(model):
    return [*model.parameters(), *model.buffers()]


def places(model):
    return {tensor.device for tensor in tensors(model)}


def contents(model):
    return [(tensor.dtype, tensor.requires_grad, tensor.detach().cpu().tolist()) for tensor in tensors(model)]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-split", "bf16-true", "fp16-true"])
def test_a_model_comes_and_goes_unchanged(device, precision):
    rt = Runtime(Policy.parse(precision).replace(keep_fp32="norm"), device)
    model = rt.prepare(tied_model(), offload=True)
    weight, before, full = model.head.weight, contents(model), rt.full_state_dict(model)
    assert (places(model), weight.dtype) == ({CPU}, rt.policy.weights)

    def check(place):
        assert (places(model), contents(model)) == ({place}, before)
        assert model.embed.weight is model.head.weight is weight
        assert model.embed.angles is model.head.angles
        assert not rt.policy.remainder or remainder_of(weight).device == place

    with rt.on_device(model) as visitor:
        assert visitor is model
        check(device)
    check(CPU)
    assert (remainder_of(weight) is not None) == rt.policy.remainder
    torch.testing.assert_close(rt.full_state_dict(model), full, rtol=0, atol=0)


def test_an_exception_sends_it_back(device):
    rt = Runtime("bf16-true", device)
    model = rt.prepare(tied_model(), offload=True)
    before = contents(model)
    with pytest.raises(KeyboardInterrupt), rt.on_device(model):
        raise KeyboardInterrupt
    assert (places(model), contents(model)) == ({CPU}, before)


def test_a_device_that_fills_up_half_way_is_emptied_again(device):
    class TooLarge(torch.Tensor):
        def to(self, place):
            if place != CPU:
                raise torch.OutOfMemoryError
            return self

    rt, model = Runtime("fp32", device), tied_model()
    model.head.register_buffer("last", torch.ones(1).as_subclass(TooLarge))
    with pytest.raises(torch.OutOfMemoryError), rt.on_device(model):
        pytest.fail("The stage ran.")
    assert places(model) == {CPU}


def test_nested_stages_return_only_what_they_brought(device):
    rt = Runtime("bf16-true", device)
    model = rt.prepare(tied_model(), offload=True)
    with rt.on_device(model.embed):
        with rt.on_device(model):
            with rt.on_device(model), rt.on_device(model.norm):
                pass
            assert places(model) == {device}
        assert (places(model.embed), places(model.norm), model.head.bias.device) == ({device}, {CPU}, CPU)
    assert places(model) == {CPU}


def test_what_a_stage_wrote_comes_back_and_can_still_be_trained(device):
    rt = Runtime("fp32", device)
    model = rt.prepare(tied_model(), offload=True)
    with rt.on_device(model):
        model.norm.running_mean += 3
    assert model.norm.running_mean.tolist() == [3] * 4
    with torch.inference_mode(), rt.on_device(model):
        pass
    assert not any(tensor.is_inference() for tensor in tensors(model))


def test_a_pipeline_comes_whole_or_by_model(device):
    from tests.integrations.tiny_diffusers import stable_diffusion  # Here, so that the others run without diffusers.

    rt = Runtime("fp16-true", device)
    pipeline = rt.prepare(stable_diffusion()[0], offload=True)
    with rt.on_device(pipeline.vae):
        assert (places(pipeline.vae), places(pipeline.unet)) == ({device}, {CPU})
    with rt.on_device(pipeline) as visitor:
        assert (places(models_of(pipeline)), visitor.device) == ({device}, device)
    assert places(models_of(pipeline)) == {CPU}


def test_an_enclosing_region_drops_its_16_bit_copies(device):
    layer, copies = cpu_runtime("bf16").prepare(nn.Linear(4, 4)), []
    with cpu_runtime("bf16").autocast(), torch.no_grad():
        with Runtime("bf16", device).on_device(tied_model()):
            layer(torch.ones(4))
            copies += [weakref.ref(entry.copy) for entry in weight_cache._current.entries.values()]
        assert [copy() for copy in copies] == [None, None]


def test_on_the_cpu_nothing_is_copied():
    rt = cpu_runtime("bf16-true")
    model = rt.prepare(tied_model(), offload=True)
    addresses = [tensor.data_ptr() for tensor in tensors(model)]
    with rt.on_device(model):
        assert [tensor.data_ptr() for tensor in tensors(model)] == addresses


def test_what_cannot_be_offloaded_is_refused():
    rt, model = cpu_runtime("bf16"), nn.Linear(2, 2)
    with pytest.raises(MezzoError, match="not being trained"):
        rt.prepare(model, torch.optim.SGD(model.parameters()), offload=True)
    with pytest.raises(MezzoError, match="not a Tensor"), rt.on_device(torch.ones(1)):
        pass
    with pytest.raises(MezzoError, match="is on meta"), rt.on_device(model.to("meta")):
        pass
