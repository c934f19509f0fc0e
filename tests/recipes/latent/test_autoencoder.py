import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from mezzo.recipes.latent.data import Dataset, Examples
from mezzo.recipes.latent.models import Autoencoder, Reconstruction
from mezzo.recipes.video.settings import VideoSettings
from tests.support import cpu_runtime, relative_error

SETTINGS = VideoSettings(frames=1, frame_height=2, frame_width=2, space_compression=1, latent_channels=3)


def lossless(convolution=nn.Conv3d, log_variance=-30.0):
    """Its latents are 4 * signals + 10, which is far from standard, and its decoder undoes that."""
    encoder, decoder = convolution(3, 6, 1), convolution(3, 3, 1)
    with torch.no_grad():
        encoder.weight.view(6, 3).copy_(4 * torch.eye(6, 3))
        encoder.bias.copy_(torch.tensor([10.0] * 3 + [log_variance] * 3))
        decoder.weight.view(3, 3).copy_(torch.eye(3) / 4)
        decoder.bias.fill_(-2.5)
    return Autoencoder(encoder, decoder, 3)


def reconstruction(model, held_out=70):
    pixels = np.random.default_rng(0).integers(256, size=(8 + held_out, *SETTINGS.pixel_shape), dtype=np.uint8)
    data = Dataset(Examples(pixels[:8], [""] * 8), Examples(pixels[8:], [""] * held_out), "")
    return Reconstruction(model, data, SETTINGS, torch.device("cpu"), lambda pixels, labels: (pixels, labels))


def test_the_noise_and_the_divergence_are_the_posteriors():
    signals, noise = torch.randn(2, 4, 3, 2, 2, 2)
    rebuilt, divergence = lossless(log_variance=-1.0)(signals, noise)
    posterior = Normal(4 * signals.double() + 10, math.exp(-0.5))
    assert relative_error(rebuilt, signals + math.exp(-0.5) * noise / 4) < 1e-5
    assert relative_error(divergence, kl_divergence(posterior, Normal(0, 1)).mean()) < 1e-6


def test_a_wild_variance_stays_finite_in_fp16():
    model = cpu_runtime("fp16").prepare(lossless(log_variance=500.0))
    assert all(result.isfinite().all() for result in model(*torch.randn(2, 4, 3, 2, 2, 2)))


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
@pytest.mark.parametrize(("convolution", "shape"), [(nn.Conv2d, (8, 8)), (nn.Conv3d, (4, 4, 4))])
def test_latents_are_standardised_and_decoding_undoes_it(precision, convolution, shape):
    model = cpu_runtime(precision).prepare(lossless(convolution))
    signals = torch.randn(16, 3, *shape) * torch.tensor([0.2, 0.5, 1]).view(3, *[1] * len(shape))
    for _ in range(80):
        model(signals, torch.zeros_like(signals))
    latents = model.eval().encode(signals)
    spread, centre = torch.std_mean(latents.transpose(0, 1).flatten(1), 1)
    assert latents.dtype == torch.float32
    assert max(centre.abs().max(), (spread - 1).abs().max()) < 0.01
    assert relative_error(model.decode(latents), signals) < (1e-5 if precision == "fp32" else 2**-6)


def test_the_loss_adds_the_weighted_divergence_and_repeats_for_a_batch():
    task = reconstruction(lossless())
    loss, weight = task.loss(lambda signals, noise: (signals + 0.5, torch.tensor(10.0)), 0)
    assert (loss.item(), weight) == (pytest.approx(0.25 + 10 * SETTINGS.kl_weight), SETTINGS.autoencoder_batch_size)
    first, other, again = (task.loss(lambda _, noise: (noise, torch.tensor(0.0)), batch)[0] for batch in (3, 4, 3))
    assert first == again != other


def test_evaluation_gives_the_psnr_of_the_whole_held_out_part_or_of_its_start():
    model = lossless().eval()
    task = reconstruction(model)
    signals = task.data.held_out.signals(range(70), task.device).double()
    model.decoder.register_forward_hook(lambda _, inputs, rebuilt: rebuilt / 2)
    for final, count in ((True, 70), (False, 64)):
        error, evaluation = (signals[:count] / 2).square().mean().item(), task.evaluate(model, final=final)
        assert (evaluation.loss, evaluation.quality) == pytest.approx((error, 10 * math.log10(4 / error)), rel=1e-5)


def test_a_preview_sets_held_out_examples_beside_their_reconstructions():
    task = reconstruction(lossless().eval(), held_out=2)
    pixels, labels = task.preview(task.model)
    assert labels == ["held out", "held out", "rebuilt", "rebuilt"]
    assert np.array_equal(pixels, np.concatenate([task.data.held_out.pixels] * 2))
