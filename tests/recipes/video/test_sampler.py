from itertools import pairwise

import pytest
import torch

from mezzo.recipes.latent.settings import LatentSampleSettings
from mezzo.recipes.video import denoise, linear_quadratic_sigmas
from mezzo.recipes.video.settings import VideoSettings
from tests.recipes.video.support import some_latents


def test_the_schedule_is_mochis():
    mochi = pytest.importorskip("diffusers.pipelines.mochi.pipeline_mochi")
    for steps in (2, 3, 7, 50, 64, 1000):
        assert linear_quadratic_sigmas(steps) == pytest.approx([*mochi.linear_quadratic_schedule(steps, 0.025), 0])


def test_any_number_of_steps_falls_from_one_to_zero():
    for steps in range(1, 200):
        sigmas = linear_quadratic_sigmas(steps)
        assert (len(sigmas), sigmas[0], sigmas[-1]) == (steps + 1, 1, 0)
        assert all(sigma > following for sigma, following in pairwise(sigmas))


def test_the_default_sampler_follows_the_flow_to_its_end_in_64_steps():
    settings, clean, asked = LatentSampleSettings.for_run(VideoSettings(), {}), some_latents(2, seed=1), []

    def velocity(x, sigmas):
        asked.append(sigmas[0].item())
        return (x - clean) / sigmas[0]

    torch.testing.assert_close(denoise(velocity, some_latents(2), settings), clean)
    assert asked == pytest.approx(linear_quadratic_sigmas(64)[:-1])
    assert settings.guidance == 6
