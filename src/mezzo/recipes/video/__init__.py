"""Text to video, after Mochi 1: a causal autoencoder, and a two-stream transformer that learns a rectified flow."""

from mezzo.recipes import sheets
from mezzo.recipes.latent.parts import Parts
from mezzo.recipes.latent.settings import LatentSampleSettings
from mezzo.recipes.latent.task import latent_recipe
from mezzo.recipes.video.autoencoder import build_autoencoder
from mezzo.recipes.video.data import load_data
from mezzo.recipes.video.model import VideoTransformer
from mezzo.recipes.video.objective import flow_losses
from mezzo.recipes.video.sampler import denoise
from mezzo.recipes.video.settings import VideoSettings

PARTS = Parts(
    train_settings=VideoSettings,
    sample_settings=LatentSampleSettings,
    load_data=load_data,
    build_autoencoder=build_autoencoder,
    build_denoiser=VideoTransformer,
    losses=flow_losses,
    denoise=denoise,
    sheet=sheets.gif,
    suffix=".gif",
)
RECIPE = latent_recipe(PARTS)
