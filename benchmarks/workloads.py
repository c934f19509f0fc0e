"""The models whose speed is measured. None of them knows of mezzo."""

import dataclasses
from collections.abc import Callable

import plain_gpt
import torch
import torch.nn.functional as F

GPT2 = "openai-community/gpt2"


@dataclasses.dataclass(frozen=True)
class Workload:
    model: Callable
    """Makes a module that returns the loss of a batch."""
    batch: Callable
    has_images: bool = False


class WithLoss(torch.nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch):
        return self.loss(self.model, *batch)


def plain_batch(rows=plain_gpt.BATCH, tokens=plain_gpt.CONTEXT):
    text = torch.randint(plain_gpt.VOCABULARY, (rows, tokens + 1), generator=torch.Generator().manual_seed(0))
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def gpt2():
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(GPT2, dtype=torch.float32).train()


def gpt2_loss(model, tokens):
    return model(tokens, labels=tokens).loss


def unet():
    """Stable Diffusion 1's UNet at 0.4 of its width, with 141M parameters."""
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(sample_size=32, block_out_channels=(128, 256, 512, 512), cross_attention_dim=768)


def unet_batch():
    return torch.randn(4, 4, 32, 32), torch.randint(1000, (4,)), torch.randn(4, 77, 768), torch.randn(4, 4, 32, 32)


def unet_loss(model, latents, timesteps, text, noise):
    return F.mse_loss(model(latents, timesteps, text).sample.float(), noise)


TRAINING = {
    "gpt": Workload(plain_gpt.PlainGPT, plain_batch),
    "gpt2": Workload(lambda: WithLoss(gpt2(), gpt2_loss), lambda: (torch.randint(50257, (1, 256)),)),
    "unet": Workload(lambda: WithLoss(unet(), unet_loss), unet_batch, has_images=True),
}
