"""Training a denoiser on a frozen autoencoder's latents, given a frozen text encoder's embeddings."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from mezzo import MezzoError, Runtime
from mezzo.recipes.folder import RunFolder
from mezzo.recipes.latent import generating
from mezzo.recipes.latent.autoencoder import Reconstruction
from mezzo.recipes.latent.embeddings import embed_all
from mezzo.recipes.latent.examples import Examples, in_batches, on_disk
from mezzo.recipes.latent.parts import Parts
from mezzo.recipes.latent.settings import LatentSettings
from mezzo.recipes.latent.text import Text, check_same_encoder, words
from mezzo.recipes.randomness import batch_indices, generator_for
from mezzo.recipes.recipe import Assets, Blueprint, Evaluation, Recipe, Stage, Task

QUICK_EXAMPLES = 128
PREVIEW_PROMPTS = 8


class LatentDiffusion(Task):
    def __init__(self, parts: Parts, settings: LatentSettings, rt: Runtime, run: Path, assets: Assets | None) -> None:
        self.parts, self.settings, self.device, self.scratch = parts, settings, rt.device, run
        self.sampling = parts.sample_settings.for_run(settings, {})
        self.data = data = parts.load_data(settings, run)
        self.autoencoder, self.model = parts.build_autoencoder(settings), parts.build_denoiser(settings)
        reconstruction = Reconstruction(self.autoencoder, data, settings, rt.device, parts.sheet)
        self.earlier = Stage(generating.AUTOENCODER, reconstruction, settings.for_autoencoder())

        captions = {"", *data.train.captions, *data.held_out.captions}
        with torch.random.fork_rng(devices=[]):  # Loading a T5 may draw, and a warm cache loads none.
            self.embed, fingerprint = embed_all(captions, settings, rt, RunFolder(run).cache)
        if assets:
            check_same_encoder(fingerprint, assets, settings.text_encoder)
        self.data_digest = data.digest + fingerprint
        learned_from = set() if settings.text_encoder else set(data.train.captions)  # A T5 knows words of its own.
        self.assets = {
            "prompts": list(dict.fromkeys(data.held_out.captions))[:PREVIEW_PROMPTS],
            "words": sorted({word for caption in learned_from for word in words(caption)}),
            "text_encoder": fingerprint,
        }

    def begin(self) -> None:
        self.autoencoder.eval().requires_grad_(False)
        self.train_latents, self.held_out_latents = self._encode(self.data.train), self._encode(self.data.held_out)

    @torch.no_grad()
    def _encode(self, examples: Examples) -> np.ndarray:
        latents = on_disk((len(examples), *self.settings.latent_shape), np.float32, self.scratch)
        for indices in in_batches(len(examples), self.settings.autoencoder_batch_size):
            latents[indices] = self.autoencoder.encode(examples.signals(indices, self.device)).cpu().numpy()
            if not np.isfinite(latents[indices]).all():
                raise MezzoError("The autoencoder diverged. Train anew with a lower 'autoencoder_learning_rate'.")
        return latents

    def loss(self, model: Callable[..., Tensor], batch: int) -> tuple[Tensor, int]:
        settings, captions = self.settings, self.data.train.captions
        indices = batch_indices(len(captions), settings.batch_size, settings.seed, batch)
        generator = generator_for(settings.seed, "noise", batch)
        dropped = (torch.rand(len(indices), generator=generator) < settings.caption_dropout).tolist()
        shown = ["" if drop else captions[index] for index, drop in zip(indices, dropped, strict=True)]
        return self._losses(model, self.train_latents[indices], shown, generator).mean(), len(indices)

    def _losses(
        self, model: Callable[..., Tensor], latents: np.ndarray, captions: Sequence[str], generator: torch.Generator
    ) -> Tensor:
        text = Text.pad(self.embed(captions), self.device)
        return self.parts.losses(model, torch.from_numpy(latents).to(self.device), text, generator)

    def evaluate(self, model: Callable[..., Tensor], *, final: bool) -> Evaluation:
        captions, judge = self.data.held_out.captions, self.data.judge
        losses = self._held_out_losses(model, captions if final else captions[:QUICK_EXAMPLES])
        measure, quality = judge.measure if judge else "share helped by their caption", math.nan
        if final and losses.isfinite().all():
            if judge:
                prompts = [captions[place % len(captions)] for place in range(self.settings.eval_samples)]
                quality = judge.matches(self._draw(model, prompts), prompts).mean()
            else:  # The same noise both times, so only the caption differs.
                quality = (losses < self._held_out_losses(model, [""] * len(captions))).numpy().mean()
        return Evaluation(losses.mean().item(), measure, float(quality))

    def _held_out_losses(self, model: Callable[..., Tensor], captions: Sequence[str]) -> Tensor:
        losses = []
        for number, indices in enumerate(in_batches(len(captions), self.settings.batch_size)):
            shown, generator = [captions[index] for index in indices], generator_for(0, "held out", number)
            losses.append(self._losses(model, self.held_out_latents[indices], shown, generator).cpu())
        return torch.cat(losses)

    def preview(self, model: Callable[..., Tensor]) -> bytes:
        return self.parts.sheet(self._draw(model, self.assets["prompts"]), self.assets["prompts"])

    def _draw(self, model: Callable[..., Tensor], prompts: Sequence[str]) -> np.ndarray:
        embedded = self.embed([*prompts, ""])
        latents = generating.generate(self.parts, model, embedded, self.settings, self.sampling, self.device)
        return generating.decode(self.autoencoder, latents, self.settings)


def blueprint(parts: Parts, settings: LatentSettings) -> Blueprint:
    def loss(model: nn.Module, batch_size: int) -> Tensor:
        embeddings = torch.ones(batch_size, settings.text_length, settings.text_width)
        text = Text(embeddings, embeddings[..., 0] > 0)
        return parts.losses(model, torch.zeros(batch_size, *settings.latent_shape), text, torch.Generator()).mean()

    return Blueprint(functools.partial(parts.build_denoiser, settings), loss)


def latent_recipe(parts: Parts) -> Recipe:
    return Recipe(
        train_settings=parts.train_settings,
        sample_settings=parts.sample_settings,
        suffix=parts.suffix,
        task=functools.partial(LatentDiffusion, parts),
        sample=functools.partial(generating.sample, parts),
        blueprint=functools.partial(blueprint, parts),
    )
