"""Tiny random models and pipelines from diffusers, each pipeline with the arguments of a short call."""

import diffusers
import torch
import transformers

WORDS = "a red cat"


def conditional_unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 16),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=2,
        **{"cross_attention_dim": 16} | settings,
    )


def mochi_transformer():
    model = diffusers.MochiTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        num_layers=2,
        pooled_projection_dim=16,
        text_embed_dim=16,
        time_embed_dim=16,
    )
    torch.nn.init.normal_(model.pos_frequencies)  # They start at zero, which rounds exactly.
    return model


def autoencoder(force_upcast):
    return diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=4, force_upcast=force_upcast)


def tokenizer():
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *"aredct"])}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=12)


def clip(cls=transformers.CLIPTextModel):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "projection_dim": 16, "num_attention_heads": 2}
    return cls(transformers.CLIPTextConfig(vocab_size=8, num_hidden_layers=2, bos_token_id=0, eos_token_id=1, **sizes))


def ddpm():
    unet = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(16, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
    )
    return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), {}


def stable_diffusion(force_upcast=True):
    scheduler = diffusers.UniPCMultistepScheduler(steps_offset=1)  # It blends steps with an einsum.
    parts = autoencoder(force_upcast), clip(), tokenizer(), conditional_unet(), scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False), {"prompt": WORDS}


def sdxl(force_upcast=True):
    unet = conditional_unet(
        cross_attention_dim=32,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=64,
    )
    text = clip(), clip(transformers.CLIPTextModelWithProjection), tokenizer(), tokenizer()
    parts = autoencoder(force_upcast), *text, unet, diffusers.EulerDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(*parts, add_watermarker=False), {"prompt": WORDS}


def mochi():
    vae = diffusers.AutoencoderKLMochi(
        encoder_block_out_channels=(32,) * 4, decoder_block_out_channels=(32,) * 4, layers_per_block=(1,) * 5
    )
    config = transformers.T5Config(vocab_size=8, d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    parts = vae, transformers.T5EncoderModel(config), tokenizer(), mochi_transformer()
    pipeline = diffusers.MochiPipeline(diffusers.FlowMatchEulerDiscreteScheduler(invert_sigmas=True), *parts)
    return pipeline, {"prompt": WORDS, "height": 32, "width": 16, "num_frames": 1, "max_sequence_length": 12}
