"""`unet`: text to image by latent diffusion. This file joins its data, models, objective and sampler into a recipe."""

from mezzo.recipes import sheets
from mezzo.recipes.latent.autoencoder import Autoencoder
from mezzo.recipes.latent.parts import Parts
from mezzo.recipes.latent.task import latent_recipe
from mezzo.recipes.unet.autoencoder import decoder, encoder
from mezzo.recipes.unet.data import load_images
from mezzo.recipes.unet.model import UNet
from mezzo.recipes.unet.objective import noise_losses
from mezzo.recipes.unet.sampler import denoise
from mezzo.recipes.unet.settings import UNetSampleSettings, UNetSettings


def build_autoencoder(settings: UNetSettings) -> Autoencoder:
    widths, channels = settings.autoencoder_widths, settings.latent_channels
    return Autoencoder(encoder(widths, channels), decoder(widths, channels), channels)


def build_unet(settings: UNetSettings) -> UNet:
    return UNet(
        channels=settings.latent_channels,
        width=settings.width,
        multipliers=settings.multipliers,
        blocks=settings.blocks,
        heads=settings.heads,
        attention_levels=settings.attention_levels,
        text_width=settings.text_width,
        checkpointing=settings.checkpointing,
    )


RECIPE = latent_recipe(
    Parts(
        train_settings=UNetSettings,
        sample_settings=UNetSampleSettings,
        load_data=load_images,
        build_autoencoder=build_autoencoder,
        build_denoiser=build_unet,
        losses=noise_losses,
        denoise=denoise,
        sheet=sheets.png,
        suffix=".png",
    )
)
