"""The paths that only a GPU takes. Run them with `python -m tests.pretend_cuda pytest -m gpu`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from mezzo import Runtime, hardware
from tests.pretend_cuda.counters import waits
from tests.support import TRAINING_PRESETS, Call, flat, output_dtypes, relative_error

GPU = hardware.devices()[0]
pytestmark = pytest.mark.gpu


def transformer():
    def forward(self, x):
        return self.head(checkpoint(self.layer, x, use_reentrant=False))

    layer = nn.TransformerEncoderLayer(64, 2, 128, dropout=0, batch_first=True)
    return Call(forward, layer=layer, head=nn.Linear(64, 10))


def trainer(precision, device, model, **settings):
    rt = Runtime(precision, device)
    model, optimizer = rt.prepare(model, torch.optim.AdamW(model.parameters()))
    update = rt.updater(optimizer, **settings)

    def step(x, weight=1):
        with rt.autocast():
            loss = F.log_softmax(model(x), -1).mean().neg()
        return update(loss, weight=weight)

    return rt, step, {"model": model, "optimizer": optimizer, "update": update}


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_cpu_run_predicts_a_gpu_run(precision):
    original, x, runs = transformer(), torch.randn(4, 32, 64), []
    for device in ("cpu", GPU):
        model = copy.deepcopy(original)
        dtypes = output_dtypes(model)
        runs.append((dtypes, trainer(precision, device, model)[1](x.to(device)).grad_norm))
    assert runs[1] == (runs[0][0], pytest.approx(runs[0][1], rel=1e-4 if precision == "fp32" else 2e-2))


@pytest.mark.real_gpu("TF32")
def test_tf32_is_on_when_asked_for_and_off_otherwise():
    layer, x = nn.Conv2d(64, 64, 3), torch.randn(8, 64, 32, 32)
    exact = copy.deepcopy(layer).double()(x.double())
    errors = [relative_error(Runtime(name, GPU).prepare(layer)(x.to(GPU)).cpu(), exact) for name in ("fp32", "tf32")]
    assert errors[0] < 2e-5 < errors[1] < 2**-10


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_a_group_waits_for_the_device_once(cuda, precision):
    step = trainer(precision, cuda, transformer(), accumulate=3, clip_norm=1)[1]
    x = torch.randn(4, 32, 64, device=cuda)
    weight = torch.tensor(4, device=cuda)
    for _ in range(3):
        step(x, weight)
    with waits() as places:
        for _ in range(3):
            step(x, weight)
    assert len(places) == 1, places


@pytest.mark.parametrize("precision", TRAINING_PRESETS)
def test_resuming_inside_a_group_restores_the_devices_random_stream(tmp_path, precision):
    def finish(step, state):
        for _ in range(4):
            step(torch.randn(4, 8, device=GPU))
        return flat(state["model"].parameters())

    rt, step, state = trainer(precision, GPU, nn.Linear(8, 8), accumulate=3)
    finish(step, state)
    rt.save(tmp_path, **state)
    expected = finish(step, state)
    rt, step, state = trainer(precision, GPU, nn.Linear(8, 8), accumulate=3)
    rt.load(tmp_path, **state)
    assert torch.equal(finish(step, state), expected)


@pytest.mark.parametrize("precision", ["bf16-true", "fp16-true"])
def test_an_offloaded_pipeline_draws_the_cpus_images(precision):
    from tests.integrations.tiny_diffusers import sdxl  # Here, so that the other tests run without diffusers.

    (original, arguments), images = sdxl(), []
    for device in ("cpu", GPU):
        rt, generator = Runtime(precision, device), torch.Generator().manual_seed(0)
        with rt.on_device(rt.prepare(copy.deepcopy(original), offload=True)) as pipeline:
            images.append(pipeline(**arguments, num_inference_steps=3, generator=generator, output_type="pt").images)
    assert (images[1].device, pipeline.device.type) == (GPU, "cpu")
    assert relative_error(images[1].cpu(), images[0]) < 6 * torch.finfo(rt.policy.compute).eps


@pytest.mark.real_gpu("memory statistics")
def test_a_stage_gives_its_memory_back_inside_a_region():
    rt, x = Runtime("bf16", GPU), torch.randn(8, 1024, device=GPU)
    model = rt.prepare(nn.Linear(1024, 1024), offload=True)
    with rt.autocast(), torch.no_grad():
        with rt.on_device(model):
            model(x)
            during = torch.cuda.memory_allocated(GPU)
        assert during - torch.cuda.memory_allocated(GPU) >= 6 * 1024 * 1024  # The fp32 weight and its bf16 copy.
