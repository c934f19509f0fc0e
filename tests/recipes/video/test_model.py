from importlib import resources

import pytest
import torch

from mezzo import Policy
from mezzo.engine.keep import find_kept
from mezzo.errors import UsageError
from mezzo.recipes.config import read_config
from mezzo.recipes.loop import adamw
from mezzo.recipes.video import flow_losses
from mezzo.recipes.video.autoencoder import build_autoencoder, fold, unfold
from mezzo.recipes.video.model import Rotary, VideoTransformer
from mezzo.recipes.video.settings import VideoSettings
from tests.recipes.video.support import busy_transformer, draw, some_latents, some_text, tiny
from tests.support import cpu_runtime, flat, output_dtypes, relative_error

SIGMAS = torch.tensor([0.3, 0.8])


def test_folding_gathers_blocks_and_unfolding_undoes_it():
    clips = draw(2, 3, 4, 6, 8)
    assert torch.equal(fold(clips, 2, 2)[1, 1, 2, 3], clips[1, :, 2:4, 4:6, 6:8].flatten())
    assert torch.equal(unfold(fold(clips, 2, 2), 2, 2), clips)


@pytest.mark.parametrize(("frames", "time", "latent_frames"), [(1, 4, 1), (9, 4, 3), (13, 6, 3), (3, 1, 3)])
def test_autoencoder_shapes(frames, time, latent_frames):
    settings = tiny(frames=frames, time_compression=time, frame_width=24)
    autoencoder, clips = build_autoencoder(settings), draw(2, *settings.pixel_shape)
    latents = autoencoder.encode(clips)
    assert latents.shape[1:] == settings.latent_shape == (4, latent_frames, 4, 6)
    assert autoencoder.decode(latents).shape == clips.shape


@pytest.mark.parametrize(("frame", "latent_frame", "first_decoded"), [(0, 0, 0), (1, 1, 1), (4, 1, 1), (5, 2, 5)])
def test_a_frame_reaches_nothing_before_its_own_group(frame, latent_frame, first_decoded):
    autoencoder = build_autoencoder(tiny(frames=13, autoencoder_layers=2)).eval()
    clips = draw(1, 3, 13, 16, 16)
    changed = clips.index_fill(2, torch.tensor(frame), 1)

    def first_difference(one, other):
        return (one != other).movedim(2, 0).flatten(1).any(1).tolist().index(True)

    latents = autoencoder.encode(clips), autoencoder.encode(changed)
    assert first_difference(*latents) == latent_frame
    assert first_difference(*map(autoencoder.decode, latents)) == first_decoded


def test_rotation_matches_complex_multiplication_in_float64():
    rotary, x = Rotary((2, 3, 4), heads=2, head_width=8), draw(1, 24, 2, 8)
    torch.nn.init.normal_(rotary.frequencies)
    places = torch.tensor([[f - 0.5, h - 1, w - 1.5] for f in range(2) for h in range(3) for w in range(4)])
    angles = torch.einsum("na,ahp->nhp", places.double(), rotary.frequencies.double().view(3, 2, 4))
    turned = torch.complex(*x.double().chunk(2, -1)) * torch.exp(1j * angles)
    assert relative_error(rotary().turn(x), torch.cat([turned.real, turned.imag], -1)) < 1e-6


def test_scores_start_out_depending_on_each_axis_and_on_offsets_alone():
    rotation = Rotary((3, 3, 3), heads=1, head_width=8)()
    q, k = (rotation.turn(draw(8, seed=seed).expand(1, 27, 1, 8))[0, :, 0] for seed in (0, 1))
    scores = (q @ k.T).view(3, 3, 3, 3, 3, 3)
    torch.testing.assert_close(scores[0, 0, 0, :2, :2, :2], scores[1, 1, 1, 1:, 1:, 1:])
    for offset in ((1, 0, 0), (0, 1, 0), (0, 0, 1)):
        assert abs(scores[0, 0, 0][offset] - scores[0, 0, 0, 0, 0, 0]) > 1e-3


def test_every_weight_has_a_gradient_and_frequencies_do_not_decay():
    model = busy_transformer()
    model(some_latents(2), SIGMAS, *some_text(3, 5)).square().mean().backward()
    idle = {name.rpartition(".")[0] for name, p in model.named_parameters() if not p.grad.any()}
    assert idle == {"blocks.1.text_inputs.query_norm"}  # Nothing reads the last text.

    frequencies, matrix = model.rotary.frequencies.clone(), model.video_out.weight.clone()
    model.zero_grad(set_to_none=False)
    adamw(model, tiny(weight_decay=1.0)).step()
    assert torch.equal(model.rotary.frequencies, frequencies)
    assert model.video_out.weight.norm() < matrix.norm()


def test_padding_and_the_text_encoders_scale_change_nothing():
    model, latents, (embeddings, mask) = busy_transformer(), some_latents(2), some_text(2, 6)
    alone = model(latents[:1], SIGMAS[:1], embeddings[:1, :2], mask[:1, :2])
    littered = 50 * torch.where(mask[..., None], embeddings, draw(*embeddings.shape))
    assert relative_error(model(latents, SIGMAS, littered, mask)[:1], alone) < 1e-4


@pytest.mark.parametrize("cut", ["pooled_text", "text_in"])
def test_text_arrives_both_by_attention_and_by_modulation(cut):
    model, latents = busy_transformer(), some_latents(2)
    torch.nn.init.zeros_(model.get_submodule(cut).weight)
    one, other = (model(latents, SIGMAS, *some_text(3, 3, seed=seed)) for seed in (1, 5))
    assert relative_error(one, other) > 1e-3


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-true"])
def test_checkpointing_recomputes_the_blocks_and_keeps_the_gradients(precision):
    def gradients(checkpointing):
        model, calls = cpu_runtime(precision).prepare(busy_transformer(checkpointing=checkpointing)), []
        model.blocks[0].video_inputs.register_forward_hook(lambda *_: calls.append(1))
        model(some_latents(2), SIGMAS, *some_text(3, 5)).square().mean().backward()
        assert len(calls) == 1 + checkpointing
        return flat(p.grad.float() for p in model.parameters())

    assert torch.equal(gradients(True), gradients(False))


@pytest.mark.parametrize(("precision", "roundoff"), [("bf16", 2**-8), ("bf16-true", 2**-8), ("fp16-true", 2**-11)])
def test_blocks_run_in_16_bits_between_fp32_streams(precision, roundoff):
    model, (embeddings, mask) = cpu_runtime(precision).prepare(busy_transformer()), some_text(3, 5)
    dtypes, velocity = output_dtypes(model), model(some_latents(2), SIGMAS, embeddings, mask)
    assert dtypes["blocks.0.video_inputs.qkv"].itemsize == dtypes["blocks.1.video_update.mlp_down"].itemsize == 2
    assert dtypes["blocks.1.video_update"] == dtypes["blocks.0.text_update"] == torch.float32
    exact = busy_transformer().double()(some_latents(2).double(), SIGMAS.double(), embeddings.double(), mask)
    assert relative_error(velocity, exact) < roundoff


def test_the_loss_is_zero_for_the_true_velocity_only():
    clean, text = some_latents(16), some_text(1)

    def losses(gain):
        def model(noisy, sigmas, *_):
            return gain * (noisy - clean) / sigmas.view(-1, 1, 1, 1, 1)

        return flow_losses(model, clean, text, torch.Generator().manual_seed(0))

    assert losses(1).shape == (16,)
    assert losses(1).max() < 1e-8
    assert losses(0).mean() == pytest.approx(2, rel=0.1)  # The variance of noise less clean latents.


def test_the_original_has_mochis_size_and_few_fp32_weights():
    settings = VideoSettings.parse(
        read_config(resources.files("mezzo.recipes.video") / "original.toml", "video", VideoSettings)
    )
    with torch.device("meta"):
        model = VideoTransformer(settings)
    listed = find_kept(model, Policy.parse("bf16-true")).parameters
    total, kept = (sum(p.numel() for p in group) for group in (model.parameters(), listed))
    assert settings.latent_shape == (12, 28, 60, 106)
    assert total == pytest.approx(10e9, rel=0.02)
    assert 0 < kept < 0.02 * total


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frames": 8}, "'frames' .8. must be 1 more than a multiple of 'time_compression' .4., such as 9"),
        ({"frame_height": 20}, "'frame_height' .20. must be a multiple of .* .8."),
        ({"frame_width": 12}, "'frame_width' .12. must be a multiple"),
        ({"heads": 32}, "'width' .32. must be a multiple of twice 'heads'"),
    ],
)
def test_sizes_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(UsageError, match=message):
        tiny(**changes)
