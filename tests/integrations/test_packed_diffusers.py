"""Pipelines under int8 and int4, and each way to move packed weights between devices."""

import accelerate
import diffusers
import pytest
import torch
import transformers
from torch import nn

from mezzo import Policy, Runtime
from mezzo.engine.frozen.tensor import PackedWeight
from mezzo.engine.records import peek
from tests.checkpoint.packed_run import TOKENS, network
from tests.integrations import tiny_diffusers
from tests.integrations.test_diffusers import build, models, run, watch_steps
from tests.integrations.test_transformers import SIZES, tokenizer
from tests.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:In CPU autocast", "ignore:__array__")
both = pytest.mark.parametrize("precision", ["int8", "int4"])


def stable_diffusion(force_upcast=False):
    """Its text encoder is wide enough to be packed."""
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    encoder = transformers.CLIPTextModel(
        transformers.CLIPTextConfig(vocab_size=40, bos_token_id=0, eos_token_id=1, **sizes)
    )
    unet = tiny_diffusers.conditional_unet(cross_attention_dim=32)
    scheduler = diffusers.UniPCMultistepScheduler(steps_offset=1)
    autoencoder = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4, force_upcast=force_upcast)
    parts = autoencoder, encoder, tiny_diffusers.tokenizer(), unet, scheduler
    pipeline = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    return pipeline, {"prompt": tiny_diffusers.WORDS, "num_inference_steps": 2}


def packed(model):
    return [weight for weight in model.parameters() if isinstance(weight, PackedWeight)]


def places(model):
    """Of the tensors that hold the values, and of what stands for them."""
    parts = [part for weight in packed(model) for part in (weight.codes, weight.scales)]
    return {tensor.device.type for tensor in (*model.parameters(), *parts)}


@both
@pytest.mark.parametrize("make", [stable_diffusion, tiny_diffusers.mochi])
def test_a_diffusers_pipeline_samples_as_its_unpacked_weights_do(make, precision):
    rt = Runtime(precision, "cpu")
    pipeline, arguments = build(make)
    rt.prepare(pipeline)
    exact, _ = build(make)
    for name, model in models(pipeline).items():
        assert packed(model) or (make, name) == (tiny_diffusers.mochi, "text_encoder")  # That one is too narrow.
        getattr(exact, name).load_state_dict(rt.full_state_dict(model))
    seen = watch_steps(pipeline)
    assert relative_error(run(pipeline, arguments), run(exact, arguments)) < 0.03
    assert {tensor.dtype for tensor in seen} == {torch.float32}


def test_parts_that_are_kept_in_fp32_are_not_packed():
    pipeline, _ = build(stable_diffusion, force_upcast=True)
    Runtime(Policy.parse("int4").replace(keep_fp32=("unet.conv_in",)), "cpu").prepare(pipeline)
    kept = [*pipeline.vae.parameters(), pipeline.unet.conv_in.weight]
    assert {(type(weight), weight.dtype) for weight in kept} == {(nn.Parameter, torch.float32)}
    assert packed(pipeline.unet)


@both
def test_a_transformers_pipeline_generates_as_its_model_does(precision, device):
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **SIZES))
    generator = transformers.pipeline("text-generation", model=model.eval(), tokenizer=tokenizer(), device="cpu")
    Runtime(precision, device).prepare(generator)
    assert isinstance(generator.model.lm_head.weight, PackedWeight)
    assert places(generator.model) == {device.type}
    [result] = generator("the cat", max_new_tokens=4, do_sample=False, return_tensors=True)
    tokens = torch.tensor([result["generated_token_ids"]], device=device)
    assert torch.equal(generator.model.generate(tokens[:, :-4], max_new_tokens=4, do_sample=False), tokens)


def test_a_model_moves_with_its_codes_its_ties_and_its_record(cuda):
    rt = Runtime("int4", cuda)
    model = rt.prepare(network(), offload=True)
    weight = model.head.weight
    record = peek(weight)
    with rt.on_device(model):
        assert places(model) == {"cuda"}
        expected = model(TOKENS.to(cuda))
    assert places(model) == {"cpu"}
    assert places(model.to(cuda)) == {"cuda"}
    assert torch.equal(model(TOKENS.to(cuda)), expected)
    assert model.head.weight is model.table.weight is weight
    assert peek(weight) is record


@pytest.mark.parametrize("way", ["on_device", "to", "model", "sequential", "group"])
def test_an_offloaded_pipeline_gives_the_same_samples_and_stays_packed(cuda, way):
    rt = Runtime("int4", cuda)
    pipeline, arguments = build(stable_diffusion)
    expected = run(rt.prepare(pipeline), arguments)
    pipeline = rt.prepare(build(stable_diffusion)[0], offload=True)
    count = len(packed(pipeline.unet))
    assert places(pipeline.unet) == {"cpu"}
    if way == "on_device":
        with rt.on_device(pipeline):
            samples = run(pipeline, arguments)
    else:
        {
            "to": lambda: pipeline.to(cuda),
            "model": lambda: pipeline.enable_model_cpu_offload(device=cuda),
            "sequential": lambda: pipeline.enable_sequential_cpu_offload(device=cuda),
            "group": lambda: pipeline.enable_group_offload(cuda, offload_type="leaf_level"),
        }[way]()
        samples = run(pipeline, arguments)
    assert torch.equal(samples, expected)
    assert places(pipeline.unet) == {{"to": "cuda", "sequential": "meta"}.get(way, "cpu")}
    pipeline.remove_all_hooks()
    assert len(packed(pipeline.unet)) == count
    assert "meta" not in places(pipeline.unet)


@pytest.mark.parametrize("elsewhere", ["cpu", "disk"])
@pytest.mark.filterwarnings("ignore:The following device_map keys")
def test_accelerate_dispatches_a_model_with_tied_weights(cuda, tmp_path, elsewhere):
    model = Runtime("int4", cuda).prepare(network())
    expected = model(TOKENS.to(cuda))
    devices = dict.fromkeys(["table", "up", "filters", "head"], elsewhere) | dict.fromkeys(
        ["down", "kept", "offset"], 0
    )
    accelerate.dispatch_model(model.cpu(), devices, offload_dir=tmp_path)
    for _ in range(2):
        assert relative_error(model(TOKENS.to(cuda)), expected) < 0.02
