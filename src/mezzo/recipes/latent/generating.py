"""From prompts to pixels, in three stages: the text encoder, the denoiser and the autoencoder."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mezzo import MezzoError, Runtime
from mezzo.errors import UsageError, log
from mezzo.recipes.folder import damaged
from mezzo.recipes.latent.autoencoder import Autoencoder
from mezzo.recipes.latent.examples import to_pixels
from mezzo.recipes.latent.parts import Parts
from mezzo.recipes.latent.settings import LatentSampleSettings, LatentSettings
from mezzo.recipes.latent.text import Text, build_text_encoder, check_same_encoder, words
from mezzo.recipes.listing import name_some
from mezzo.recipes.randomness import generator_for
from mezzo.recipes.recipe import Assets, Sample
from mezzo.recipes.restoring import restore
from mezzo.sampling import guided

AUTOENCODER = "autoencoder"
COUNT_LIMIT = 256


def generate(
    parts: Parts,
    denoiser: Callable[..., Tensor],
    embedded: Sequence[Tensor],
    trained: LatentSettings,
    settings: LatentSampleSettings,
    device: torch.device,
) -> Tensor:
    """Latents for each of `embedded` but the last, which is the empty caption that guidance steers away from."""

    def given(captions: Sequence[Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
        text = Text.pad(captions, device)
        return lambda latents, levels: denoiser(latents, levels, *text)

    *prompts, empty = embedded
    batches = []
    for start in range(0, len(prompts), trained.batch_size):
        batch = prompts[start : start + trained.batch_size]
        generators = (generator_for(settings.seed, "sample", start + place) for place in range(len(batch)))
        noise = torch.stack([torch.randn(trained.latent_shape, generator=generator) for generator in generators])
        denoise = guided(given(batch), given([empty] * len(batch)), settings.guidance)
        batches.append(parts.denoise(denoise, noise.to(device), settings))
    return torch.cat(batches)


def decode(autoencoder: Autoencoder, latents: Tensor, trained: LatentSettings) -> np.ndarray:
    batches = []
    for batch in latents.split(trained.autoencoder_batch_size):
        if not (signals := autoencoder.decode(batch)).isfinite().all():
            raise MezzoError("The samples are not finite. Try the precision fp32; if that fails, the model diverged.")
        batches.append(to_pixels(signals))
    return np.concatenate(batches)


@torch.no_grad()
def sample(
    parts: Parts, trained: LatentSettings, settings: LatentSampleSettings, rt: Runtime, run: Path, assets: Assets
) -> Sample:
    prompts, offload = _prompts(settings, run, assets), settings.offload
    encoder = build_text_encoder(trained.text_encoder, trained.text_width, trained.text_length)
    check_same_encoder(encoder.fingerprint, assets, trained.text_encoder)
    encoder = rt.prepare(encoder, offload=offload)
    denoiser = restore(rt, parts.build_denoiser(trained), run, averaged=bool(trained.ema_decay), offload=offload)
    autoencoder = restore(rt, parts.build_autoencoder(trained), run / AUTOENCODER, offload=offload)

    with rt.on_device(encoder):
        embedded = encoder([*prompts, ""])
    with rt.on_device(denoiser), rt.autocast():  # One region for all the steps, so that each weight is cast once.
        latents = generate(parts, denoiser, embedded, trained, settings, rt.device)
    with rt.on_device(autoencoder):
        pixels = decode(autoencoder, latents, trained)
    return Sample(parts.sheet(pixels, prompts), f"Drew {len(prompts)} in {settings.steps} steps of {rt.policy.name}.")


def _prompts(settings: LatentSampleSettings, run: Path, assets: Assets) -> list[str]:
    if settings.count > COUNT_LIMIT:
        raise UsageError(f"A sheet holds at most {COUNT_LIMIT} samples. Lower --count, and draw more with --seed.")
    examples, known = assets.get("prompts"), assets.get("words")
    if not (examples and all(isinstance(v, list) and all(isinstance(s, str) for s in v) for v in (examples, known))):
        raise damaged(run / "run.json")
    if not (prompt := " ".join(settings.prompt.split())):
        return [examples[place % len(examples)] for place in range(settings.count)]
    if known and (unknown := set(words(prompt) or [prompt]) - set(known)):
        log.warning(
            "No caption had %s, so the model knows nothing of it. One was: %s", name_some([*unknown]), examples[0]
        )
    return [prompt] * settings.count
