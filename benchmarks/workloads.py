"""The models whose speed is measured. None of them knows of mezzo."""

import dataclasses
from collections.abc import Callable

import plain_gpt
import torch
import torch.nn.functional as F

GPT2 = "openai-community/gpt2"


@dataclasses.dataclass(frozen=True)
class Workload:
    build: Callable
    batch: Callable
    """Makes a tuple of tensors."""
    loss: Callable
    """Takes the model and those tensors."""
    has_images: bool = False


def plain_batch(rows=plain_gpt.BATCH, tokens=plain_gpt.CONTEXT):
    text = torch.randint(plain_gpt.VOCABULARY, (rows, tokens + 1), generator=torch.Generator().manual_seed(0))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def gpt2():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(GPT2, dtype=torch.float32).train()


def unet():
    """Stable Diffusion 1's UNet at 0.4 of its width, with 141M parameters."""
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(sample_size=32, block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)


def unet_batch():
    return torch.randn(4, 4, 32, 32), torch.randint(1000, (4,)), torch.randn(4, 77, 768), torch.randn(4, 4, 32, 32)


def unet_loss(model, latents, timesteps, text, noise):
    return F.mse_loss(model(latents, timesteps, text).sample.float(), noise)


TRAINING = {
    "gpt": Workload(plain_gpt.PlainGPT, plain_batch, lambda model, *batch: model(*batch)),
    "gpt2": Workload(
        gpt2, lambda: (torch.randint(50257, (1, 256)),), lambda model, tokens: model(tokens, labels=tokens).loss
    ),
    "unet": Workload(unet, unet_batch, unet_loss, has_images=True),
}
