import copy
import functools
import inspect
import pickle
import warnings

import diffusers
import pytest
import torch
from diffusers.configuration_utils import register_to_config
from diffusers.models.unets.unet_2d import UNet2DOutput

from mezzo import MezzoError, Policy
from tests.integrations.tiny_diffusers import ddpm, mochi, sdxl, stable_diffusion
from tests.support import OpLog, cpu_runtime, pretend_native, relative_error

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
TRUE_PRESETS = ("bf16-true", "fp16-true")
pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast", "ignore:__array__")


def build(make, **settings):
    torch.manual_seed(0)
    pipeline, arguments = make(**settings)
    for model in models(pipeline).values():
        model.eval()
    pipeline.set_progress_bar_config(disable=True)
    return pipeline, arguments


def models(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def stored(model):
    return {parameter.dtype for parameter in model.parameters()}


def run(pipeline, arguments, **more):
    settings = {"num_inference_steps": 3, "generator": torch.Generator().manual_seed(0), "output_type": "np"}
    return torch.as_tensor(pipeline(**settings | arguments | more)[0])


@functools.cache
def reference(make):
    return run(*build(make))


def watch_steps(pipeline):
    """A list that fills with the prediction and the latents of each step."""
    seen, step = [], pipeline.scheduler.step

    @functools.wraps(step)
    def watched(output, timestep, latents, **settings):
        seen.extend([output, latents])
        return step(output, timestep, latents, **settings)

    pipeline.scheduler.step = watched
    return seen


@pytest.mark.parametrize(
    ("make", "precision"),
    [
        *((make, precision) for make in (ddpm, stable_diffusion, sdxl, mochi) for precision in TRUE_PRESETS),
        *((sdxl, precision) for precision in ("bf16", "fp16", "bf16-split", "bf16-compact", "fp8", "tf32")),
    ],
)
def test_a_pipeline_keeps_fp32_latents_and_returns_the_images_of_fp32(make, precision):
    pipeline, arguments = build(make)
    policy, steps = Policy.parse(precision), watch_steps(pipeline)
    assert cpu_runtime(precision).prepare(pipeline) is pipeline
    images = run(pipeline, arguments)
    assert {tensor.dtype for tensor in steps} == {images.dtype} == {FP32}
    assert not any(torch.equal(latents, latents.half().float()) for latents in steps[1::2])
    denoiser = pipeline.transformer if make is mochi else pipeline.unet
    assert {weight.dtype for name, weight in denoiser.named_parameters() if "weight" in name} == {policy.weights}
    assert denoiser.dtype is next(denoiser.parameters()).dtype
    gap = 2**-3 if policy.fp8 else 2**-7 if policy.compute is BF16 else 2**-10
    assert 1e-6 < relative_error(images, reference(make)) < 6 * gap


def test_plain_16_bit_weights_give_16_bit_latents():
    pipeline, arguments = build(sdxl)
    steps = watch_steps(pipeline.to(BF16))
    run(pipeline, arguments, output_type="pt")
    assert steps[1].dtype is BF16


@pytest.mark.parametrize("make", [stable_diffusion, sdxl])
@pytest.mark.parametrize("force_upcast", [False, True])
def test_force_upcast_saves_an_autoencoder_that_overflows_fp16(make, force_upcast):
    pipeline, arguments = build(make, force_upcast=force_upcast)
    pipeline.vae.decoder.conv_in.weight.data *= 1e5
    images = run(cpu_runtime("fp16-true").prepare(pipeline), arguments, output_type="pt")
    assert images.isfinite().all() == force_upcast
    assert stored(pipeline.vae) == {FP32 if force_upcast else FP16}


@pytest.mark.parametrize("precision", ["bf16", *TRUE_PRESETS])
def test_force_upcast_widens_an_autoencoder_that_arrived_in_16_bits(precision):
    pipeline = build(stable_diffusion)[0]
    pipeline.vae.requires_grad_(False).half()
    cpu_runtime(precision).prepare(pipeline)
    with OpLog() as log:
        pipeline.vae.decode(torch.randn(1, 4, 4, 4))
    assert set(log.matmuls) == stored(pipeline.vae) == {FP32}


@pytest.mark.parametrize("force_upcast", [False, True])
def test_a_pipeline_that_shares_the_models_encodes_in_fp32_and_leaves_their_weights_alone(force_upcast):
    rt, (first, arguments) = cpu_runtime("fp16-true"), build(sdxl, force_upcast=force_upcast)
    second = rt.prepare(diffusers.StableDiffusionXLImg2ImgPipeline(**rt.prepare(first).components))
    steps = watch_steps(second)
    run(second, arguments, image=torch.rand(1, 3, 8, 8), strength=0.7)
    assert {tensor.dtype for tensor in steps} == {FP32}
    assert (stored(first.vae), stored(first.unet)) == ({FP32 if force_upcast else FP16}, {FP16})


def test_embeddings_in_16_bits_do_not_narrow_the_latents():
    pipeline, arguments = build(mochi)
    steps = watch_steps(cpu_runtime("bf16-true").prepare(pipeline))
    text = {"prompt_embeds": torch.randn(1, 4, 16).bfloat16(), "prompt_attention_mask": torch.ones(1, 4).bool()}
    run(pipeline, arguments, prompt=None, guidance_scale=1, output_type="latent", **text)
    assert {tensor.dtype for tensor in steps} == {FP32}


def test_the_callers_region_does_not_reach_the_scheduler():
    rt, (pipeline, arguments) = cpu_runtime("bf16-true"), build(stable_diffusion)
    expected = run(rt.prepare(pipeline), arguments, num_inference_steps=4)
    for region in (rt.autocast(), torch.autocast("cpu")):
        with region:
            assert torch.equal(run(pipeline, arguments, num_inference_steps=4), expected)
            assert (torch.ones(8, 8) @ torch.ones(8, 8, requires_grad=True)).dtype is BF16


def test_only_the_running_pipeline_is_told_fp32_and_an_error_leaves_no_trace():
    pipeline, arguments = build(stable_diffusion)
    bystander, original, seen = ddpm()[0].unet.bfloat16(), diffusers.ModelMixin.dtype, []
    pipeline.unet.conv_in.register_forward_hook(lambda *_: seen.append(pipeline.unet.dtype))

    def interrupt(*_):
        seen.extend([pipeline.unet.dtype, bystander.dtype])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(cpu_runtime("bf16-true").prepare(pipeline), arguments, callback_on_step_end=interrupt)
    assert seen == [BF16, FP32, BF16]
    assert (pipeline.unet.dtype, diffusers.ModelMixin.dtype) == (BF16, original)


def test_the_pipeline_stays_the_users(tmp_path):
    rt, (pipeline, arguments) = cpu_runtime("bf16-true"), build(ddpm)
    signature = inspect.signature(pipeline.__call__)
    expected = run(rt.prepare(pipeline), arguments)
    assert isinstance(pipeline, diffusers.DDPMPipeline)
    assert inspect.signature(pipeline.__call__) == signature
    pipeline.save_pretrained(tmp_path)
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path)
    assert type(loaded) is diffusers.DDPMPipeline
    # A deep copy's weights are fp32 until it is prepared again, and so are its norms' results.
    for twin in (rt.prepare(copy.deepcopy(pipeline)), pickle.loads(pickle.dumps(pipeline)), rt.prepare(loaded)):
        assert torch.equal(run(twin, arguments), expected)
    assert relative_error(run(copy.deepcopy(pipeline), arguments), expected) < 2**-6
    assert len(pipeline(num_inference_steps=1).images[0].getbands()) == 3


def test_preparing_again_replaces_the_policy():
    pipeline, arguments = build(ddpm)
    cpu_runtime("fp32").prepare(cpu_runtime("bf16").prepare(pipeline))
    assert torch.equal(run(pipeline, arguments), reference(ddpm))


def test_a_model_that_was_prepared_on_its_own_keeps_its_policy():
    pipeline = cpu_runtime("bf16").prepare(build(stable_diffusion)[0])
    cpu_runtime("bf16").prepare(pipeline.unet)
    cpu_runtime("bf16-true").prepare(pipeline.vae)
    cpu_runtime("fp16-true").prepare(pipeline)
    assert [stored(model) for model in (pipeline.unet, pipeline.vae, pipeline.text_encoder)] == [{FP32}, {BF16}, {FP16}]


def test_globs_match_across_the_pipeline_and_a_models_own_list_counts():
    pipeline = build(mochi)[0]
    with warnings.catch_warnings(record=True, action="always") as caught:
        cpu_runtime("fp16-true", ("vae", "transformer.proj_out", "pos_frequencies", "unet")).prepare(pipeline)
    assert [(warning.filename, "'unet'" in str(warning.message)) for warning in caught] == [(__file__, True)]
    wide = {name for name, parameter in pipeline.transformer.named_parameters() if parameter.dtype is FP32}
    assert wide == {"proj_out.weight", "proj_out.bias", "pos_frequencies"}
    assert (stored(pipeline.vae), stored(pipeline.text_encoder)) == ({FP32}, {FP16, FP32})


def test_a_refusal_names_the_model_and_changes_none():
    pipeline = build(stable_diffusion)[0]
    pipeline.unet.conv_in.bias.data[0] = 1e5
    with pytest.raises(MezzoError, match=r"unet\.conv_in\.bias reaches 1e\+05"):
        cpu_runtime("fp16-true").prepare(pipeline)
    assert stored(pipeline.text_encoder) == {FP32}


class Small(diffusers.ModelMixin, diffusers.ConfigMixin):
    """A denoiser that reads its own dtype, and is quick to compile."""

    config_name = "config.json"

    @register_to_config
    def __init__(self, sample_size=4, in_channels=3):
        super().__init__()
        self.conv = torch.nn.Conv2d(in_channels, in_channels, 1)

    def forward(self, x, timestep):
        return UNet2DOutput(self.conv(x.to(self.dtype)))


@pytest.mark.parametrize("native", [(), ("bf16",)])
def test_a_compiled_model_that_reads_its_dtype_stays_one_graph(monkeypatch, native):
    pretend_native(monkeypatch, *native)
    model = Small()
    pipeline = diffusers.DDPMPipeline(torch.compile(model, backend="eager", fullgraph=True), diffusers.DDPMScheduler())
    steps = watch_steps(cpu_runtime("bf16-true").prepare(pipeline))
    compiled, pipeline.unet = run(pipeline, {}), model
    assert torch.equal(compiled, run(pipeline, {}))
    assert ({tensor.dtype for tensor in steps}, model.dtype) == ({FP32}, BF16)
