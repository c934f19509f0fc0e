"""Gaussian data has a denoiser and a probability flow in closed form, so no network is trained here."""

import math
from contextlib import nullcontext
from itertools import pairwise

import diffusers
import pytest
import torch

from mezzo import MezzoError
from mezzo.sampling import ddim, euler, guided, plms
from tests.support import cpu_runtime, relative_error

MEAN = 1.5
SPREAD = 0.5
ALPHAS = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0)
PREDICTIONS = {"noise": "epsilon", "velocity": "v_prediction", "clean": "sample"}


def posterior(x, signal, noise, mean=MEAN):
    """The expected clean sample and noise, given `x = signal * clean + noise * epsilon`."""
    signal = signal[:, None]
    noise = noise[:, None]
    surprise = (x - signal * mean) / ((signal * SPREAD) ** 2 + noise**2)
    return mean + signal * SPREAD**2 * surprise, noise * surprise


def flow(predicts="velocity", mean=MEAN):
    def denoise(x, sigma):
        clean, noise = posterior(x, 1 - sigma, sigma, mean)
        return clean if predicts == "clean" else noise - clean

    return denoise


def exploding(predicts="noise"):
    return lambda x, sigma: posterior(x, torch.ones_like(sigma), sigma)[predicts == "noise"]


def preserving(predicts="noise"):
    def denoise(x, timestep):
        signal = ALPHAS[timestep].sqrt()
        noise = (1 - ALPHAS[timestep]).sqrt()
        clean, epsilon = posterior(x, signal, noise)
        velocity = signal[:, None] * epsilon - noise[:, None] * clean
        return {"noise": epsilon, "clean": clean, "velocity": velocity}[predicts]

    return denoise


def noised(z, signal, noise):
    """Where the probability flow holds the sample whose standard score is `z`."""
    return signal * MEAN + math.hypot(signal * SPREAD, noise) * z


def falling(steps):
    return torch.linspace(999, 0, steps).round()


def seeded():
    return torch.Generator().manual_seed(1)


@pytest.fixture
def z():
    return torch.randn(4, 64)


@pytest.mark.parametrize(
    ("denoiser", "predicts", "signal", "top"),
    [(flow, "velocity", 0, 1), (flow, "clean", 0, 1), (exploding, "noise", 1, 5), (exploding, "clean", 1, 5)],
)
def test_euler_converges_to_the_closed_form_at_first_order(z, denoiser, predicts, signal, top):
    def error(steps):
        sample = euler(denoiser(predicts), noised(z, signal, top), torch.linspace(top, 0, steps + 1), predicts=predicts)
        return relative_error(sample, MEAN + SPREAD * z)

    assert error(128) / error(256) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("predicts", PREDICTIONS)
def test_ddim_converges_at_first_order_and_plms_faster(z, predicts):
    def error(stepper, steps):
        x = noised(z, ALPHAS[999].sqrt(), (1 - ALPHAS[999]).sqrt())
        return relative_error(
            stepper(preserving(predicts), x, ALPHAS, falling(steps), predicts=predicts), MEAN + SPREAD * z
        )

    assert error(ddim, 50) / error(ddim, 100) == pytest.approx(2, abs=0.1)
    assert error(plms, 100) < error(ddim, 100) / 5


def test_ddim_with_fresh_noise_reaches_the_datas_distribution():
    z = torch.randn(1, 4000)
    sample = ddim(preserving(), z, ALPHAS, falling(500), eta=1, generator=seeded())
    assert (sample.mean().item(), sample.std().item()) == pytest.approx((MEAN, SPREAD), abs=0.03)
    assert torch.corrcoef(torch.cat([z, sample]))[0, 1].abs() < 0.06


def test_guidance_extrapolates_the_mean(z):
    # These denoisers are linear in their mean, so guidance is the denoiser of 0.5 + 6 * (1.5 - 0.5).
    sample = euler(guided(flow(mean=1.5), flow(mean=0.5), 6), z, torch.linspace(1, 0, 257))
    assert relative_error(sample, 6.5 + SPREAD * z) < 1e-3


def test_a_scale_of_one_never_calls_the_unconditional_denoiser(z):
    sigma = torch.full((4,), 0.5)
    assert torch.equal(guided(flow(), pytest.fail, 1)(z, sigma), flow()(z, sigma))


def run_scheduler(scheduler, denoise, x, **settings):
    for timestep in scheduler.timesteps:
        x = scheduler.step(denoise(x, timestep.expand(len(x))), timestep, x, **settings).prev_sample
    return x


@pytest.mark.parametrize("eta", [0, 0.5, 1])
@pytest.mark.parametrize(("predicts", "kind"), PREDICTIONS.items())
def test_ddim_matches_diffusers(z, predicts, kind, eta):
    scheduler = diffusers.DDIMScheduler(clip_sample=False, prediction_type=kind)
    denoise = preserving(predicts)
    scheduler.set_timesteps(20)
    levels = scheduler.alphas_cumprod, scheduler.timesteps
    sample = ddim(denoise, z, *levels, predicts=predicts, eta=eta, generator=seeded())
    assert relative_error(sample, run_scheduler(scheduler, denoise, z, eta=eta, generator=seeded())) < 2e-5


@pytest.mark.parametrize("steps", [2, 5, 20])
def test_plms_matches_diffusers(z, steps):
    scheduler = diffusers.PNDMScheduler(skip_prk_steps=True, set_alpha_to_one=True)
    scheduler.set_timesteps(steps)
    sample = plms(preserving(), z, scheduler.alphas_cumprod, scheduler.timesteps.unique_consecutive())
    assert relative_error(sample, run_scheduler(scheduler, preserving(), z)) < 2e-5


def test_euler_matches_diffusers_on_a_flow(z):
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3)
    scheduler.set_timesteps(20)
    expected = run_scheduler(scheduler, lambda x, timestep: flow()(x, timestep / 1000), z)
    assert relative_error(euler(flow(), z, scheduler.sigmas), expected) < 2e-5


def test_euler_matches_diffusers_on_exploding_noise(z):
    scheduler = diffusers.EulerDiscreteScheduler()
    scheduler.set_timesteps(20)
    x = z * scheduler.init_noise_sigma
    sigmas = iter(scheduler.sigmas)
    expected = run_scheduler(scheduler, lambda x, _: exploding()(x, next(sigmas).expand(4)), x)
    assert relative_error(euler(exploding(), x, scheduler.sigmas, predicts="noise"), expected) < 2e-5


def in_bf16(denoise):
    return lambda x, level: denoise(x.float(), level.float() if level.is_floating_point() else level).bfloat16()


@pytest.mark.parametrize("region", [nullcontext, lambda: torch.autocast("cpu"), lambda: cpu_runtime("fp16").autocast()])
@pytest.mark.parametrize(
    ("stepper", "denoiser", "schedule", "levels"),
    [
        (euler, flow, [[1, 0.9999, 0.9998, 0]], torch.tensor([1, 0.9999, 0.9998])),
        (ddim, preserving, [ALPHAS, [999, 998, 997]], torch.tensor([999, 998, 997])),
        (plms, preserving, [ALPHAS, [999, 998, 997]], torch.tensor([999, 998, 998, 997])),
    ],
)
def test_latents_and_levels_stay_wide_in_any_region(z, region, stepper, denoiser, schedule, levels):
    seen = []
    x = z.bfloat16()

    def watched(x, level):
        seen.append((x.dtype, level[0]))
        return in_bf16(denoiser())(x, level)

    with region():
        sample = stepper(guided(watched, lambda x, level: (x / 2).bfloat16(), 3), x, *schedule)
    assert {dtype for dtype, _ in seen} == {sample.dtype} == {torch.float32}
    assert torch.equal(torch.stack([level for _, level in seen]), levels)
    exact = stepper(guided(watched, lambda x, level: (x / 2).bfloat16(), 3), x.float(), *schedule)
    assert torch.equal(sample, exact)


def test_the_guidance_difference_is_not_rounded(z):
    wanted = z.bfloat16()
    baseline = (z + torch.randn_like(z)).bfloat16()
    exact = baseline.double() + 6 * (wanted.double() - baseline.double())
    with cpu_runtime("bf16").autocast():
        output = guided(lambda *_: wanted, lambda *_: baseline, 6)(z, torch.ones(4))
    assert relative_error(output, exact) < 2**-23
    assert relative_error(baseline + 6 * (wanted - baseline), exact) > 2**-10


def test_small_steps_survive_a_bf16_denoiser(z):
    sigmas = 1 - torch.cat([torch.linspace(0, 0.025, 33)[:-1], 0.025 + 0.975 * torch.linspace(0, 1, 33) ** 2])
    exact = euler(flow(), z.double(), sigmas)
    plain = z.bfloat16()
    for sigma, following in pairwise(sigmas.bfloat16()):
        plain = plain + (following - sigma) * in_bf16(flow())(plain, sigma.expand(4))
    assert relative_error(euler(in_bf16(flow()), z, sigmas), exact) < relative_error(plain, exact) / 10


def test_the_callers_latents_are_untouched_and_no_graph_is_kept(z):
    x = z.clone().requires_grad_()
    samples = euler(flow(), x, [1, 0]), ddim(preserving(), x, ALPHAS, [9, 3], eta=1), plms(preserving(), x, ALPHAS, [9])
    assert torch.equal(x, z)
    assert not any(sample.requires_grad for sample in samples)


X = torch.zeros(2, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: euler(flow(), X, [1]), "two or more"),
        (lambda: euler(flow(), X, [0, 0.5, 1]), "above 0"),
        (lambda: euler(flow(), X, 20), "flat list"),
        (lambda: euler(flow(), X, [1, math.nan]), "finite"),
        (lambda: euler(flow(), X, torch.ones(3).bfloat16()), "sigmas is in torch.bfloat16"),
        (lambda: euler(flow(), X.long(), [1, 0]), "floating-point"),
        (lambda: euler(flow(), X, [1, 0], predicts="epsilon"), "not 'epsilon'"),
        (lambda: euler(lambda x, _: (x,), X, [1, 0]), "returned a tuple"),
        (lambda: euler(lambda x, _: x[:1], X, [1, 0]), r"shape \[1, 3\]"),
        (lambda: ddim(preserving(), X, ALPHAS.half(), [9]), "alphas_cumprod is in torch.float16"),
        (lambda: ddim(preserving(), X, 1 - ALPHAS, [9, 3]), "alphas_cumprod must fall"),
        (lambda: ddim(preserving(), X, ALPHAS, [3, 9]), "timesteps"),
        (lambda: ddim(preserving(), X, ALPHAS, [1000]), "between 999 and 0"),
        (lambda: ddim(preserving(), X, ALPHAS, [9], eta=2), "eta"),
        (lambda: ddim(preserving(), X, ALPHAS, [9], eta=None), "eta"),
        (lambda: ddim(preserving(), X, [0.5, 0], [1, 0]), "Timestep 1 is pure noise"),
        (lambda: plms(preserving(), X, ALPHAS, [9.5]), "whole numbers"),
        (lambda: plms(preserving(), X, ALPHAS, []), "timesteps"),
        (lambda: guided(flow(), flow(), math.nan), "scale"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(MezzoError, match=message):
        call()
