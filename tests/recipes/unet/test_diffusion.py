"""The objective, the sampler and the settings that shape them."""

import pytest
import torch

from mezzo.errors import UsageError
from mezzo.recipes.latent.text import Text
from mezzo.recipes.unet import ALPHAS_CUMPROD_T, denoise, noise_losses, spaced_timesteps
from mezzo.recipes.unet.settings import UNetSampleSettings, UNetSettings
from tests.support import cpu_runtime, relative_error

ALPHAS = torch.from_numpy(ALPHAS_CUMPROD_T)
NO_TEXT = Text(torch.empty(0), torch.empty(0))


def test_the_schedule_is_stable_diffusions_in_float64():
    betas = torch.linspace(0.00085**0.5, 0.012**0.5, 1000, dtype=torch.float64) ** 2
    torch.testing.assert_close(ALPHAS, (-betas).log1p().cumsum(0).exp(), rtol=1e-12, atol=0)


@pytest.mark.parametrize("precision", ["fp32", "bf16-true"])
def test_the_loss_is_each_examples_error_in_the_noise_at_any_timestep(precision):
    clean, offsets, seen = torch.randn(8000, 2, 2, 2), torch.rand(8000), []

    def knowing(noisy, timesteps, text, mask):
        alphas = ALPHAS[timesteps].view(-1, 1, 1, 1)
        seen.append(timesteps)
        return ((noisy - alphas.sqrt() * clean) / (1 - alphas).sqrt() + offsets.view(-1, 1, 1, 1)).float()

    state = torch.get_rng_state()
    with cpu_runtime(precision).autocast():
        losses = noise_losses(knowing, clean, NO_TEXT, torch.Generator().manual_seed(0))
    torch.testing.assert_close(losses, offsets.square(), rtol=0, atol=1e-4)
    assert (seen[0].min(), seen[0].max()) == (0, 999)
    assert torch.equal(torch.get_rng_state(), state)


def test_timesteps_fall_evenly_from_the_last():
    assert spaced_timesteps(1) == [999]
    assert spaced_timesteps(3) == [999, 666, 333]
    assert spaced_timesteps(1000) == list(reversed(range(1000)))


def test_both_samplers_reach_a_known_distribution_and_plms_comes_closer():
    mean, spread, start = 1.5, 2.0, torch.randn(4, 4, 8, 8)

    def standardised(x, alpha):
        return (x - alpha.sqrt() * mean) / (alpha * spread**2 + 1 - alpha).sqrt()

    def ideal(x, timesteps):
        alpha = ALPHAS[timesteps[0]]
        return standardised(x, alpha) * ((1 - alpha) / (alpha * spread**2 + 1 - alpha)).sqrt()

    def error(**choice):
        result = denoise(ideal, start, UNetSampleSettings(steps=50, guidance=1, **choice))
        return relative_error(result, mean + spread * standardised(start, ALPHAS[-1]))

    assert 3 * error(sampler="plms") < error(sampler="ddim") == error() < 0.03


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image_size": 36}, "'image_size' .36. must be a multiple of 8"),
        ({"image_size": 2**20}, "'image_size' must be a whole number from 8 to 4,096"),
        ({"heads": 3}, "multiple of 'heads'"),
        ({"width": 2}, "4 or more"),
        ({"multipliers": [1]}, "'attention_levels' has 1, .* from 0 to 0"),
        ({"multipliers": []}, "'multipliers' must be a list"),
        ({"multipliers": "1,2"}, "'multipliers' must be a list"),
        ({"autoencoder_widths": [16, 0]}, "'autoencoder_widths' must be a list"),
        ({"attention_levels": [True]}, "'attention_levels' must be a list"),
        ({"sample_steps": 1001}, "'sample_steps' must be a whole number from 1 to 1,000"),
    ],
)
def test_settings_that_do_not_fit_are_refused(values, message):
    with pytest.raises(UsageError, match=message):
        UNetSettings.parse(values)


@pytest.mark.parametrize(("values", "message"), [({"sampler": "euler"}, "ddim or plms"), ({"steps": 1001}, "to 1,000")])
def test_sample_flags_that_do_not_fit_are_refused(values, message):
    with pytest.raises(UsageError, match=message):
        UNetSampleSettings.for_run(UNetSettings(), values)
